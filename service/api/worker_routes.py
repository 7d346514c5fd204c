"""/v1/targets and /v1/workers"""

import sqlalchemy as sa
from fastapi import APIRouter

from service.api.access import ADMIN, READ, Viewer
from service.api.context import Shared
from service.api.schemas import Identity, Page, TargetSummary
from service.engines.targets import RTX_TARGETS
from service.errors import OctavoError
from service.jobs import workers
from service.registry import targets
from service.registry.tables import jobs

router = APIRouter(prefix="/v1", tags=["workers"], dependencies=[READ])


@router.get("/targets")
def list_targets(shared: Shared) -> Page[TargetSummary]:
    with shared.storage.database.connect() as connection:
        served, named = [worker.target for worker in workers.alive(connection)], targets.known(connection)
    items = [
        TargetSummary(
            name=name,
            runtime="tensorrt",
            compute_capabilities=[found.compute_capability],
            machine=found,
            workers=served.count(name),
        )
        for name, found in named.items()
    ]
    items += [
        TargetSummary(name=name, runtime="tensorrt-rtx", compute_capabilities=list(found), workers=served.count(None))
        for name, found in RTX_TARGETS.items()
    ]
    return Page(items=items, next=None)


@router.delete("/targets/{target}", status_code=204, dependencies=[ADMIN])
def forget_target(target: str, shared: Shared) -> None:
    """The next machine to use the name settles anew what it stands for. Published engines stay as they are."""
    with shared.storage.database.begin() as connection:
        targets.forget(connection, target)
        if any(worker.target == target for worker in workers.alive(connection)):
            raise OctavoError("conflict", f"A worker still serves {target}.", "Stop it first.")


@router.get("/workers")
def list_workers(shared: Shared) -> Page[workers.Worker]:
    """Those that are alive."""
    with shared.storage.database.connect() as connection:
        busy = dict(connection.execute(sa.select(jobs.c.worker, jobs.c.id).where(jobs.c.state == "running")).all())
        return Page(items=[w.model_copy(update={"job": busy.get(w.id)}) for w in workers.alive(connection)], next=None)


@router.get("/me", tags=["operations"])
async def who_am_i(caller: Viewer) -> Identity:
    return Identity(token=caller.name, scope=caller.scope)
