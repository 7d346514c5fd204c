"""Reads and writes the rows of jobs."""

from collections.abc import Sequence
from typing import Any

import sqlalchemy as sa

from service.errors import STAGES, Failure, OctavoError, StageName
from service.jobs.schemas import Job, JobEngine, Stage, State, Submission
from service.pipeline.progress import StageStatus
from service.registry import versions
from service.registry.tables import job_log, job_stages, jobs, now


def create(connection: sa.Connection, job_id: str, submission: Submission) -> None:
    stored = submission.model_dump(mode="json")
    connection.execute(
        jobs.insert().values(id=job_id, name=submission.name, state="queued", submission=stored, created_at=now())
    )
    blank = {"job_id": job_id, "state": "queued", "done": 0, "total": 0, "activity": "", "warnings": []}
    connection.execute(job_stages.insert(), [{**blank, "name": stage} for stage in STAGES])


def get(connection: sa.Connection, job_id: str) -> Job:
    return _job(connection, _row(connection, job_id))


def submission(connection: sa.Connection, job_id: str) -> Submission:
    return Submission.model_validate(_row(connection, job_id).submission)


def report_digest(connection: sa.Connection, job_id: str) -> str | None:
    digest: str | None = _row(connection, job_id).report_sha256
    return digest


def log_text(connection: sa.Connection, job_id: str) -> str:
    _row(connection, job_id)
    query = sa.select(job_log.c.text).where(job_log.c.job_id == job_id).order_by(job_log.c.position)
    return "".join(connection.scalars(query))


def newest_first(
    connection: sa.Connection, *, name: str | None, state: State | None, before: str | None, limit: int
) -> list[Job]:
    query = jobs.select().order_by(jobs.c.position.desc()).limit(limit)
    if name is not None:
        query = query.where(jobs.c.name == name)
    if state is not None:
        query = query.where(jobs.c.state == state)
    if before is not None:
        query = query.where(jobs.c.position < _row(connection, before).position)
    return [_job(connection, row) for row in connection.execute(query).all()]


def count_ahead(connection: sa.Connection, job_id: str) -> int:
    """How many unfinished jobs were submitted before this one."""
    ahead = jobs.c.state.in_(("queued", "running")), jobs.c.position < _row(connection, job_id).position
    return connection.execute(sa.select(sa.func.count()).where(*ahead)).scalar_one()


def update_stage(connection: sa.Connection, job_id: str, stage: StageName, status: StageStatus, seconds: float) -> None:
    connection.execute(jobs.update().where(jobs.c.id == job_id, jobs.c.state == "queued").values(state="running"))
    values = status.model_dump(include={"done", "total", "activity", "warnings"})
    _set_stage(connection, job_id, stage, state="running", seconds=round(seconds, 2), **values)


def finish_stage(connection: sa.Connection, job_id: str, stage: StageName) -> None:
    _set_stage(connection, job_id, stage, state="succeeded")


def append_log(connection: sa.Connection, job_id: str, lines: Sequence[str]) -> None:
    if lines:
        connection.execute(job_log.insert().values(job_id=job_id, text="".join(f"{line}\n" for line in lines)))


def finish(connection: sa.Connection, job_id: str, report: str | None, failure: Failure | None) -> None:
    """Ends the job. Stages that a failure kept from running count as cancelled."""
    if failure is not None:
        unfinished = job_stages.c.job_id == job_id, job_stages.c.state != "succeeded"
        connection.execute(job_stages.update().where(*unfinished).values(state="cancelled", activity=""))
        if failure.stage:
            _set_stage(connection, job_id, failure.stage, state="failed")
    values = {"state": "failed", "error": failure.model_dump()} if failure else {"state": "succeeded"}
    connection.execute(
        jobs.update().where(jobs.c.id == job_id).values(report_sha256=report, finished_at=now(), **values)
    )


def _set_stage(connection: sa.Connection, job_id: str, stage: StageName, **values: object) -> None:
    connection.execute(
        job_stages.update().where(job_stages.c.job_id == job_id, job_stages.c.name == stage).values(**values)
    )


def _row(connection: sa.Connection, job_id: str) -> sa.Row[Any]:
    if (row := connection.execute(jobs.select().where(jobs.c.id == job_id)).first()) is None:
        raise OctavoError("not_found", f"There is no job {job_id!r}.", "GET /v1/jobs lists the jobs.")
    return row


def _job(connection: sa.Connection, row: sa.Row[Any]) -> Job:
    stage_rows = connection.execute(job_stages.select().where(job_stages.c.job_id == row.id))
    stages = sorted(stage_rows, key=lambda stage: STAGES.index(stage.name))
    job = Job(
        id=row.id,
        name=row.name,
        state=row.state,
        stages=[Stage.model_validate(stage, from_attributes=True) for stage in stages],
        warnings=[warning for stage in stages for warning in stage.warnings],
        error=row.error,
        created_at=row.created_at,
        finished_at=row.finished_at,
    )
    if row.state == "succeeded" and (version := versions.of_job(connection, row.id)):
        manifest = version.manifest
        job.version, job.verdict = version.number, manifest.verdict
        job.engines = [JobEngine.model_validate(engine, from_attributes=True) for engine in manifest.engines]
    return job
