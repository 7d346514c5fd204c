"""Names, such as `production`, that move from version to version, and the refs that may use them."""

import re
from datetime import datetime

import sqlalchemy as sa
from pydantic import BaseModel, Field

from service.errors import OctavoError, listing
from service.registry import versions
from service.registry.tables import alias_moves, now
from service.registry.versions import Version

LATEST = "latest"


class Move(BaseModel):
    version: int | None = Field(description="Null where the alias was removed.")
    moved_by: str | None = Field(description="The name of the token that was used.")
    moved_at: datetime


def resolve(connection: sa.Connection, name: str, ref: str) -> Version:
    """`ref` is a number, `latest` or an alias. The version may be a withdrawn one."""
    if re.fullmatch("[0-9]{1,9}", ref):
        number: int | None = int(ref)
    else:
        number = versions.latest_number(connection, name) if ref == LATEST else current(connection, name).get(ref)
    if number is not None and (version := versions.numbered(connection, name, number)):
        return version
    versions.require_model(connection, name)
    latest = versions.latest_number(connection, name)
    choices = ["a number", *[f"latest (now {latest})"] * bool(latest), *current(connection, name)]
    cause = ", since all that could be are withdrawn" if ref == LATEST else ""
    raise OctavoError("not_found", f"{name} has no version {ref[:100]!r}{cause}.", f"Use {listing(choices, 12)}.")


def current(connection: sa.Connection, name: str) -> dict[str, int]:
    newest = sa.select(sa.func.max(alias_moves.c.position)).where(alias_moves.c.name == name).group_by("alias")
    rows = connection.execute(alias_moves.select().where(alias_moves.c.position.in_(newest)).order_by("alias"))
    return {row.alias: row.version for row in rows if row.version is not None}


def history(connection: sa.Connection, name: str, alias: str) -> list[Move]:
    """Newest first."""
    query = alias_moves.select().where(alias_moves.c.name == name, alias_moves.c.alias == alias)
    if not (rows := connection.execute(query.order_by(alias_moves.c.position.desc())).all()):
        versions.require_model(connection, name)
        hint = f"Its aliases are {listing(current(connection, name))}."
        raise OctavoError("not_found", f"{name} has no alias {alias[:100]!r}.", hint)
    return [Move.model_validate(row, from_attributes=True) for row in rows]


def move(connection: sa.Connection, name: str, alias: str, ref: str | None, moved_by: str | None) -> None:
    """With no `ref`, it removes the alias."""
    if alias.lower() == LATEST or not re.fullmatch("[A-Za-z][A-Za-z0-9._-]{0,62}", alias):
        hint = "Start with a letter, and use letters, digits, dots, dashes and underscores. latest moves by itself."
        raise OctavoError("invalid_request", f"{alias[:100]!r} cannot be an alias.", hint)
    versions.lock_model(connection, name)
    if ref is None:
        history(connection, name, alias)
    number = None if ref is None else resolve(connection, name, ref).require_standing().number
    if current(connection, name).get(alias) != number:
        connection.execute(
            alias_moves.insert().values(name=name, alias=alias, version=number, moved_by=moved_by, moved_at=now())
        )


def roll_back(connection: sa.Connection, name: str, alias: str, moved_by: str | None) -> None:
    """To where it was before it came to its version. Doing so again goes further back."""
    versions.lock_model(connection, name)
    path: list[int | None] = []
    for step in reversed(history(connection, name, alias)):
        path = path[: path.index(step.version) + 1] if step.version in path else [*path, step.version]
    for number in filter(None, reversed(path[:-1])):
        if (version := versions.numbered(connection, name, number)) and version.withdrawn_for is None:
            return move(connection, name, alias, str(number), moved_by)
    raise OctavoError(
        "conflict", f"{alias} has no earlier version that still stands.", "Name the version to move it to."
    )
