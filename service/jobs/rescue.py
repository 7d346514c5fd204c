"""Finds the jobs that nobody is working on, and puts them back on their queues."""

import logging

import sqlalchemy as sa
from dbos import DBOS

from service.jobs import records, workers
from service.jobs.queue import JobQueue
from service.jobs.schemas import UNFINISHED
from service.registry.tables import jobs

log = logging.getLogger(__name__)


def rescue_jobs(database: sa.Engine, queue: JobQueue, step_order_version: str) -> None:
    """Any number of workers may do this at once. The order of the reads keeps new jobs and workers safe."""
    with database.connect() as connection:
        unfinished = connection.execute(sa.select(jobs.c.id, jobs.c.workflow).where(jobs.c.state.in_(UNFINISHED))).all()
    if not unfinished:
        return
    listed = DBOS.list_workflows(status=["ENQUEUED", "PENDING"], load_input=False, load_output=False)
    active = [workflow for workflow in listed if workflow.app_version in (None, step_order_version)]
    with database.connect() as connection:
        gone = {w.executor_id for w in active if w.status == "PENDING" and w.executor_id} - workers.listed_ids(
            connection
        )
    if gone:
        log.warning("Taking over the jobs of workers that are gone: %s", ", ".join(gone))
        DBOS.recover_workflows(list(gone))
    # A job has no workflow after a restore, or an upgrade that changed the steps.
    running = {workflow.workflow_id for workflow in active}
    for job in (job for job in unfinished if job.workflow not in running):
        with database.begin() as connection:
            if (turn := records.next_turn(connection, job.id)) and turn.workflow == job.workflow:
                log.warning("Job %s had no workflow, and is queued again", job.id, extra={"job": job.id})
                queue.enqueue(connection, turn)
