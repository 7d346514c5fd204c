"""Files stored under their SHA-256. A blob is written whole or not at all, and never changes."""

import os
from collections.abc import Iterator
from pathlib import Path

import obstore
from obstore.store import LocalStore

from service.errors import OctavoError, brief
from service.files import CHUNK, describe_file


class Blobs:
    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._store = LocalStore(folder, mkdir=True)

    def put(self, path: Path, sha256: str | None = None) -> str:
        """Returns the digest, which a caller who knows it may pass in."""
        sha256 = sha256 or describe_file(path).sha256
        stored = self._folder / _key(sha256)
        if not (stored.is_file() and stored.stat().st_size == path.stat().st_size):
            try:
                obstore.put(self._store, _key(sha256), path, max_concurrency=2)
            except obstore.exceptions.BaseError as error:
                message = f"A file could not be stored: {brief(error, 200)}"
                raise OctavoError("storage_error", message, "Free some space in the data folder.") from error
        # The database is about to refer to it, and obstore leaves it in the page cache.
        for entry in (stored, stored.parent, stored.parent.parent):
            descriptor = os.open(entry, os.O_RDONLY)
            try:
                os.fsync(descriptor)
            finally:
                os.close(descriptor)
        return sha256

    def stream(self, sha256: str, span: tuple[int, int] | None = None) -> Iterator[bytes]:
        """Fails at once, and not at the first chunk, if the blob is missing. `span` is (start, end)."""
        try:
            result = obstore.get(self._store, _key(sha256), options={"range": span} if span else {})
        except FileNotFoundError as error:
            raise _missing(sha256) from error
        return map(bytes, result.stream(min_chunk_size=CHUNK))

    def read(self, sha256: str) -> bytes:
        return b"".join(self.stream(sha256))

    def copy(self, sha256: str, destination: Path) -> None:
        destination.parent.mkdir(parents=True, exist_ok=True)
        with destination.open("wb") as file:
            file.writelines(self.stream(sha256))

    def read_only_path(self, sha256: str) -> Path:
        """Saves copying a large upload that a stage will only read."""
        if not (path := self._folder / _key(sha256)).is_file():
            raise _missing(sha256)
        return path


def _key(sha256: str) -> str:
    return f"sha256/{sha256[:2]}/{sha256}"


def _missing(sha256: str) -> OctavoError:
    hint = "Restore the data folder from a backup, or submit the model again."
    return OctavoError("storage_error", f"The stored file {sha256} is missing.", hint)
