"""Streams a multipart form to disk, hashing each part on the way.

Starlette's own parser spools to the system's temporary folder, which is often small or in memory.
"""

import hashlib
from collections.abc import Collection
from dataclasses import dataclass, field
from pathlib import Path, PureWindowsPath
from typing import BinaryIO

from fastapi import Request
from python_multipart.exceptions import FormParserError
from python_multipart.multipart import MultipartParser, parse_options_header
from starlette.concurrency import run_in_threadpool
from starlette.requests import ClientDisconnect

from service.errors import OctavoError, listing, nearest

EXAMPLE = "Send a form like this: curl -F name=NAME -F model=@model.pb -F dataset=@calibration.npz URL."
_LARGEST_TEXT = 1 << 20


@dataclass
class Part:
    field_name: str
    path: Path
    filename: str | None
    size: int = 0
    digest: "hashlib._Hash" = field(default_factory=hashlib.sha256)

    def content(self) -> bytes:
        if self.size > _LARGEST_TEXT:
            message = f"The field {self.field_name} has {self.size} bytes, and the limit is {_LARGEST_TEXT}."
            raise OctavoError("invalid_request", message, EXAMPLE)
        return self.path.read_bytes()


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
        self._header_name += data[start:end]

    def _on_header_value(self, data: bytes, start: int, end: int) -> None:
        self._header_value += data[start:end]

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
        filename = PureWindowsPath(parameters.get(b"filename", b"").decode(errors="replace")).name[:200]
        part = self.parts[name] = Part(name, self._folder / name, filename or None)
        self._open = part, part.path.open("wb")

    def _on_data(self, data: bytes, start: int, end: int) -> None:
        if self._open is not None:
            (part, file), chunk = self._open, memoryview(data)[start:end]
            file.write(chunk)
            part.digest.update(chunk)
            part.size += len(chunk)

    def close_part(self) -> None:
        if self._open is not None:
            self._open[1].close()
            self._open = None

    def _on_end(self) -> None:
        self.complete = True
