"""Notes on a version, such as the commit that trained it. They can change, unlike the version."""

from collections import defaultdict
from collections.abc import Mapping, Sequence

import sqlalchemy as sa

from service.registry.database import upsert
from service.registry.tables import tags, versions


def change(connection: sa.Connection, name: str, version: int, changes: Mapping[str, str | None]) -> None:
    """None removes a tag."""
    for key, value in changes.items():
        if value is None:
            connection.execute(tags.delete().where(tags.c.name == name, tags.c.version == version, tags.c.key == key))
        else:
            new = upsert(connection, tags).values(name=name, version=version, key=key, value=value)
            connection.execute(
                new.on_conflict_do_update(index_elements=["name", "version", "key"], set_={"value": value})
            )


def of_versions(connection: sa.Connection, name: str, numbers: Sequence[int]) -> dict[int, dict[str, str]]:
    found: dict[int, dict[str, str]] = defaultdict(dict)
    for row in connection.execute(
        tags.select().where(tags.c.name == name, tags.c.version.in_(numbers)).order_by("key")
    ):
        found[row.version][row.key] = row.value
    return found


def has_tag(tag: str) -> sa.ColumnElement[bool]:
    """A condition on versions. `tag` is `KEY` or `KEY=VALUE`."""
    key, has_value, value = tag.partition("=")
    own = tags.c.name == versions.c.name, tags.c.version == versions.c.version, tags.c.key == key
    return sa.exists().where(*own, *[tags.c.value == value] * bool(has_value))
