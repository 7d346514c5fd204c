"""Runs the short queries that every request and every poll needs."""

from collections.abc import Callable
from functools import partial
from typing import Concatenate, ParamSpec, TypeVar

import anyio
import sqlalchemy as sa

from service.registry.database import for_reading

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")
# More threads would only fight over the interpreter's lock, and a backlog would then never clear.
_THREADS = 2


class Reader:
    def __init__(self, database: sa.Engine) -> None:
        self._database, self._turns = for_reading(database), anyio.CapacityLimiter(_THREADS)

    async def __call__(
        self,
        query: Callable[Concatenate[sa.Connection, Arguments], Result],
        *arguments: Arguments.args,
        **keywords: Arguments.kwargs,
    ) -> Result:
        def read() -> Result:
            with self._database.connect() as connection:
                return query(connection, *arguments, **keywords)

        return await anyio.to_thread.run_sync(partial(_again_if_stale, read), limiter=self._turns)


def _again_if_stale(read: Callable[[], Result]) -> Result:
    try:
        return read()
    except sa.exc.DBAPIError as error:
        if not error.connection_invalidated:
            raise
    return read()
