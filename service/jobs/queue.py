"""Accepts jobs, and says why one waits."""

import uuid

import sqlalchemy as sa
from dbos import DBOSClient, DBOSPortableJSONSerializer

from service.jobs import records
from service.jobs.schemas import Job, Submission

# DBOS stores these names with every job, so changing one strands the jobs under way.
APPLICATION = "octavo"
QUEUE = "jobs"
WORKFLOW = "convert"


class JobQueue:
    def __init__(self, database: sa.Engine) -> None:
        self._database = database
        self._client = DBOSClient(
            system_database_engine=database, serializer=DBOSPortableJSONSerializer(), application_name=APPLICATION
        )

    def submit(self, submission: Submission) -> Job:
        """The uploads must be stored already. The job's row and its queue entry are committed together."""
        job_id = uuid.uuid4().hex[:16]
        with self._database.begin() as connection:
            records.create(connection, job_id, submission)
            self._client.enqueue_in_transaction(
                connection, {"workflow_name": WORKFLOW, "queue_name": QUEUE, "workflow_id": job_id}, job_id
            )
        return self.get(job_id)

    def get(self, job_id: str) -> Job:
        with self._database.connect() as connection:
            return self.with_waiting(connection, records.get(connection, job_id))

    def with_waiting(self, connection: sa.Connection, job: Job) -> Job:
        if job.state == "queued" and (ahead := records.count_ahead(connection, job.id)):
            job.waiting = f"{ahead} earlier job{'s' if ahead > 1 else ''} must finish first."
        return job
