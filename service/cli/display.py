"""Results on stdout, and progress and errors on stderr."""

import json
import os
import re
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeElapsedColumn

from service.errors import STAGES, Failure, StageName, causes


def printable(text: str) -> str:
    """Names come from users' files, and must not steer the terminal."""
    return re.sub(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]", "?", text)


def tell(text: str) -> None:
    print(printable(text), file=sys.stderr, flush=True)


def show_result(result: object, text: str, as_json: bool) -> None:
    print(json.dumps(result, indent=2) if as_json else printable(text), flush=True)


def show_table(result: object, header: Sequence[str], rows: Sequence[Sequence[object]], as_json: bool) -> None:
    cells = [[" ".join(str(cell).splitlines()) for cell in row] for row in (header, *rows)]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    show_result(result, "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in cells), as_json)


def show_failure(failure: Failure) -> None:
    where = f" in stage {failure.stage}" if failure.stage else ""
    for cause in causes(failure):
        tell(f"error [{cause.code}]{where}: {cause.message}\nfix: {cause.hint}")


@contextmanager
def libraries_silenced() -> Iterator[None]:
    """TensorFlow and TensorRT write to the terminal from native code."""
    saved = [os.dup(stream) for stream in (1, 2)]
    with Path(os.devnull).open("wb") as nowhere:
        for stream in (1, 2):
            os.dup2(nowhere.fileno(), stream)
    try:
        yield
    finally:
        sys.stdout.flush()
        for stream, copy in zip((1, 2), saved, strict=True):
            os.dup2(copy, stream)
            os.close(copy)


class StageBars:
    """A bar per stage at a terminal; elsewhere, a line whenever a stage turns to something new."""

    def __init__(self, bars: Progress, stages: Sequence[StageName]) -> None:
        self._bars = bars
        self._tasks = {stage: bars.add_task(stage, start=False, total=None, activity="") for stage in stages}
        self._activities: dict[StageName, str] = {}

    def update(self, stage: StageName, done: int, total: int, activity: str) -> None:
        self._bars.start_task(self._tasks[stage])
        self._bars.update(self._tasks[stage], completed=done, total=total or None, activity=printable(activity))
        if self._bars.disable and activity and self._activities.get(stage) != activity:
            tell(f"{stage}: {activity}")
        self._activities[stage] = activity


@contextmanager
def stage_bars(stages: Sequence[StageName] = STAGES) -> Iterator[StageBars]:
    console = Console(stderr=True)
    columns = (
        TextColumn("{task.description:<9}"),
        BarColumn(24),
        MofNCompleteColumn(),
        TimeElapsedColumn(),
        TextColumn("{task.fields[activity]}", markup=False),
    )
    with Progress(*columns, console=console, disable=not console.is_terminal) as bars:
        yield StageBars(bars, stages)
