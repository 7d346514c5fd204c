"""/healthz, /readyz and /metrics"""

import logging
import shutil

import sqlalchemy as sa
from fastapi import APIRouter, Request, Response
from prometheus_client import CONTENT_TYPE_LATEST

from service.api.access import READ
from service.api.context import Shared
from service.api.problems import failure_of, problem
from service.api.schemas import Health
from service.errors import Failure
from service.files import size_text
from service.registry.tables import jobs

log = logging.getLogger(__name__)
router = APIRouter(tags=["operations"])
_LEAST_FREE_BYTES = 16 << 20


@router.get("/healthz")
async def is_alive() -> Health:
    return Health()


@router.get("/readyz", response_model=Health, responses={503: {"description": "Not ready."}})
def is_ready(shared: Shared) -> Health | Response:
    """Whether the database answers, the store takes a file, and the disk has room."""
    storage, fault, part = shared.storage, "", "The database"
    try:
        with storage.database.connect() as connection:
            connection.execute(sa.select(jobs.c.id).limit(1))
        part = "The store"
        storage.blobs.store.put(f"ready/{storage.identity}", b"ready")
        storage.blobs.store.delete(f"ready/{storage.identity}")
        part = "The data folder"
        if (free := shutil.disk_usage(storage.scratch).free) < _LEAST_FREE_BYTES:
            fault = f"The data folder has only {size_text(free)} free."
    except Exception as error:
        log.warning("%s", failure_of(error).message)  # the details name hosts, and this route needs no token
        fault = f"{part} cannot be used."
    if fault := "The server is stopping." if shared.is_stopping() else fault:
        return problem(Failure(code="unavailable", message=fault, hint="The server's log has the details."))
    return Health()


@router.get("/metrics", response_class=Response, dependencies=[READ])
def get_metrics(request: Request) -> Response:
    return Response(request.app.state.metrics.text(), media_type=CONTENT_TYPE_LATEST)
