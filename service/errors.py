"""The one error that users see: a stable code, the cause and the fix."""

import difflib
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Literal

from pydantic import BaseModel, Field

from service.error_codes import Code

StageName = Literal["graph", "calibrate", "finalize"]
STAGES: tuple[StageName, ...] = ("graph", "calibrate", "finalize")


class Blocker(BaseModel):
    code: Code
    message: str
    hint: str


class Failure(Blocker):
    stage: StageName | None = None
    blockers: list[Blocker] = Field([], description="Each cause with its own fix, if there are several.")


class OctavoError(Exception):
    def __init__(self, code: Code, message: str, hint: str) -> None:
        super().__init__(message)
        self.failure = Failure(code=code, message=message, hint=hint)

    @classmethod
    def of(cls, failure: Failure) -> "OctavoError":
        error = cls(failure.code, failure.message, failure.hint)
        error.failure = failure
        return error


class Blockers:
    """Gathers everything that is in the way, so that one attempt shows all of it."""

    def __init__(self) -> None:
        self.found: list[Blocker] = []

    def add(self, code: Code, message: str, hint: str) -> None:
        self.found.append(Blocker(code=code, message=message, hint=hint))

    @contextmanager
    def catching(self) -> Iterator[None]:
        try:
            yield
        except OctavoError as error:
            self.found += causes(error.failure)

    def raise_if_any(self) -> None:
        if not self.found:
            return
        message = " ".join(blocker.message for blocker in self.found)
        hint = " ".join(dict.fromkeys(blocker.hint for blocker in self.found))
        several = self.found if len(self.found) > 1 else []
        raise OctavoError.of(Failure(code=self.found[0].code, message=message, hint=hint, blockers=several))


@contextmanager
def about(subject: str) -> Iterator[None]:
    """Makes the errors raised inside say what they are about."""
    try:
        yield
    except OctavoError as error:
        for cause in (error.failure, *error.failure.blockers):
            cause.message = f"In {subject}: {cause.message}"
        raise


def causes(failure: Failure) -> list[Blocker]:
    return failure.blockers or [Blocker(code=failure.code, message=failure.message, hint=failure.hint)]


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
