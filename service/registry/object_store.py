"""A folder or an S3 bucket, with their differences hidden."""

import contextlib
import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import datetime, timedelta
from pathlib import Path
from typing import Any
from urllib.parse import unquote, urlsplit

import obstore
from obstore.store import LocalStore, S3Store

from service.errors import OctavoError, brief
from service.files import CHUNK

# A whole download counts as one request, so it is the silence that is limited.
_S3_CLIENT: Any = {"timeout": "24h", "read_timeout": "60s", "connect_timeout": "5s"}
_S3_RETRIES: Any = {"max_retries": 3, "retry_timeout": timedelta(seconds=20)}
_S3_PART_BYTES, _MOST_S3_PARTS = 8 << 20, 9000


@dataclass(frozen=True)
class Stored:
    key: str
    size: int


class ObjectStore:
    def __init__(self, where: Path | str) -> None:
        """`where` is a folder, or a URL."""
        self.folder = where if isinstance(where, Path) else _folder(where.strip())
        self._store: LocalStore | S3Store
        try:
            if self.folder is not None:
                self._store = LocalStore(self.folder, mkdir=True)
            else:
                endpoint = os.environ.get("AWS_ENDPOINT_URL") or os.environ.get("AWS_ENDPOINT") or ""
                options: Any = {**_S3_CLIENT, "allow_http": endpoint.startswith("http://")}
                self._store = S3Store.from_url(str(where).strip(), client_options=options, retry_config=_S3_RETRIES)
        except (obstore.exceptions.BaseError, ValueError) as error:
            message = f"The store cannot be opened: {_first_line(error)}"
            raise OctavoError("invalid_settings", message, "Check --data and OCTAVO_STORE_URL.") from error

    def put(self, key: str, content: Path | bytes) -> None:
        size = len(content) if isinstance(content, bytes) else content.stat().st_size
        with self._explained():
            obstore.put(
                self._store, key, content, max_concurrency=2, chunk_size=max(_S3_PART_BYTES, size // _MOST_S3_PARTS)
            )

    def make_durable(self, key: str) -> None:
        """obstore leaves a file in the page cache."""
        for entry in (self.folder / key, *(self.folder / key).parents)[:4] if self.folder else ():
            descriptor = os.open(entry, os.O_RDONLY)
            try:
                os.fsync(descriptor)
            finally:
                os.close(descriptor)

    def size(self, key: str) -> int | None:
        with self._explained(), contextlib.suppress(FileNotFoundError):
            return obstore.head(self._store, key)["size"]
        return None

    def stream(self, key: str, span: tuple[int, int] | None = None) -> Iterator[bytes]:
        """Fails at once, and not at the first chunk. A missing key raises FileNotFoundError."""
        with self._explained():
            chunks = obstore.get(self._store, key, options={"range": span} if span else {}).stream(min_chunk_size=CHUNK)

        def read() -> Iterator[bytes]:
            with self._explained():
                yield from map(bytes, chunks)

        return read()

    def delete(self, key: str) -> None:
        with self._explained(), contextlib.suppress(FileNotFoundError):
            obstore.delete(self._store, key)

    def listing(self, prefix: str) -> Iterator[Stored]:
        with self._explained():
            for page in obstore.list(self._store, prefix, chunk_size=1000):
                yield from (Stored(found["path"], found["size"]) for found in page)

    def remove_unfinished(self, before: datetime) -> None:
        """What killed writers left in a folder. On S3, a lifecycle rule does this."""
        for path in self.folder.glob("sha256/*/*#*") if self.folder else ():
            with contextlib.suppress(FileNotFoundError):
                if path.stat().st_mtime < before.timestamp():
                    path.unlink()

    @contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except FileNotFoundError:
            raise
        except (obstore.exceptions.BaseError, OSError) as error:
            if self.folder is not None:
                message = f"The store's folder cannot be used: {_first_line(error)}"
                raise OctavoError("storage_error", message, "Check its free space and its permissions.") from error
            hint = "Nothing is lost. Try again, and if it lasts, check OCTAVO_STORE_URL and the AWS_* variables."
            raise OctavoError("unavailable", f"The store does not answer: {_first_line(error)}", hint) from error


def _folder(url: str) -> Path | None:
    parts = urlsplit(url)
    if parts.scheme not in ("", "file", "s3"):
        message = f"OCTAVO_STORE_URL starts with {parts.scheme}:."
        raise OctavoError(
            "invalid_settings", message, "Write s3://BUCKET/PREFIX, and set AWS_ENDPOINT_URL to the host."
        )
    return None if parts.scheme == "s3" else Path(unquote(parts.path) if parts.scheme else url).expanduser().resolve()


def _first_line(error: Exception) -> str:
    return brief(str(error).partition("\n")[0], 300)
