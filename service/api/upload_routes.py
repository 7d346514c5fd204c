"""/v1/uploads: files that jobs can then name by their digest."""

from typing import Annotated

from fastapi import APIRouter, Path, Request, Response
from starlette.concurrency import run_in_threadpool

from service.api.access import SUBMIT
from service.api.bodies import documented
from service.api.context import Shared
from service.api.forms import plain_filename, receive_body, receive_form, upload_folder
from service.errors import OctavoError
from service.files import FileInfo

router = APIRouter(prefix="/v1/uploads", tags=["jobs"], dependencies=[SUBMIT])


@router.post("", status_code=201, openapi_extra=documented("application/octet-stream"))
async def upload(request: Request, response: Response, shared: Shared, filename: str = "") -> FileInfo:
    """The body is the file, or a form with the field `file`."""
    with upload_folder(request, shared.storage.scratch) as folder:
        if request.headers.get("content-type", "").lower().startswith("multipart/"):
            part = (await receive_form(request, ["file"], folder)).get("file")
        else:
            part = await receive_body(request, folder)
        if part is None or part.size == 0:
            raise OctavoError("invalid_request", "The upload is empty.", "Send it like this: curl -F file=@PATH URL.")
        await run_in_threadpool(
            shared.storage.blobs.put, part.path, part.info, plain_filename(filename) or part.filename
        )
    response.headers["Location"] = f"{router.prefix}/{part.info.sha256}"
    return part.info


@router.get("/{sha256}")
def find_upload(sha256: Annotated[str, Path(pattern="^[0-9a-f]{64}$")], shared: Shared) -> FileInfo:
    """Whether the server has it."""
    if (size := shared.storage.blobs.size(sha256)) is None:
        raise OctavoError("not_found", f"sha256:{sha256} is not stored here.", "Upload it.")
    return FileInfo(size=size, sha256=sha256)
