"""Puts a finished version folder in place, whole or not at all."""

import ctypes
import os
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from service.errors import OctavoError
from service.files import files_under
from service.pipeline.manifest import MANIFEST, Manifest

_STAGING_PREFIX = ".octavo-partial-"
_AT_FDCWD, _RENAME_EXCHANGE = -100, 2


@contextmanager
def staging_for(out: Path) -> Iterator[Path]:
    """A scratch folder from which `move_into_place` can reach `out` by renaming."""
    out = out.resolve()
    _check_replaceable(out)
    out.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=_STAGING_PREFIX, dir=out if _must_stay(out) else out.parent) as folder:
        yield Path(folder)


def move_into_place(version: Path, out: Path) -> None:
    out = out.resolve()
    _check_replaceable(out)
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


def _check_replaceable(out: Path) -> None:
    """Only a version that Octavo wrote is ever replaced, and only if nothing was added to it."""
    hint = "Give --out a new or empty folder."
    if out.exists() and not out.is_dir():
        raise OctavoError("invalid_destination", f"{out} is a file.", hint)
    if not out.exists() or not _entries(out):
        return
    try:
        ours = {MANIFEST, *Manifest.model_validate_json((out / MANIFEST).read_bytes()).files}
    except (OSError, ValueError):
        raise OctavoError("invalid_destination", f"{out} is not empty, and is not a version.", hint) from None
    for name in files_under(out):
        if name not in ours and not name.startswith(_STAGING_PREFIX):
            raise OctavoError("invalid_destination", f"{out} holds {name}, which is not part of its version.", hint)
