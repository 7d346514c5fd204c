"""`octavo build`: stage 3 alone, on the machine that will run the engine."""

import shutil
from contextlib import ExitStack
from pathlib import Path

from service.cli.client import Client
from service.cli.destination import move_into_place, staging_for
from service.cli.display import libraries_silenced
from service.cli.local_stages import run_tasks
from service.cli.pull import pull_version, show_pulled
from service.cli.verdict import show_folder
from service.engines.targets import AUTO, LOCAL
from service.engines.this_machine import default_target, this_machine
from service.errors import OctavoError
from service.jobs.schemas import Job
from service.pipeline.manifest import MANIFEST, BuiltEngines, Manifest
from service.pipeline.options import BuildRequest
from service.pipeline.report import REPORT, Report
from service.pipeline.tasks import build_tasks
from service.pipeline.version_folder import read_version
from service.pipeline.workspace import Workspace, read_record
from service.processes import in_new_process


def build_here(
    folder: Path, out: Path, target: str | None, request: BuildRequest, publish: bool, as_json: bool
) -> None:
    manifest, client = read_version(folder), Client.from_settings() if publish else None
    request.targets = [target] if target else request.targets
    if client is not None:
        request.targets = [_target_to_publish(client, manifest, request.targets or [AUTO])]
    tasks = build_tasks(request.over(manifest.options))
    with staging_for(out) as staging:
        workspace = Workspace.create(staging)
        for name in manifest.files:
            (workspace.version / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(folder / name, workspace.version / name)
        (workspace.version / MANIFEST).write_text(manifest.to_json(), "utf-8")
        run_tasks(tasks, workspace, lambda: request)
        move_into_place(workspace.version, out)
    if client is None:
        return show_folder(out, as_json)
    try:
        job = _publish(client, out, str(tasks[0].target))
    except OctavoError as error:
        error.failure.hint += f" The engine that was built is in {out}."
        raise
    return show_pulled(pull_version(client, job.name, str(job.version), out, tasks[0].target), as_json)


def _target_to_publish(client: Client, manifest: Manifest, asked: list[str]) -> str:
    """Fails now for all that it can, since a build may take an hour."""
    if (number := manifest.version or manifest.parent) is None or len(asked) > 1:
        message = "--publish adds one target to a version that came from the server."
        raise OctavoError("invalid_version", message, "Submit the model, `octavo pull` it, and build from that folder.")
    client.call("GET", "models", manifest.name, "versions", str(number))
    if client.call("GET", "me")["scope"] == "read":
        raise OctavoError("forbidden", "Publishing needs the scope submit.", "Set OCTAVO_TOKEN to such a token.")
    with libraries_silenced():
        target = in_new_process(default_target) if asked == [AUTO] else asked[0]
        # `local` would mean nothing to the server.
        return in_new_process(this_machine).usual_name if target == LOCAL else target


def _publish(client: Client, folder: Path, target: str) -> Job:
    manifest = read_record(folder / MANIFEST, Manifest)
    built = BuiltEngines(
        engines=[engine for engine in read_record(folder / REPORT, Report).engines if engine.target == target],
        graphs={segment.graph: manifest.files[segment.graph].sha256 for segment in manifest.engine_segments},
        software=manifest.software,
    )
    with ExitStack() as stack:
        plans = {f"plan{at}": stack.enter_context((folder / e.file).open("rb")) for at, e in enumerate(built.engines)}
        route = ["models", manifest.name, "versions", str(manifest.parent), "engines"]
        return client.start(route, data={"description": built.model_dump_json()}, files=plans)
