"""Files stored under their SHA-256. A blob is written whole or not at all, and never changes."""

import hashlib
from collections.abc import Iterator
from dataclasses import replace
from datetime import datetime
from pathlib import Path

import sqlalchemy as sa

from service.errors import OctavoError
from service.files import FileInfo, describe_bytes, describe_file
from service.registry.database import database_time, upsert
from service.registry.object_store import ObjectStore, Stored
from service.registry.tables import blob_uses

_HINT = "Run `octavo check`. Restore from a backup, or submit the model again."


class Blobs:
    def __init__(self, store: ObjectStore, database: sa.Engine) -> None:
        self.store, self._database = store, database

    def put(self, content: Path | bytes, known: FileInfo | None = None, filename: str | None = None) -> str:
        """Returns the digest. A caller who has hashed the content passes that in."""
        file = known or (describe_bytes(content) if isinstance(content, bytes) else describe_file(content))
        if self.keep(file.sha256, filename) != file.size:
            try:
                self.store.put(_key(file.sha256), content)
            except FileNotFoundError as error:
                message = "The store's bucket or folder does not exist."
                raise OctavoError("storage_error", message, "Create it, or mend OCTAVO_STORE_URL.") from error
        self.store.make_durable(_key(file.sha256))  # the database is about to refer to it
        return file.sha256

    def keep(self, sha256: str, filename: str | None = None) -> int | None:
        """Shields a blob from collection for a while, and only then looks for it. Returns its size."""
        with self._database.begin() as connection:
            values = {"used_at": database_time(connection), **({"filename": filename} if filename else {})}
            new = upsert(connection, blob_uses).values(sha256=sha256, **values)
            connection.execute(new.on_conflict_do_update(index_elements=["sha256"], set_=values))
        return self.size(sha256)

    def size(self, sha256: str) -> int | None:
        return self.store.size(_key(sha256))

    def filename(self, sha256: str) -> str | None:
        with self._database.connect() as connection:
            name: str | None = connection.scalar(sa.select(blob_uses.c.filename).where(blob_uses.c.sha256 == sha256))
        return name

    def stream(self, sha256: str, span: tuple[int, int] | None = None) -> Iterator[bytes]:
        """`span` is (start, end)."""
        try:
            return self.store.stream(_key(sha256), span)
        except FileNotFoundError as error:
            raise OctavoError("storage_error", f"The stored file {sha256} is missing.", _HINT) from error

    def checked_stream(self, sha256: str) -> Iterator[bytes]:
        digest = hashlib.sha256()
        for chunk in self.stream(sha256):
            digest.update(chunk)
            yield chunk
        if digest.hexdigest() != sha256:
            raise OctavoError("storage_error", f"The stored file {sha256} is damaged.", _HINT)

    def read(self, sha256: str) -> bytes:
        return b"".join(self.checked_stream(sha256))

    def copy(self, sha256: str, destination: Path) -> None:
        destination.parent.mkdir(parents=True, exist_ok=True)
        with destination.open("wb") as file:
            file.writelines(self.checked_stream(sha256))

    def readable_path(self, sha256: str, scratch: Path) -> Path:
        """In a folder's store it is the blob itself, which saves copying a large upload."""
        if self.store.folder is not None and (path := self.store.folder / _key(sha256)).is_file():
            return path
        if not (scratch / sha256).exists():
            self.copy(sha256, scratch / sha256)
        return scratch / sha256

    def listing(self) -> Iterator[Stored]:
        """Their keys are their digests."""
        return (replace(found, key=found.key.rpartition("/")[2]) for found in self.store.listing("sha256/"))

    def delete_if_idle(self, sha256: str, since: datetime, *, dry_run: bool = False) -> bool:
        """The row stays locked until the blob is gone, so whoever wants it meanwhile stores it anew.

        A blob with no row is left alone: it belongs to another database, and this one may be the wrong one.
        """
        with self._database.connect() as connection:
            idle = blob_uses.delete().where(blob_uses.c.sha256 == sha256, blob_uses.c.used_at < since)
            if (is_idle := connection.execute(idle).rowcount > 0) and not dry_run:
                self.store.delete(_key(sha256))
                connection.commit()
        return is_idle


def _key(sha256: str) -> str:
    return f"sha256/{sha256[:2]}/{sha256}"
