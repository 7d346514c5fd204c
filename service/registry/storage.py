"""The server's data folder."""

import fcntl
import os
import shutil
from dataclasses import dataclass
from pathlib import Path

import sqlalchemy as sa

from service.errors import OctavoError
from service.registry.blobs import Blobs
from service.registry.database import open_database


@dataclass(frozen=True)
class Storage:
    database: sa.Engine
    blobs: Blobs
    scratch: Path
    """For uploads under way and running stages. Nothing in it has to survive."""


def open_storage(folder: Path) -> Storage:
    """Takes the folder for the life of this process: a second server would run the same jobs again."""
    folder = folder.expanduser().resolve()
    folder.mkdir(parents=True, exist_ok=True)
    try:
        fcntl.flock(os.open(folder / "lock", os.O_CREAT | os.O_RDWR, 0o644), fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError as error:
        message = f"Another Octavo server is using {folder}."
        raise OctavoError("invalid_settings", message, "Stop it, or choose another --data.") from error
    # Not a plain name like tmp, since it is emptied and --data may name a folder with other things in it.
    scratch = folder / "octavo-scratch"
    shutil.rmtree(scratch, ignore_errors=True)
    scratch.mkdir(exist_ok=True)
    return Storage(open_database(folder / "octavo.sqlite"), Blobs(folder / "blobs"), scratch)
