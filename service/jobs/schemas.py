"""A job as clients see it, and as it is stored."""

from datetime import datetime
from typing import Annotated, Literal

from pydantic import BaseModel, Field

from service.errors import Failure, StageName
from service.pipeline.manifest import Verdict
from service.pipeline.options import Options

State = Literal["queued", "running", "succeeded", "failed", "cancelled"]
NAME_PATTERN = r"^[A-Za-z0-9][A-Za-z0-9._-]{0,99}$"
ModelName = Annotated[str, Field(pattern=NAME_PATTERN)]


class Upload(BaseModel):
    filename: str
    sha256: str


class Submission(BaseModel):
    name: ModelName
    options: Options
    model: Upload
    dataset: Upload
    validation: Upload | None = None


class Stage(BaseModel):
    name: StageName
    state: State
    done: int
    total: int
    activity: str = Field(description="What the stage is doing now.")
    seconds: float | None


class JobEngine(BaseModel):
    target: str
    segment: str
    loads_on: str
    executed: bool
    build_elsewhere: str


class Job(BaseModel):
    id: str
    name: str
    state: State
    stages: list[Stage]
    waiting: str | None = Field(None, description="Why the job cannot go on yet.")
    version: int | None = None
    verdict: Verdict | None = None
    engines: list[JobEngine] = []
    warnings: list[str]
    error: Failure | None
    created_at: datetime
    finished_at: datetime | None

    @property
    def ended(self) -> bool:
        return self.state not in ("queued", "running")
