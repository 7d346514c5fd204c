"""`octavo pull`: downloads a version, and checks every file against its manifest."""

from pathlib import Path

from service.cli.client import Client
from service.cli.destination import move_into_place, staging_for
from service.cli.verdict import show_verdict
from service.errors import OctavoError, listing
from service.files import describe_file
from service.pipeline.manifest import MANIFEST, Manifest
from service.pipeline.report import REPORT, Report
from service.pipeline.workspace import read_record


def pull_version(client: Client, name: str, ref: str, target: str | None, out: Path) -> None:
    manifest_json = client.manifest_json(name, ref)
    manifest = Manifest.model_validate_json(manifest_json)
    wanted = [engine for engine in manifest.engines if target in (None, engine.target)]
    if not wanted:
        hint = f"Its targets are {listing(dict.fromkeys(engine.target for engine in manifest.engines))}."
        raise OctavoError("not_found", f"Version {manifest.version} has no engine for {target!r}.", hint)
    skipped = {engine.file for engine in manifest.engines if engine not in wanted}
    with staging_for(out) as staging:
        folder = staging / "version"
        for path in manifest.files:
            if path not in skipped:
                _download(client, manifest, path, folder)
        (folder / MANIFEST).write_bytes(manifest_json)
        report = read_record(folder / REPORT, Report)
        move_into_place(folder, out)
    show_verdict(manifest.model_copy(update={"engines": wanted}), report, str(out))


def _download(client: Client, manifest: Manifest, path: str, folder: Path) -> None:
    hint = "Pull again. If it happens again, the server's copy is damaged."
    if not (destination := (folder / path).resolve()).is_relative_to(folder):
        raise OctavoError("corrupt_download", f"The manifest names {path!r}, outside its folder.", hint)
    destination.parent.mkdir(parents=True, exist_ok=True)
    with destination.open("wb") as file:
        # By number, since `latest` may move between two files.
        file.writelines(client.file(manifest.name, str(manifest.version), path))
    if describe_file(destination) != manifest.files[path]:
        raise OctavoError("corrupt_download", f"{path} does not have the digest in its manifest.", hint)
