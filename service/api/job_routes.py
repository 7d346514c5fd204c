"""/v1/jobs"""

import asyncio
import tempfile
import time
from pathlib import Path
from typing import Annotated

from fastapi import APIRouter, Query, Request, Response
from fastapi.responses import PlainTextResponse
from starlette.concurrency import run_in_threadpool

from service.api.context import Shared
from service.api.schemas import Limit, Page, page_of
from service.api.submission import JobForm, store_submission
from service.api.uploads import receive_form
from service.errors import OctavoError
from service.jobs import records
from service.jobs.schemas import Job, State
from service.pipeline.report import Report

router = APIRouter(prefix="/v1/jobs", tags=["jobs"])
_SECONDS_BETWEEN_LOOKS = 0.1
_FORM = {"required": True, "content": {"multipart/form-data": {"schema": JobForm.model_json_schema()}}}


@router.post("", status_code=202, openapi_extra={"requestBody": _FORM})
async def submit_job(request: Request, response: Response, shared: Shared) -> Job:
    with tempfile.TemporaryDirectory(dir=shared.storage.scratch) as folder:
        form = await receive_form(request, JobForm.model_fields, Path(folder))
        submission = await run_in_threadpool(store_submission, form, shared.storage.blobs)
    job = await run_in_threadpool(shared.queue.submit, submission)
    response.headers["Location"] = f"{router.prefix}/{job.id}"
    return job


@router.get("")
def list_jobs(
    shared: Shared, name: str | None = None, state: State | None = None, cursor: str | None = None, limit: Limit = 50
) -> Page[Job]:
    """Newest first."""
    with shared.storage.database.connect() as connection:
        found = records.newest_first(connection, name=name, state=state, before=cursor, limit=limit + 1)
        return page_of([shared.queue.with_waiting(connection, job) for job in found], limit, lambda job: job.id)


@router.get("/{job_id}")
async def get_job(
    job_id: str,
    request: Request,
    shared: Shared,
    wait: Annotated[float, Query(ge=0, allow_inf_nan=False, description="Seconds to wait for its end.")] = 0,
) -> Job:
    deadline = time.monotonic() + wait
    while True:
        job = await run_in_threadpool(shared.queue.get, job_id)
        if job.ended or time.monotonic() >= deadline or shared.is_stopping() or await request.is_disconnected():
            return job
        await asyncio.sleep(_SECONDS_BETWEEN_LOOKS)


@router.get("/{job_id}/log", response_class=PlainTextResponse)
def get_log(job_id: str, shared: Shared) -> Response:
    with shared.storage.database.connect() as connection:
        return PlainTextResponse(records.log_text(connection, job_id), headers={"X-Content-Type-Options": "nosniff"})


@router.get("/{job_id}/report", response_model=Report)
def get_report(job_id: str, shared: Shared) -> Response:
    """A job that missed its budget has one too."""
    with shared.storage.database.connect() as connection:
        digest = records.report_digest(connection, job_id)
    if digest is None:
        hint = "A job has one when it ends, if it got as far as measuring. See its state and its error."
        raise OctavoError("not_found", f"Job {job_id} has no report.", hint)
    return Response(shared.storage.blobs.read(digest), media_type="application/json")
