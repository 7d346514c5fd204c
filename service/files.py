"""The files in a folder, and their digests."""

import hashlib
import os
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from pydantic import BaseModel, Field

CHUNK = 1 << 20
_HASHING_THREADS = 4
_CLUTTER = ("__macosx", "thumbs.db", "desktop.ini")


class FileInfo(BaseModel):
    size: int
    sha256: str = Field(pattern="^[0-9a-f]{64}$")


def describe_bytes(content: bytes) -> FileInfo:
    return FileInfo(size=len(content), sha256=hashlib.sha256(content).hexdigest())


def size_text(size: float) -> str:
    power = min(max(int(size).bit_length() - 1, 0) // 10, 4)
    return f"{size / 1024**power:.4g} {('bytes', 'KiB', 'MiB', 'GiB', 'TiB')[power]}"


def describe_file(path: Path) -> FileInfo:
    digest, size = hashlib.sha256(), 0
    with path.open("rb") as file:
        while chunk := file.read(CHUNK):
            digest.update(chunk)
            size += len(chunk)
    return FileInfo(size=size, sha256=digest.hexdigest())


def describe_files(paths: Mapping[str, Path]) -> dict[str, FileInfo]:
    with ThreadPoolExecutor(_HASHING_THREADS) as threads:
        return dict(zip(paths, threads.map(describe_file, paths.values()), strict=True))


def files_under(folder: Path) -> dict[str, Path]:
    """By path within the folder, in sorted order."""
    return {path.relative_to(folder).as_posix(): path for path in sorted(folder.rglob("*")) if path.is_file()}


def digest_of(path: Path) -> str:
    """A file's SHA-256, or for a folder that of the list of its files' digests, as sha256sum prints it."""
    if not path.is_dir():
        return describe_file(path).sha256
    lines = (f"{file.sha256}  {name}\n" for name, file in describe_files(contents(path)).items())
    return hashlib.sha256("".join(lines).encode()).hexdigest()


def contents(folder: Path) -> dict[str, Path]:
    """By path within the folder, sorted, without hidden files and what file managers leave behind."""
    found, visited = {}, set()
    for parent, folders, files in os.walk(folder, followlinks=True):
        visited.add(os.path.realpath(parent))
        folders[:] = [n for n in folders if not _is_clutter(n) and os.path.realpath(Path(parent, n)) not in visited]
        for path in (Path(parent, name) for name in files if not _is_clutter(name)):
            if path.is_file():
                found[os.fsencode(path.relative_to(folder)).decode(errors="backslashreplace")] = path
    return dict(sorted(found.items()))


def _is_clutter(name: str) -> bool:
    return name.startswith(".") or name.lower() in _CLUTTER
