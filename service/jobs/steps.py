"""The steps of a job. Each may be interrupted and run again, so each starts from what is stored."""

import asyncio
import logging
import tempfile
import time
from pathlib import Path

from pydantic import BaseModel

from service.errors import Failure, StageName, unexpected
from service.files import files_under
from service.jobs import records
from service.jobs.schemas import Upload
from service.pipeline.manifest import MANIFEST, Manifest
from service.pipeline.progress import StageStatus
from service.pipeline.report import REPORT
from service.pipeline.stage_runner import run_in_child
from service.pipeline.workspace import VERSION_FOLDER, InputFile, Request, Workspace
from service.registry import versions
from service.registry.storage import Storage

log = logging.getLogger(__name__)
_SECONDS_BETWEEN_WRITES = 0.2
_MOST_LOG_CHARACTERS = 1 << 20


class Outcome(BaseModel):
    """What the stages have made so far. A failure is data, since DBOS does not replay exceptions faithfully."""

    files: dict[str, str] = {}
    """Digests, by path under the workspace's results."""
    failure: Failure | None = None


async def run_stage(storage: Storage, job_id: str, stage: StageName, earlier: Outcome) -> Outcome:
    recorder = _Recorder(storage, job_id, stage)
    try:
        with tempfile.TemporaryDirectory(dir=storage.scratch) as root:
            await recorder.write()
            workspace = await asyncio.to_thread(_lay_out, storage, job_id, Path(root), earlier)
            child = asyncio.ensure_future(run_in_child(stage, workspace, recorder.set_status, recorder.add_line))
            try:
                while not child.done():
                    await asyncio.wait([child], timeout=_SECONDS_BETWEEN_WRITES)
                    await recorder.write()
            finally:
                child.cancel()
            await recorder.write()
            return await asyncio.to_thread(_keep, storage, job_id, stage, workspace, child.result().failure)
    except Exception as error:
        log.exception("Job %s: stage %s could not be run", job_id, stage)
        return Outcome(failure=unexpected(error, stage))


def conclude(storage: Storage, job_id: str, outcome: Outcome) -> None:
    """The version appears in the same transaction in which the job succeeds."""
    failure, manifest = outcome.failure, None
    if failure is None:
        try:
            manifest = Manifest.model_validate_json(storage.blobs.read(outcome.files[f"{VERSION_FOLDER}/{MANIFEST}"]))
        except Exception as error:
            failure = unexpected(error, "finalize")
    with storage.database.begin() as connection:
        records.finish(connection, job_id, outcome.files.get(f"{VERSION_FOLDER}/{REPORT}"), failure)
        if manifest is not None:
            versions.publish(connection, job_id, manifest)
    log.info("Job %s %s", job_id, f"failed: {failure.code}" if failure else "succeeded")


def _lay_out(storage: Storage, job_id: str, root: Path, earlier: Outcome) -> Workspace:
    def stored(upload: Upload) -> InputFile:
        return InputFile(path=storage.blobs.read_only_path(upload.sha256), **upload.model_dump())

    with storage.database.connect() as connection:
        submission = records.submission(connection, job_id)
    request = Request(
        name=submission.name,
        options=submission.options,
        model=stored(submission.model),
        dataset=stored(submission.dataset),
        validation=stored(submission.validation) if submission.validation else None,
    )
    workspace = Workspace.create(root, request)
    for name, digest in earlier.files.items():
        storage.blobs.copy(digest, workspace.results / name)
    return workspace


def _keep(storage: Storage, job_id: str, stage: StageName, workspace: Workspace, failure: Failure | None) -> Outcome:
    files = files_under(workspace.results)
    if failure is None:
        with storage.database.begin() as connection:
            records.finish_stage(connection, job_id, stage)
    else:
        files = {name: path for name, path in files.items() if path.name == REPORT}
    return Outcome(files={name: storage.blobs.put(path) for name, path in files.items()}, failure=failure)


class _Recorder:
    """Holds a child's latest status and its new log lines until they are written to the database."""

    def __init__(self, storage: Storage, job_id: str, stage: StageName) -> None:
        self._database, self._job_id, self._stage = storage.database, job_id, stage
        self._started = time.monotonic()
        self._status = StageStatus()
        self._lines = [f"== {stage} =="]
        self._room = _MOST_LOG_CHARACTERS

    def set_status(self, status: StageStatus) -> None:
        self._status = status

    def add_line(self, line: str) -> None:
        if self._room > 0:
            self._room -= len(line) + 1
            self._lines.append(line if self._room > 0 else "The rest of this stage's log is too long to keep.")

    async def write(self) -> None:
        lines, self._lines = self._lines, []
        await asyncio.to_thread(self._write, self._status, lines)

    def _write(self, status: StageStatus, lines: list[str]) -> None:
        with self._database.begin() as connection:
            records.update_stage(connection, self._job_id, self._stage, status, time.monotonic() - self._started)
            records.append_log(connection, self._job_id, lines)
