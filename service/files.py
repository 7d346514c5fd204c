"""Digests of files and folders."""

import hashlib
from pathlib import Path

from pydantic import BaseModel, Field

CHUNK = 1 << 20


class FileInfo(BaseModel):
    size: int
    sha256: str = Field(pattern="^[0-9a-f]{64}$")


def describe_file(path: Path) -> FileInfo:
    digest, size = hashlib.sha256(), 0
    with path.open("rb") as file:
        while chunk := file.read(CHUNK):
            digest.update(chunk)
            size += len(chunk)
    return FileInfo(size=size, sha256=digest.hexdigest())


def files_under(folder: Path) -> dict[str, Path]:
    """By path within the folder, in sorted order."""
    return {path.relative_to(folder).as_posix(): path for path in sorted(folder.rglob("*")) if path.is_file()}
