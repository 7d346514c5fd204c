"""`octavo backup` and `octavo restore`. A backup has the layout of a data folder."""

from pathlib import Path

from service.cli.serving import opened
from service.errors import OctavoError
from service.registry.backup import copy_storage, require_empty
from service.registry.storage import Storage, open_storage
from service.settings import Settings

_STARTED, _WHOLE = "octavo-backup", "octavo-backup-complete"


def back_up(folder: Path, data: Path | None) -> int:
    if folder.exists() and not (folder / _STARTED).exists() and (folder.is_file() or any(folder.iterdir())):
        raise OctavoError("invalid_destination", f"{folder} is not empty, and is not a backup.", "Name a new folder.")
    with opened(data) as source:
        folder.mkdir(parents=True, exist_ok=True)
        (folder / _STARTED).touch()
        destination = _open_backup(folder, source)
        copied = copy_storage(source, destination)
        destination.database.dispose()
    (folder / _WHOLE).touch()
    return copied


def restore_from(folder: Path, data: Path | None) -> int:
    if not (folder / _WHOLE).exists():
        raise OctavoError("invalid_settings", f"{folder} holds no finished backup.", "Name what `octavo backup` wrote.")
    with opened(data, must_exist=False) as destination:
        require_empty(destination)
        return copy_storage(_open_backup(folder, destination), destination)


def _open_backup(folder: Path, other: Storage) -> Storage:
    backup = open_storage(Settings(data=folder, database_url=None, store_url=None), "command")
    if backup.database.url == other.database.url:
        raise OctavoError("invalid_destination", f"{folder} is the data folder itself.", "Name another folder.")
    return backup
