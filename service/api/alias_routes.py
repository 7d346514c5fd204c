"""/v1/models/{name}/aliases"""

import sqlalchemy as sa
from fastapi import APIRouter

from service.api.access import READ, Admin
from service.api.bodies import JsonRoute
from service.api.context import Shared
from service.api.schemas import Alias, AliasChange, Page
from service.registry import aliases, versions

router = APIRouter(prefix="/v1/models/{name}/aliases", tags=["aliases"], dependencies=[READ], route_class=JsonRoute)


@router.get("")
def list_aliases(name: str, shared: Shared) -> Page[Alias]:
    with shared.storage.database.connect() as connection:
        versions.require_model(connection, name)
        return Page(items=[_alias(connection, name, alias) for alias in aliases.current(connection, name)], next=None)


@router.get("/{alias}")
def get_alias(name: str, alias: str, shared: Shared) -> Alias:
    with shared.storage.database.connect() as connection:
        return _alias(connection, name, alias)


@router.put("/{alias}")
def move_alias(name: str, alias: str, body: AliasChange, shared: Shared, caller: Admin) -> Alias:
    with shared.storage.database.begin() as connection:
        aliases.move(connection, name, alias, str(body.version), caller.name)
        return _alias(connection, name, alias)


@router.post("/{alias}/rollback")
def roll_alias_back(name: str, alias: str, shared: Shared, caller: Admin) -> Alias:
    """To the version that it had before."""
    with shared.storage.database.begin() as connection:
        aliases.roll_back(connection, name, alias, caller.name)
        return _alias(connection, name, alias)


@router.delete("/{alias}")
def remove_alias(name: str, alias: str, shared: Shared, caller: Admin) -> Alias:
    """Its history stays."""
    with shared.storage.database.begin() as connection:
        aliases.move(connection, name, alias, None, caller.name)
        return _alias(connection, name, alias)


def _alias(connection: sa.Connection, name: str, alias: str) -> Alias:
    history = aliases.history(connection, name, alias)
    return Alias(alias=alias, version=history[0].version, history=history)
