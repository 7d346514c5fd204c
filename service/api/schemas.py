"""The bodies that only the HTTP API has."""

from collections.abc import Callable, Sequence
from datetime import datetime
from typing import Annotated, Any, Generic, TypeVar

from fastapi import Query
from pydantic import BaseModel, ConfigDict, Field

from service.engines.targets import EngineRuntime, Machine
from service.pipeline.manifest import Verdict
from service.registry.aliases import Move
from service.registry.tokens import Scope

Item = TypeVar("Item")
Limit = Annotated[int, Query(ge=1, le=500)]


class Page(BaseModel, Generic[Item]):
    items: list[Item]
    next: str | None = Field(description="Pass it as `cursor` to get the next page. Null on the last one.")


def page_of(items: Sequence[Item], limit: int, cursor: Callable[[Item], object]) -> Page[Item]:
    """`items` was fetched with a limit of one more, which shows whether another page follows."""
    return Page(items=list(items[:limit]), next=str(cursor(items[limit - 1])) if len(items) > limit else None)


class ModelSummary(BaseModel):
    name: str
    latest: int | None = Field(description="Null if every version that could be is withdrawn.")
    verdict: Verdict | None = Field(description="That of the latest version.")


class VersionSummary(BaseModel):
    version: int
    parent: int | None
    job_id: str
    verdict: Verdict
    targets: list[str]
    aliases: list[str] = Field(description="With `latest`, where it applies.")
    tags: dict[str, str]
    withdrawn: str | None = Field(description="The reason, if it was.")
    created_at: datetime


class Alias(BaseModel):
    alias: str
    version: int | None
    history: list[Move] = Field(description="Newest first.")


class TargetSummary(BaseModel):
    name: str
    runtime: EngineRuntime
    compute_capabilities: list[str]
    machine: Machine | None = Field(None, description="The one that first used the name.")
    workers: int = Field(description="How many live workers can build for it.")


class Identity(BaseModel):
    token: str | None = Field(description="Its name. Null on a server that has no tokens.")
    scope: Scope


class Health(BaseModel):
    status: str = "ok"


class _Body(BaseModel):
    model_config = ConfigDict(extra="forbid")


class AliasChange(_Body):
    version: Annotated[int, Field(ge=1, lt=10**9, strict=True)] | Annotated[str, Field(pattern=r"^[!-~]{1,100}$")]


class Withdrawal(_Body):
    reason: str = Field(pattern=r"^[^\x00]*[^\x00\s][^\x00]*$", max_length=1000)


class Retry(_Body):
    options: dict[str, Any] = Field({}, description="Merged into the job's own. Null removes one.")
    replace: bool = Field(False, description="Drops the job's own options first.")
