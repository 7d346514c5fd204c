"""The kind of machine that each named target stands for."""

import sqlalchemy as sa

from service.engines.targets import Machine
from service.errors import OctavoError
from service.registry.database import upsert
from service.registry.tables import targets


def claim(connection: sa.Connection, name: str, machine: Machine) -> None:
    """The first machine to use a name settles what it means."""
    connection.execute(
        upsert(connection, targets).values(name=name, machine=machine.model_dump()).on_conflict_do_nothing()
    )
    if (first := known(connection)[name]).kind != machine.kind:
        message = f"The target {name} stands for {first}, and this is {machine}."
        hint = f"Choose another name. Or, after upgrading all its machines, have an admin DELETE /v1/targets/{name}."
        raise OctavoError("target_conflict", message, hint)


def known(connection: sa.Connection) -> dict[str, Machine]:
    rows = connection.execute(targets.select().order_by(targets.c.name))
    return {row.name: Machine.model_validate(row.machine) for row in rows}


def forget(connection: sa.Connection, name: str) -> None:
    if not connection.execute(targets.delete().where(targets.c.name == name)).rowcount:
        raise OctavoError("not_found", f"There is no named target {name[:100]!r}.", "GET /v1/targets lists them.")
