"""/v1/models"""

import hashlib
from functools import partial
from pathlib import PurePosixPath
from typing import Annotated

from fastapi import APIRouter, Depends, Query, Request, Response

from service.api.context import Context, Shared
from service.api.downloads import download
from service.api.schemas import Limit, ModelSummary, Page, VersionSummary, page_of
from service.errors import OctavoError, listing
from service.files import FileInfo
from service.pipeline.manifest import MANIFEST, Engine, Manifest
from service.registry import versions
from service.registry.versions import Version

router = APIRouter(prefix="/v1/models", tags=["models"])


def _version(name: str, ref: str, shared: Shared) -> Version:
    with shared.storage.database.connect() as connection:
        return versions.resolve(connection, name, ref)


Named = Annotated[Version, Depends(_version)]


@router.get("")
def list_models(shared: Shared, cursor: str = "", limit: Limit = 50) -> Page[ModelSummary]:
    with shared.storage.database.connect() as connection:
        names = versions.model_names(connection, cursor, limit + 1)
        items = [ModelSummary(name=name, latest=versions.latest_number(connection, name)) for name in names]
    return page_of(items, limit, lambda model: model.name)


@router.get("/{name}/versions")
def list_versions(
    name: str, shared: Shared, cursor: Annotated[int | None, Query(ge=1, lt=2**31)] = None, limit: Limit = 50
) -> Page[VersionSummary]:
    """Newest first."""
    with shared.storage.database.connect() as connection:
        found = versions.newest_first(connection, name, cursor, limit + 1)
    return page_of(list(map(_summary, found)), limit, lambda item: item.version)


@router.get("/{name}/versions/{ref}", response_model=Manifest)
def get_manifest(version: Named) -> Response:
    """`ref` is a number or `latest`."""
    return Response(version.manifest_json, media_type="application/json")


@router.get("/{name}/versions/{ref}/engine", response_class=Response)
@router.head("/{name}/versions/{ref}/engine", include_in_schema=False)
def get_engine(
    request: Request, version: Named, shared: Shared, target: str | None = None, segment: str | None = None
) -> Response:
    """The plan as TensorRT wrote it. The header `Octavo-Loads-On` says where it loads."""
    manifest = version.manifest
    engine = _choose_engine(manifest, target, segment)
    part = "" if engine.segment == "model" else f"-{engine.segment}"
    filename = f"{manifest.name}-v{version.number}{part}-{engine.target}.plan"
    return _send(request, shared, manifest, engine.file, filename)


@router.get("/{name}/versions/{ref}/files/{path:path}", response_class=Response)
@router.head("/{name}/versions/{ref}/files/{path:path}", include_in_schema=False)
def get_file(request: Request, path: str, version: Named, shared: Shared) -> Response:
    if path == MANIFEST:
        content = version.manifest_json.encode()
        file = FileInfo(size=len(content), sha256=hashlib.sha256(content).hexdigest())
        return download(request, file, lambda span: iter([content[slice(*span or (None,))]]), MANIFEST, {})
    manifest = version.manifest
    if path not in manifest.files:
        hint = f"Its files are {listing([MANIFEST, *manifest.files], 30)}."
        raise OctavoError("not_found", f"Version {version.number} has no file {path!r}.", hint)
    return _send(request, shared, manifest, path, PurePosixPath(path).name)


def _summary(version: Version) -> VersionSummary:
    manifest = version.manifest
    return VersionSummary(
        version=version.number,
        job_id=version.job_id,
        verdict=manifest.verdict,
        targets=list(dict.fromkeys(engine.target for engine in manifest.engines)),
        created_at=version.created_at,
    )


def _choose_engine(manifest: Manifest, target: str | None, segment: str | None) -> Engine:
    found = [e for e in manifest.engines if target in (None, e.target) and segment in (None, e.segment)]
    if len(found) == 1:
        return found[0]
    choices = listing((f"?target={e.target}&segment={e.segment}" for e in found or manifest.engines), 50)
    if found:
        raise OctavoError("ambiguous_engine", f"There are {len(found)} engines: {choices}.", "Name one of them.")
    raise OctavoError("not_found", f"Version {manifest.version} has no such engine.", f"It has {choices}.")


def _send(request: Request, shared: Context, manifest: Manifest, path: str, filename: str) -> Response:
    headers = {"Octavo-Version": str(manifest.version)}
    for engine in manifest.engines:
        if engine.file == path:
            headers |= {"Octavo-Loads-On": engine.loads_on, "Octavo-Executed": str(engine.executed).lower()}
    file = manifest.files[path]
    return download(request, file, partial(shared.storage.blobs.stream, file.sha256), filename, headers)
