"""Streams a body or a multipart form to disk, hashing each part on the way.

Starlette's own parser spools to the system's temporary folder, which is often small or in memory.
"""

import hashlib
import shutil
import tempfile
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path, PureWindowsPath
from typing import BinaryIO

from fastapi import Request
from python_multipart.exceptions import FormParserError
from python_multipart.multipart import MultipartParser, parse_options_header
from starlette.concurrency import run_in_threadpool
from starlette.requests import ClientDisconnect

from service.errors import OctavoError, listing, nearest
from service.files import FileInfo, size_text

EXAMPLE = "Send a form like this: curl -F name=NAME -F model=@model.pb -F dataset=@calibration.npz URL."
_LARGEST_TEXT = 1 << 20
_LARGEST_HEADER = 1 << 14
_SPARE_BYTES = 8 << 20


@dataclass
class Part:
    field_name: str
    path: Path
    filename: str | None
    size: int = 0
    digest: "hashlib._Hash" = field(default_factory=hashlib.sha256)

    def add(self, file: BinaryIO, chunk: bytes | memoryview) -> None:
        file.write(chunk)
        self.digest.update(chunk)
        self.size += len(chunk)

    @property
    def info(self) -> FileInfo:
        return FileInfo(size=self.size, sha256=self.digest.hexdigest())

    def content(self, limit: int = _LARGEST_TEXT) -> bytes:
        if self.size > limit:
            message = f"The field {self.field_name} has {self.size} bytes, and the limit is {limit}."
            raise OctavoError("too_large", message, EXAMPLE)
        return self.path.read_bytes()


@contextmanager
def upload_folder(request: Request, scratch: Path) -> Iterator[Path]:
    """Refuses at once what would not fit, so that an upload cannot take the room that the database needs."""
    needed, free = int(request.headers.get("content-length") or 0), shutil.disk_usage(scratch).free
    if needed + _SPARE_BYTES > free:
        message = f"The upload has {size_text(needed)}, and the server's disk has {size_text(free)} free."
        raise OctavoError("storage_error", message, "Free some space there, for example with `octavo gc`.")
    with tempfile.TemporaryDirectory(dir=scratch) as folder:
        yield Path(folder)


async def receive_body(request: Request, folder: Path) -> Part:
    part = Part("body", folder / "body", None)
    try:
        with part.path.open("wb") as file:
            async for chunk in request.stream():
                await run_in_threadpool(part.add, file, chunk)
    except ClientDisconnect as error:
        raise OctavoError("invalid_request", "The body is cut short.", "Send it again.") from error
    return part


async def receive_form(request: Request, known: Collection[str], folder: Path) -> dict[str, Part]:
    kind, parameters = parse_options_header(request.headers.get("content-type"))
    if kind.lower() != b"multipart/form-data" or not parameters.get(b"boundary"):
        raise OctavoError("invalid_request", "The body is not multipart/form-data.", EXAMPLE)
    form = _Form(known, folder)
    try:
        parser = form.parser(parameters[b"boundary"])
        async for chunk in request.stream():
            await run_in_threadpool(parser.write, chunk)
    except (FormParserError, ClientDisconnect) as error:
        raise OctavoError("invalid_request", f"The form is malformed or cut short. {error}", EXAMPLE) from error
    finally:
        form.close_part()
    if not form.complete:
        raise OctavoError("invalid_request", "The form is cut short.", "Send it again.")
    return form.parts


def plain_filename(given: str) -> str:
    """It is only ever shown, and never opened."""
    return PureWindowsPath(given.replace("\0", "")).name[:200]


class _Form:
    def __init__(self, known: Collection[str], folder: Path) -> None:
        self.parts: dict[str, Part] = {}
        self.complete = False
        self._known, self._folder = known, folder
        self._header_name = self._header_value = self._disposition = b""
        self._open: tuple[Part, BinaryIO] | None = None

    def parser(self, boundary: bytes) -> MultipartParser:
        return MultipartParser(
            boundary,
            {
                "on_header_field": self._on_header_name,
                "on_header_value": self._on_header_value,
                "on_header_end": self._on_header_end,
                "on_headers_finished": self._open_part,
                "on_part_data": self._on_data,
                "on_part_end": self.close_part,
                "on_end": self._on_end,
            },
        )

    def _on_header_name(self, data: bytes, start: int, end: int) -> None:
        self._header_name = (self._header_name + data[start:end])[:_LARGEST_HEADER]

    def _on_header_value(self, data: bytes, start: int, end: int) -> None:
        self._header_value = (self._header_value + data[start:end])[:_LARGEST_HEADER]

    def _on_header_end(self) -> None:
        if self._header_name.lower() == b"content-disposition":
            self._disposition = self._header_value
        self._header_name = self._header_value = b""

    def _open_part(self) -> None:
        _, parameters = parse_options_header(self._disposition)
        self._disposition = b""
        name = parameters.get(b"name", b"").decode(errors="replace")
        if name not in self._known:
            likely = nearest(name, self._known, 1)
            hint = f"Did you mean {likely[0]}?" if likely else f"The fields are {listing(self._known)}."
            raise OctavoError("invalid_request", f"The form has an unknown field, {name[:100]!r}.", hint)
        if name in self.parts:
            raise OctavoError("invalid_request", f"The form has the field {name} twice.", "Send it once.")
        filename = plain_filename(parameters.get(b"filename", b"").decode(errors="replace"))
        part = self.parts[name] = Part(name, self._folder / name, filename or None)
        self._open = part, part.path.open("wb")

    def _on_data(self, data: bytes, start: int, end: int) -> None:
        if self._open is not None:
            part, file = self._open
            part.add(file, memoryview(data)[start:end])

    def close_part(self) -> None:
        if self._open is not None:
            self._open[1].close()
            self._open = None

    def _on_end(self) -> None:
        self.complete = True
