"""/v1/models/{name}/versions/{ref}: what a version holds. `ref` is a number, `latest` or an alias."""

from pathlib import PurePosixPath

from fastapi import APIRouter, Request, Response

from service.api.access import READ
from service.api.context import Context, Shared, StandingVersion
from service.api.downloads import Download, send
from service.api.tar_stream import as_tar
from service.errors import OctavoError, listing
from service.layouts.formats import Format, lay_out, with_header
from service.pipeline.manifest import MANIFEST, Engine, Manifest

router = APIRouter(prefix="/v1/models/{name}/versions/{ref}", tags=["models"], dependencies=[READ])


@router.get("", response_model=Manifest)
def get_manifest(version: StandingVersion) -> Response:
    """`ref` is a number, `latest` or an alias."""
    return Response(version.manifest_json, media_type="application/json")


@router.get("/engine", response_class=Response)
@router.head("/engine", include_in_schema=False)
def get_engine(
    request: Request, version: StandingVersion, shared: Shared, target: str | None = None, segment: str | None = None
) -> Response:
    """The plan as TensorRT wrote it. The header `Octavo-Loads-On` says where it loads."""
    manifest = version.manifest
    engine = _choose_engine(manifest, target and target.lower(), segment)
    part = "" if engine.segment == "model" else f"-{engine.segment}"
    return _send_file(request, shared, manifest, engine.file, f"{_title(manifest)}{part}-{engine.target}.plan")


@router.get("/archive", response_class=Response)
@router.head("/archive", include_in_schema=False)
def get_archive(
    request: Request,
    version: StandingVersion,
    shared: Shared,
    target: str | None = None,
    format: Format = "version",
    tensorrt: str | None = None,
) -> Response:
    """One tar file: the whole version, or its layout for Triton or DeepStream."""
    manifest, blobs = version.manifest, shared.storage.blobs
    layout = lay_out(
        version.manifest_json.encode(),
        lambda path: blobs.read(manifest.files[path].sha256),
        format,
        target and target.lower(),
        tensorrt,
    )
    members = {
        path: Download.of_bytes(source)
        if isinstance(source, bytes)
        else Download.of_blob(blobs, manifest.files[source])
        for path, source in layout.files.items()
    }
    filename = f"{_title(manifest)}{'' if format == 'version' else f'-{format}'}.tar"
    return send(request, as_tar(members, version.created_at), filename, {"Octavo-Version": str(manifest.version)})


@router.get("/cache", response_class=Response)
def get_cache(
    request: Request, version: StandingVersion, shared: Shared, tensorrt: str | None = None, segment: str | None = None
) -> Response:
    """The calibration cache, with the header that the release `tensorrt`, such as 8.6.1, wants."""
    manifest = version.manifest
    caches = {own.name: own.cache for own in manifest.segments if own.cache}
    if segment is None and len(caches) > 1:
        raise OctavoError("ambiguous_engine", f"There are caches for {listing(caches)}.", "Name one as ?segment=.")
    if (path := caches.get(segment) if segment else next(iter(caches.values()), None)) is None:
        raise OctavoError("not_found", f"Version {manifest.version} has no such cache.", f"It has {listing(caches)}.")
    content = with_header(shared.storage.blobs.read(manifest.files[path].sha256), tensorrt)
    return send(request, Download.of_bytes(content), path, {"Octavo-Version": str(manifest.version)})


@router.get("/files/{path:path}", response_class=Response)
@router.head("/files/{path:path}", include_in_schema=False)
def get_file(request: Request, path: str, version: StandingVersion, shared: Shared) -> Response:
    manifest = version.manifest
    if path == MANIFEST:
        return send(request, Download.of_bytes(version.manifest_json.encode()), MANIFEST, {})
    if path not in manifest.files:
        hint = f"Its files are {listing([MANIFEST, *manifest.files], 30)}."
        raise OctavoError("not_found", f"Version {version.number} has no file {path[:200]!r}.", hint)
    return _send_file(request, shared, manifest, path, PurePosixPath(path).name)


def _title(manifest: Manifest) -> str:
    return f"{manifest.name}-v{manifest.version}"


def _choose_engine(manifest: Manifest, target: str | None, segment: str | None) -> Engine:
    found = [e for e in manifest.engines if target in (None, e.target) and segment in (None, e.segment)]
    if len(found) == 1:
        return found[0]
    choices = listing((f"?target={e.target}&segment={e.segment}" for e in found or manifest.engines), 50)
    if found:
        raise OctavoError("ambiguous_engine", f"There are {len(found)} engines: {choices}.", "Name one of them.")
    raise OctavoError("not_found", f"Version {manifest.version} has no such engine.", f"It has {choices}.")


def _send_file(request: Request, shared: Context, manifest: Manifest, path: str, filename: str) -> Response:
    headers = {"Octavo-Version": str(manifest.version)}
    for engine in manifest.engines:
        if engine.file == path:
            headers |= {"Octavo-Loads-On": engine.loads_on, "Octavo-Executed": str(engine.executed).lower()}
    return send(request, Download.of_blob(shared.storage.blobs, manifest.files[path]), filename, headers)
