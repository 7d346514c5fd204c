"""Runs jobs as DBOS workflows, one at a time and in the order that they came.

After a restart DBOS resumes each unfinished job at the stage that was interrupted.
"""

import asyncio
from typing import Any

from dbos import DBOS, DBOSPortableJSONSerializer

from service.errors import STAGES, StageName
from service.jobs import steps
from service.jobs.queue import APPLICATION, QUEUE, WORKFLOW
from service.jobs.steps import Outcome
from service.registry.storage import Storage

# DBOS resumes only the jobs of the same version. Change it only if the order of the steps changes.
_STEP_ORDER_VERSION = "1"


def start_worker(storage: Storage) -> None:
    """Call it outside any event loop, so that the workflows get a loop and a thread of their own."""
    DBOS(
        config={
            "name": APPLICATION,
            "system_database_engine": storage.database,
            "executor_id": "embedded",
            "application_version": _STEP_ORDER_VERSION,
            "serializer": DBOSPortableJSONSerializer(),
            "log_level": "WARNING",
        }
    )

    @DBOS.step(name="stage", preemptible=True)
    async def run_stage(job_id: str, stage: StageName, earlier: dict[str, Any]) -> dict[str, Any]:
        return (await steps.run_stage(storage, job_id, stage, Outcome(**earlier))).model_dump()

    # Retried for hours, because a job that could not record its end would stay running for good.
    @DBOS.step(name="conclude", retries_allowed=True, max_attempts=20)
    async def conclude(job_id: str, outcome: dict[str, Any]) -> None:
        await asyncio.to_thread(steps.conclude, storage, job_id, Outcome(**outcome))

    # Restarts are not capped: a model can crash only its stage's process, never this one.
    @DBOS.workflow(name=WORKFLOW, max_recovery_attempts=None)
    async def convert(job_id: str) -> None:
        outcome = Outcome().model_dump()
        for stage in STAGES:
            outcome = await run_stage(job_id, stage, outcome)
            if outcome["failure"]:
                break
        await conclude(job_id, outcome)

    DBOS.launch()
    DBOS.register_queue(QUEUE, worker_concurrency=1, polling_interval_sec=0.2)
