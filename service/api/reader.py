"""Runs the short queries that every request and every poll needs, on the event loop.

Handing each to a thread would cost more than the query does.
"""

from collections.abc import Callable
from typing import Concatenate, ParamSpec, TypeVar

import sqlalchemy as sa

from service.registry.database import async_twin

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")


class Reader:
    def __init__(self, database: sa.Engine) -> None:
        self._database = database
        self._remote = None if database.dialect.name == "sqlite" else async_twin(database)

    async def __call__(
        self,
        query: Callable[Concatenate[sa.Connection, Arguments], Result],
        *arguments: Arguments.args,
        **keywords: Arguments.kwargs,
    ) -> Result:
        if (remote := self._remote) is None:
            with self._database.connect() as connection:  # in WAL mode, a reader waits for nobody
                return query(connection, *arguments, **keywords)

        async def read() -> Result:
            async with remote.connect() as connection:
                return await connection.run_sync(query, *arguments, **keywords)

        try:
            return await read()
        except sa.exc.DBAPIError as error:
            if not error.connection_invalidated:
                raise
        return await read()  # the database was restarted, and the pool has noticed now
