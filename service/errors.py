"""The one error that users see: a stable code, the cause and the fix."""

import difflib
from collections.abc import Iterable
from typing import Literal

from pydantic import BaseModel

Code = Literal[
    "invalid_model",
    "unsupported_model",
    "invalid_dataset",
    "invalid_options",
    "graph_mismatch",
    "data_scale_mismatch",
    "accuracy_budget_missed",
    "build_failed",
    "stage_crashed",
    "storage_error",
    "invalid_request",
    "not_found",
    "ambiguous_engine",
    "range_not_satisfiable",
    "invalid_destination",
    "invalid_settings",
    "server_unreachable",
    "corrupt_download",
    "internal_error",
]
StageName = Literal["graph", "calibrate", "finalize"]
STAGES: tuple[StageName, ...] = ("graph", "calibrate", "finalize")


class Failure(BaseModel):
    code: Code
    message: str
    hint: str
    stage: StageName | None = None


class OctavoError(Exception):
    def __init__(self, code: Code, message: str, hint: str, stage: StageName | None = None) -> None:
        super().__init__(message)
        self.failure = Failure(code=code, message=message, hint=hint, stage=stage)

    @classmethod
    def of(cls, failure: Failure) -> "OctavoError":
        return cls(failure.code, failure.message, failure.hint, failure.stage)


def unexpected(error: BaseException, stage: StageName | None = None) -> Failure:
    """The failure for an exception that nothing gave a better explanation."""
    if isinstance(error, OctavoError):
        return error.failure.model_copy(update={"stage": error.failure.stage or stage})
    if isinstance(error, OSError):
        message = f"A file could not be read or written: {error.strerror or brief(error)}."
        hint = "Check the free space and the permissions of the folder that Octavo writes to."
        return Failure(code="storage_error", message=message, hint=hint, stage=stage)
    if isinstance(error, MemoryError):
        hint = "Lower calibration.batch_size, or use a machine with more memory."
        return Failure(code="stage_crashed", message="Memory ran out.", hint=hint, stage=stage)
    message = f"Octavo met an error that it does not know: {type(error).__name__}: {brief(error)}"
    hint = "This is a fault in Octavo. Please report it with the log, which has the details."
    return Failure(code="internal_error", message=message, hint=hint, stage=stage)


def brief(error: BaseException | str, limit: int = 500) -> str:
    """Another library's message, on one line."""
    text = " ".join(str(error).split())
    return text if len(text) <= limit else text[:limit] + "..."


def listing(names: Iterable[object], limit: int = 8) -> str:
    texts = [str(name) for name in names]
    more = f" and {len(texts) - limit} more" if len(texts) > limit else ""
    return ", ".join(texts[:limit]) + more if texts else "none"


def nearest(name: str, known: Iterable[str], count: int = 3) -> list[str]:
    """The known names that `name` was most likely meant to be."""
    by_lower = {candidate.lower(): candidate for candidate in known}
    wanted = name.lower()
    similar = difflib.get_close_matches(wanted, by_lower, count, cutoff=0.6)
    containing = sorted((candidate for candidate in by_lower if wanted in candidate), key=len)
    return [by_lower[candidate] for candidate in dict.fromkeys(similar + containing)][:count]
