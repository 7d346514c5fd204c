"""Sends a stored file, with an ETag and support for Range."""

import base64
import re
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass

from fastapi import Request, Response
from fastapi.responses import StreamingResponse

from service.api.problems import problem
from service.errors import Failure
from service.files import FileInfo, describe_bytes
from service.registry.blobs import Blobs

INERT_PAGE = {"Content-Security-Policy": "sandbox; default-src 'none'; style-src 'unsafe-inline'"}
_MEDIA_TYPES = {"html": "text/html", "json": "application/json", "tar": "application/x-tar"}


@dataclass(frozen=True)
class Download:
    size: int
    tag: str
    """It changes whenever the content does."""
    read: Callable[[int, int], Iterator[bytes]]
    """Takes the start and the end."""
    is_tag_sha256: bool = True

    @classmethod
    def of_bytes(cls, content: bytes) -> "Download":
        return cls(len(content), describe_bytes(content).sha256, lambda start, end: iter([content[start:end]]))

    @classmethod
    def of_blob(cls, blobs: Blobs, file: FileInfo) -> "Download":
        return cls(file.size, file.sha256, lambda start, end: blobs.stream(file.sha256, (start, end)))


def send(request: Request, file: Download, filename: str, extra: Mapping[str, str]) -> Response:
    etag = f'"{file.tag}"'
    plain_name = re.sub(r"[^A-Za-z0-9._-]", "_", filename)
    headers = {
        **extra,
        "ETag": etag,
        "Accept-Ranges": "bytes",
        "Cache-Control": "no-cache",  # `latest` moves
        "Content-Disposition": f'attachment; filename="{plain_name}"',
    }
    if filename.endswith(".html"):
        headers |= {**INERT_PAGE, "Content-Disposition": f'inline; filename="{plain_name}"'}
    if file.is_tag_sha256:
        headers["Repr-Digest"] = f"sha-256=:{base64.b64encode(bytes.fromhex(file.tag)).decode()}:"
    if etag in request.headers.get("if-none-match", ""):
        return Response(status_code=304, headers=headers)
    is_current = request.headers.get("if-range", etag) == etag
    span = _span(request.headers.get("range", ""), file.size) if is_current else None
    start, end = span or (0, file.size)
    if span and start >= end:
        message = f"The range lies outside the file's {file.size} bytes."
        failure = Failure(code="range_not_satisfiable", message=message, hint="Download it from the start.")
        return problem(failure, headers={"Content-Range": f"bytes */{file.size}"})
    if span:
        headers["Content-Range"] = f"bytes {start}-{end - 1}/{file.size}"
    headers["Content-Length"] = str(end - start)
    media_type = _MEDIA_TYPES.get(filename.rpartition(".")[2], "application/octet-stream")
    body = iter(()) if request.method == "HEAD" or start == end else file.read(start, end)
    return StreamingResponse(body, 206 if span else 200, headers, media_type)


def _span(header: str, size: int) -> tuple[int, int] | None:
    """(start, end) for a single range. Anything else is ignored, as HTTP allows."""
    match = re.fullmatch(r"bytes=([0-9]{0,18})-([0-9]{0,18})", header.strip())
    first, last = match.groups() if match else ("", "")
    if not first:
        return (max(size - int(last), 0), size) if last else None
    if last and int(last) < int(first):
        return None
    return int(first), min(int(last) + 1, size) if last else size
