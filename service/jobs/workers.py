"""The rows by which workers show that they are alive."""

import socket
from datetime import timedelta

import sqlalchemy as sa
from pydantic import BaseModel, Field

from service.registry.database import database_time, upsert
from service.registry.tables import now, workers

_ALL = workers.select().order_by(workers.c.host, workers.c.id)
_ALIVE_ON_SQLITE = _ALL.where(workers.c.alive_until >= sa.bindparam("now"))
_ALIVE_ON_POSTGRESQL = _ALL.where(workers.c.alive_until >= sa.func.timezone("UTC", sa.func.clock_timestamp()))


class Worker(BaseModel):
    id: str
    host: str
    target: str | None = Field(description="Null for one that converts, calibrates, and builds for rtx and local.")
    job: str | None = None


def beat(connection: sa.Connection, worker_id: str, target: str | None, timeout: float) -> None:
    values = {"alive_until": database_time(connection) + timedelta(seconds=timeout)}
    new = upsert(connection, workers).values(id=worker_id, host=socket.gethostname(), target=target, **values)
    connection.execute(new.on_conflict_do_update(index_elements=["id"], set_=values))


def alive(connection: sa.Connection) -> list[Worker]:
    is_sqlite = connection.dialect.name == "sqlite"
    rows = connection.execute(*((_ALIVE_ON_SQLITE, {"now": now()}) if is_sqlite else (_ALIVE_ON_POSTGRESQL, {})))
    return [Worker(id=row.id, host=row.host, target=row.target) for row in rows]


def listed_ids(connection: sa.Connection) -> set[str]:
    return set(connection.scalars(sa.select(workers.c.id)))


def remove_silent(connection: sa.Connection) -> None:
    connection.execute(workers.delete().where(workers.c.alive_until < database_time(connection)))


def remove(connection: sa.Connection, worker_id: str) -> None:
    connection.execute(workers.delete().where(workers.c.id == worker_id))
