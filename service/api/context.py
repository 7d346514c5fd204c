"""What the routes share."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Annotated

from fastapi import Depends, Request

from service.jobs.queue import JobQueue
from service.registry.storage import Storage


@dataclass(frozen=True)
class Context:
    storage: Storage
    queue: JobQueue
    is_stopping: Callable[[], bool]


async def _context(request: Request) -> Context:
    context: Context = request.app.state.context
    return context


Shared = Annotated[Context, Depends(_context)]
