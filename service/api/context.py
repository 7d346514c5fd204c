"""What the routes share."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Annotated

from fastapi import Depends, Header, Request

from service.api.ended_jobs import EndedJobs
from service.api.reader import Reader
from service.jobs.queue import JobQueue
from service.registry import aliases
from service.registry.storage import Storage
from service.registry.versions import Version
from service.settings import Settings


@dataclass(frozen=True)
class Context:
    settings: Settings
    storage: Storage
    queue: JobQueue
    read: Reader
    is_stopping: Callable[[], bool]
    ended_jobs: EndedJobs = field(default_factory=EndedJobs)


async def _context(request: Request) -> Context:
    context: Context = request.app.state.context
    return context


Shared = Annotated[Context, Depends(_context)]


def _any_version(name: str, ref: str, shared: Shared) -> Version:
    with shared.storage.database.connect() as connection:
        return aliases.resolve(connection, name, ref)


AnyVersion = Annotated[Version, Depends(_any_version)]


async def _standing_version(version: AnyVersion) -> Version:
    return version.require_standing()


StandingVersion = Annotated[Version, Depends(_standing_version)]
IdempotencyKey = Annotated[
    str | None,
    Header(alias="Idempotency-Key", pattern=r"^[ -~]{1,255}$", description="Sending it again returns the first job."),
]
