"""Frees the blobs that nothing refers to, and checks those that something does."""

from collections import defaultdict, deque
from datetime import datetime, timedelta

import sqlalchemy as sa
from pydantic import BaseModel

from service.errors import OctavoError, listing
from service.jobs.schemas import UNFINISHED
from service.jobs.submissions import UPLOADS
from service.pipeline.manifest import Manifest
from service.registry.database import database_time
from service.registry.storage import Storage
from service.registry.tables import jobs, versions


class Collection(BaseModel):
    blobs: int = 0
    bytes: int = 0


class Inspection(BaseModel):
    blobs: int = 0
    bytes: int = 0
    faults: list[str] = []


def collect_garbage(storage: Storage, grace: timedelta, keep_uploads: timedelta | None, dry_run: bool) -> Collection:
    """`grace` spares what was stored so lately that its row may still be on its way."""
    with storage.database.connect() as connection:
        now = database_time(connection)
        wanted = _references(connection, None if keep_uploads is None else now - keep_uploads)
    freed = Collection()
    for blob in list(storage.blobs.listing()):
        if blob.key not in wanted and storage.blobs.delete_if_idle(blob.key, now - grace, dry_run=dry_run):
            freed.blobs, freed.bytes = freed.blobs + 1, freed.bytes + blob.size
    if not dry_run:
        storage.blobs.store.remove_unfinished(now - grace)
    return freed


def check_storage(storage: Storage) -> Inspection:
    """Reads every blob. The uploads of ended jobs may be gone, since `gc` can be told to free them."""
    found = Inspection()
    with storage.database.connect() as connection:
        if connection.dialect.name == "sqlite":
            answers = connection.exec_driver_sql("PRAGMA integrity_check").scalars()
            found.faults += [f"The database: {answer}" for answer in answers if answer != "ok"]
        needed, known = _references(connection, database_time(connection)), _references(connection, None)
    stored = {blob.key: blob.size for blob in storage.blobs.listing()}
    found.faults += [
        f"{digest} is missing: {listing(users, 3)}" for digest, users in needed.items() if digest not in stored
    ]
    for digest, size in stored.items():
        try:
            deque(storage.blobs.checked_stream(digest), maxlen=0)
        except OctavoError as error:
            if error.failure.code == "unavailable":
                raise
            if storage.blobs.size(digest) is not None:
                found.faults.append(f"{digest} is damaged: {listing(known.get(digest, ['nothing refers to it']), 3)}")
        found.blobs, found.bytes = found.blobs + 1, found.bytes + size
    return found


def _references(connection: sa.Connection, uploads_since: datetime | None) -> dict[str, list[str]]:
    """What refers to each digest. Jobs are read first, since a job's files pass to its version."""
    users: dict[str, list[str]] = defaultdict(list)
    for job in connection.execute(jobs.select().execution_options(yield_per=1000)):
        files = {**(job.files or {}), **({"report": job.report_sha256} if job.report_sha256 else {})}
        if job.state in UNFINISHED or uploads_since is None or job.finished_at > uploads_since:
            files |= {key: job.submission[key]["sha256"] for key in UPLOADS if job.submission.get(key)}
        for name, digest in files.items():
            users[digest].append(f"{name} of job {job.id}")
    for version in connection.execute(versions.select().execution_options(yield_per=100)):
        for name, file in Manifest.model_validate_json(version.manifest).files.items():
            users[file.sha256].append(f"{name} of {version.name}@{version.version}")
    return dict(users)
