"""Puts a finished version folder in place, whole or not at all."""

import ctypes
import fcntl
import hashlib
import json
import os
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from service.errors import OctavoError
from service.files import files_under
from service.pipeline.manifest import MANIFEST, Manifest

LISTING = ".octavo-files.json"
"""What marks a folder as ours if it has no manifest."""
_STAGING_PREFIX = ".octavo-partial-"
_AT_FDCWD, _RENAME_EXCHANGE = -100, 2


@contextmanager
def staging_for(out: Path) -> Iterator[Path]:
    """A scratch folder from which `move_into_place` can reach `out` by renaming."""
    out = out.resolve()
    check_replaceable(out)
    out.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=_STAGING_PREFIX, dir=out if _must_stay(out) else out.parent) as folder:
        yield Path(folder)


@contextmanager
def spool_for(out: Path, *, outside: bool = False) -> Iterator[Path]:
    """Like staging_for, but the next try gets the same folder, with what a failed one left in it.

    With `outside`, `out` is a model in a Triton repository, which would take any folder in it for a model.
    """
    out = out.resolve()
    top = out.parent if outside else out
    parent = top if _must_stay(top) else top.parent
    spool = parent / f"{_STAGING_PREFIX}{hashlib.sha256(bytes(out)).hexdigest()[:12]}"
    out.parent.mkdir(parents=True, exist_ok=True)
    spool.mkdir(exist_ok=True)
    lock = os.open(spool, os.O_RDONLY)
    try:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise OctavoError("invalid_destination", f"Another pull is writing to {out}.", "Wait for it.") from None
        try:
            yield spool
        except OctavoError as error:
            if error.failure.code not in ("server_unreachable", "unavailable"):
                shutil.rmtree(spool, ignore_errors=True)
            raise
        shutil.rmtree(spool, ignore_errors=True)
    finally:
        os.close(lock)


def move_into_place(version: Path, out: Path) -> None:
    out = out.resolve()
    check_replaceable(out)
    if not out.exists():
        version.rename(out)
    elif _must_stay(out) or not _exchange(version, out):
        # The manifest goes first and comes last, so a folder that has one is whole.
        (out / MANIFEST).unlink(missing_ok=True)
        for entry in _entries(out):
            shutil.rmtree(entry) if entry.is_dir() else entry.unlink()
        for entry in sorted(version.iterdir(), key=lambda entry: entry.name == MANIFEST):
            entry.rename(out / entry.name)


def _must_stay(out: Path) -> bool:
    return out.is_dir() and (out == Path.cwd() or os.path.ismount(out) or not os.access(out.parent, os.W_OK))


def _exchange(first: Path, second: Path) -> bool:
    rename = getattr(ctypes.CDLL(None), "renameat2", None)
    return rename is not None and rename(_AT_FDCWD, bytes(first), _AT_FDCWD, bytes(second), _RENAME_EXCHANGE) == 0


def _entries(folder: Path) -> list[Path]:
    return [entry for entry in folder.iterdir() if not entry.name.startswith(_STAGING_PREFIX)]


def check_replaceable(out: Path) -> None:
    """Only a folder that Octavo wrote is ever replaced, and only if nothing was added to it."""
    hint = "Give --out a new or empty folder."
    if out.exists() and not out.is_dir():
        raise OctavoError("invalid_destination", f"{out} is a file.", hint)
    if not out.exists() or not _entries(out):
        return
    try:
        if (out / LISTING).exists():
            ours = {LISTING, *json.loads((out / LISTING).read_bytes())}
        else:
            ours = {MANIFEST, *Manifest.model_validate_json((out / MANIFEST).read_bytes()).files}
    except (OSError, ValueError):
        raise OctavoError("invalid_destination", f"{out} is not empty, and Octavo did not write it.", hint) from None
    for name in files_under(out):
        if name not in ours and not name.startswith(_STAGING_PREFIX):
            raise OctavoError("invalid_destination", f"{out} holds {name}, which Octavo did not write.", hint)
