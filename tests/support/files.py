"""Pictures, folders and archives."""

import io
import shutil
from pathlib import Path

from PIL import Image


def encoded(picture, format_="PNG", **keywords):
    picture = picture if isinstance(picture, Image.Image) else Image.fromarray(picture)
    picture.save(content := io.BytesIO(), format_, **keywords)
    return content.getvalue()


def folder_of(tmp_path, files):
    for name, content in files.items():
        (tmp_path / "data" / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / "data" / name).write_bytes(content)
    return tmp_path / "data"


def pack_zip(folder):
    return Path(shutil.make_archive(folder, "zip", folder))


def pack_tar(folder):
    return Path(shutil.make_archive(folder, "gztar", folder.parent, folder.name))
