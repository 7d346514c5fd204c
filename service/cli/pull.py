"""`octavo pull`: downloads a version, and puts it in place whole."""

import json
import os
import shutil
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path, PurePosixPath

from service.cli.client import Client, file_route
from service.cli.destination import LISTING, check_replaceable, move_into_place, spool_for
from service.cli.display import printable, tell
from service.cli.fetcher import Fetcher
from service.cli.verdict import show_verdict
from service.errors import OctavoError
from service.layouts.formats import Format, lay_out
from service.layouts.layout import Layout
from service.pipeline.manifest import MANIFEST, Manifest
from service.pipeline.report import REPORT, Report
from service.pipeline.workspace import read_record


@dataclass(frozen=True)
class Pulled:
    manifest: Manifest
    """With only the engines that were pulled."""
    kind: Format
    layout: Layout
    out: Path


def pull_version(
    client: Client,
    name: str,
    ref: str,
    out: Path,
    target: str | None,
    kind: Format = "version",
    tensorrt: str | None = None,
    sources: Sequence[Path] = (),
) -> Pulled:
    manifest_json = client.fetch("GET", *file_route(name, ref, MANIFEST)).content
    manifest, is_repository = Manifest.model_validate_json(manifest_json), kind == "triton"
    if not is_repository:
        check_replaceable(out)
    with spool_for(out / manifest.name if is_repository else out, outside=is_repository) as spool:
        fetch, staged = Fetcher(client, manifest, spool, [*sources, out]), spool / "staged"
        layout = lay_out(manifest_json, lambda path: fetch(path).read_bytes(), kind, target, tensorrt)
        if wrong := [path for path in layout.files if path.startswith("/") or ".." in PurePosixPath(path).parts]:
            raise OctavoError(
                "corrupt_download", f"The manifest names {wrong[0]!r}, outside its folder.", "Check OCTAVO_URL."
            )
        # A Triton repository holds other models too, so each of ours is replaced on its own.
        folders = list(dict.fromkeys(path.partition("/")[0] for path in layout.files)) if is_repository else [""]
        for folder in folders:
            check_replaceable(out / folder)
        shutil.rmtree(staged, ignore_errors=True)
        for path, source in layout.files.items():
            (staged / path).parent.mkdir(parents=True, exist_ok=True)
            _place(source if isinstance(source, bytes) else fetch(source), staged / path)
        for folder in folders:
            if kind != "version":
                own = [
                    path.removeprefix(f"{folder}/") for path in layout.files if path.startswith(folder and f"{folder}/")
                ]
                (staged / folder / LISTING).write_text(json.dumps(own))
            move_into_place(staged / folder, out / folder)
    wanted = [engine for engine in manifest.engines if engine.file in layout.files.values()]
    return Pulled(manifest.model_copy(update={"engines": wanted}), kind, layout, out)


def show_pulled(pulled: Pulled, as_json: bool) -> None:
    manifest = pulled.manifest
    for warning in pulled.layout.warnings:
        tell(f"warning: {warning}")
    if pulled.kind == "version" or as_json:
        report = None if as_json else read_record(pulled.out / REPORT, Report)
        return show_verdict(manifest, report, str(pulled.out), as_json)
    if manifest.verdict.passed is False:
        tell(f"warning: Version {manifest.version} missed its accuracy budget.")
    lines = [
        f"{manifest.name} version {manifest.version}, for {pulled.kind}:",
        *(f"  {pulled.out / p}" for p in pulled.layout.files),
    ]
    return print(printable("\n".join(lines)))


def _place(source: bytes | Path, destination: Path) -> None:
    """It is on the disk before it takes the place of the old one, in case the power fails."""
    if isinstance(source, bytes):
        destination.write_bytes(source)
    else:
        try:
            os.link(source, destination) if source.stat().st_nlink == 1 else shutil.copyfile(source, destination)
        except OSError:  # a file system without links
            shutil.copyfile(source, destination)
    with destination.open("rb") as file:
        os.fsync(file.fileno())
