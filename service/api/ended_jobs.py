"""A job that has ended never changes, so a dashboard's polls need read it only once."""

import sqlalchemy as sa

from service.jobs import views
from service.jobs.schemas import Job

_MOST_KEPT = 2000


class EndedJobs:
    def __init__(self) -> None:
        self._known: dict[str, Job] = {}

    def get(self, connection: sa.Connection, ids: list[str]) -> list[Job]:
        """Those jobs, whether or not they have ended."""
        found = {job_id: job for job_id in ids if (job := self._known.get(job_id))}
        if unknown := [job_id for job_id in ids if job_id not in found]:
            found |= {job.id: job for job in views.get_many(connection, unknown)}
            kept = self._known if len(self._known) < _MOST_KEPT else {}
            kept.update((job_id, job) for job_id, job in found.items() if job.ended)
            self._known = kept
        return [found[job_id] for job_id in ids]
