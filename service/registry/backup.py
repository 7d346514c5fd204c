"""Copies everything from one storage to another, while the first is in use."""

import sqlalchemy as sa

from service.errors import OctavoError
from service.files import FileInfo
from service.registry.storage import Storage
from service.registry.tables import blob_uses, jobs, metadata, workers

_TABLES = [table for table in metadata.sorted_tables if table not in (blob_uses, workers)]
_ROWS_AT_ONCE = 1000


def require_empty(storage: Storage) -> None:
    with storage.database.connect() as connection:
        if connection.scalar(sa.select(jobs.c.id).limit(1)):
            message = "The database to restore into has jobs in it."
            raise OctavoError("invalid_destination", message, "Restore into a new data folder or database.")


def copy_storage(source: Storage, destination: Storage) -> int:
    """Replaces the destination's rows with those of one moment. Returns how many blobs it lacked.

    The rows are read before the blobs and committed after them, so none refers to a blob that was not copied.
    """
    snapshot = sa.create_engine(sa.URL.create("sqlite", database=str(destination.scratch / "snapshot.sqlite")))
    metadata.drop_all(snapshot)
    metadata.create_all(snapshot)
    _copy_rows(source.database, snapshot)
    copied = 0
    for blob in list(source.blobs.listing()):
        if (
            destination.blobs.keep(blob.key, source.blobs.filename(blob.key)) != blob.size
            and source.blobs.size(blob.key) is not None
        ):
            source.blobs.copy(blob.key, spool := destination.scratch / "blob")
            destination.blobs.put(spool, FileInfo(size=blob.size, sha256=blob.key))
            spool.unlink()
            copied += 1
    _copy_rows(snapshot, destination.database)
    snapshot.dispose()
    (destination.scratch / "snapshot.sqlite").unlink()
    return copied


def _copy_rows(source: sa.Engine, destination: sa.Engine) -> None:
    with source.connect() as reading, destination.begin() as writing:
        is_sqlite = source.dialect.name == "sqlite"
        reading.exec_driver_sql("BEGIN" if is_sqlite else "SET TRANSACTION ISOLATION LEVEL REPEATABLE READ")
        for table in reversed(_TABLES):
            writing.execute(table.delete())
        for table in _TABLES:
            for rows in (
                reading.execute(table.select().execution_options(yield_per=_ROWS_AT_ONCE)).mappings().partitions()
            ):
                writing.execute(table.insert(), [dict(row) for row in rows])
            if "position" in table.c and destination.dialect.name == "postgresql":
                counter = sa.func.pg_get_serial_sequence(table.name, "position")
                writing.execute(sa.select(sa.func.setval(counter, sa.func.max(table.c.position))))
