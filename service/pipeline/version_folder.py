"""Opens a version's folder, and finds the engines in it that load on this machine."""

from pathlib import Path

from service.engines.targets import Machine
from service.engines.this_machine import gpu_here, this_machine
from service.errors import OctavoError, brief, listing
from service.files import describe_files
from service.pipeline.manifest import MANIFEST, Engine, Manifest

_HINT = "Give a folder that `octavo convert` or `octavo pull` wrote, unchanged."


def read_version(folder: Path) -> Manifest:
    """The manifest, once every file is known to be whole. Targets that were not pulled are left out of it."""
    try:
        manifest = Manifest.model_validate_json((folder / MANIFEST).read_bytes())
    except (OSError, ValueError) as error:
        message = f"{folder} has no readable {MANIFEST}: {brief(error, 200)}"
        raise OctavoError("invalid_version", message, _HINT) from error
    pulled = {engine.target for engine in manifest.engines if (folder / engine.file).parent.is_dir()}
    absent = {engine.file for engine in manifest.engines if engine.target not in pulled}
    manifest.engines = [engine for engine in manifest.engines if engine.target in pulled]
    manifest.files = {name: file for name, file in manifest.files.items() if name not in absent}
    named = [n for s in manifest.segments for n in (s.graph, s.float_graph, s.cache, s.portable_graph) if n]
    paths = {name: folder / name for name in (*manifest.files, *named, *(engine.file for engine in manifest.engines))}
    inside = {n: p for n, p in paths.items() if p.is_file() and not Path(n).is_absolute() and ".." not in Path(n).parts}
    found = describe_files(inside)
    if wrong := [name for name in paths if name not in found or found[name] != manifest.files.get(name)]:
        raise OctavoError(
            "invalid_version", f"In {folder}, these are missing or were changed: {listing(wrong)}.", _HINT
        )
    return manifest


def engines_for_here(manifest: Manifest, target: str | None = None) -> tuple[list[Engine], Machine]:
    """The first target that loads here. The error says why none does."""
    targets = [manifest.engines_for(name) for name in ([target] if target else manifest.targets)]
    gpu, reasons = gpu_here(), []
    # Those that were run on this very kind of GPU come first.
    for engines in sorted(targets, key=lambda found: not (found[0].check and found[0].check.machine.gpu == gpu.name)):
        try:
            machine = this_machine(engines[0].runtime)
            against = engines[0].why_not_on(machine)
        except OctavoError as error:
            against = [error.failure.message.rstrip(".")]
        if not against:
            return engines, machine
        reasons.append(f"The {engines[0].target} engine does not load here: {'; '.join(against)}.")
    hint = "Pull the target for this machine, or build one here: `octavo build DIR --out NEW_DIR`."
    raise OctavoError("engine_incompatible", " ".join(reasons) or "The folder holds no engine.", hint)
