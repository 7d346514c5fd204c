"""What a job was asked to do, as it is stored."""

import hashlib
from typing import Annotated, Any, Literal

from pydantic import BaseModel, Field

from service.pipeline.options import BuildRequest, Options
from service.pipeline.tasks import Task, build_tasks, tasks_for

NAME_PATTERN = r"^[A-Za-z0-9][A-Za-z0-9._-]{0,99}$"
ModelName = Annotated[str, Field(pattern=NAME_PATTERN)]
TagKey = Annotated[str, Field(pattern=r"^[A-Za-z0-9][A-Za-z0-9._/-]{0,62}$")]
TagValue = Annotated[str, Field(pattern=r"^[^\x00]*$", max_length=1000)]
Tags = Annotated[dict[TagKey, TagValue], Field(max_length=100)]
UPLOADS = ("model", "dataset", "validation", "cache")


class Upload(BaseModel):
    filename: str
    sha256: str


class _Submission(BaseModel):
    name: ModelName
    tags: dict[str, str] = {}
    retry_of: str | None = None

    def fingerprint(self) -> str:
        """Equal for two requests that ask for the same, whatever their files are called."""
        return hashlib.sha256(self.model_dump_json(exclude={key: {"filename"} for key in UPLOADS}).encode()).hexdigest()

    def stored(self) -> dict[str, Any]:
        return self.model_dump(mode="json", exclude_defaults=True)


class Conversion(_Submission):
    """All three stages."""

    options: Options
    model: Upload
    dataset: Upload
    validation: Upload | None = None
    cache: Upload | None = None

    @property
    def uploads(self) -> dict[str, Upload]:
        return {key: upload for key in UPLOADS if (upload := getattr(self, key))}

    def tasks(self) -> list[Task]:
        return tasks_for(self.options)


class Rebuild(_Submission):
    """More engines for a version."""

    parent: int
    options: BuildRequest
    plans: list[str] = []
    """The digests of the plans, if a device has built them already."""

    @property
    def uploads(self) -> dict[str, Upload]:
        return {}

    def tasks(self) -> list[Task]:
        return build_tasks(Options(targets=self.options.targets, build=self.options.build or Options().build))


Submission = Conversion | Rebuild
Kind = Literal["convert", "build"]


def read_submission(stored: dict[str, Any]) -> Submission:
    return Rebuild.model_validate(stored) if "parent" in stored else Conversion.model_validate(stored)
