"""The bodies that only the HTTP API has."""

from collections.abc import Callable, Sequence
from datetime import datetime
from typing import Annotated, Generic, TypeVar

from fastapi import Query
from pydantic import BaseModel, Field

from service.pipeline.manifest import Verdict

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
    latest: int


class VersionSummary(BaseModel):
    version: int
    job_id: str
    verdict: Verdict
    targets: list[str]
    created_at: datetime


class Health(BaseModel):
    status: str = "ok"
