"""Writes a running task's progress and log to the database, and learns there when to stop."""

import contextlib
import time

import sqlalchemy as sa

from service.jobs import records
from service.jobs.records import Turn
from service.pipeline.progress import StageStatus
from service.registry.database import OUTAGES

_MOST_LOG_CHARACTERS = 1 << 20
_LONGEST_SILENCE = 1


class Recorder:
    def __init__(self, database: sa.Engine, turn: Turn, earlier: tuple[float, list[str]]) -> None:
        """`earlier` is the seconds and the warnings of the stage's earlier tasks."""
        self._database, self._turn, (seconds, self._warnings) = database, turn, earlier
        self._started = time.monotonic() - seconds
        self._status, self._written, self._written_at = StageStatus(), StageStatus(done=-1), 0.0
        self._lines = [f"== {turn.task.stage} =="]
        self._lines_written, self._room = 0, _MOST_LOG_CHARACTERS
        self.is_wanted = True
        """False once the job was cancelled, or another worker has finished this task."""

    def set_status(self, status: StageStatus) -> None:
        self._status = status

    def add_line(self, line: str) -> None:
        if self._room > 0:
            self._room -= len(line) + 1
            self._lines.append(line if self._room > 0 else "The rest of this stage's log is too long to keep.")

    def flush(self) -> None:
        """While the database is away, the task goes on and its news waits."""
        status, count = self._status, len(self._lines)
        if (status, count) != (
            self._written,
            self._lines_written,
        ) or time.monotonic() > self._written_at + _LONGEST_SILENCE:
            with contextlib.suppress(*OUTAGES):
                with self._database.begin() as connection:
                    self.is_wanted = self.write(connection, count)
                self._written, self._lines_written, self._written_at = status, count, time.monotonic()

    def write(self, connection: sa.Connection, lines: int | None = None) -> bool:
        if not records.change(connection, self._turn, state="running"):
            return False
        status = self._status.model_copy(
            update={"warnings": list(dict.fromkeys(self._warnings + self._status.warnings))}
        )
        records.update_stage(connection, self._turn, status, time.monotonic() - self._started)
        records.append_log(connection, self._turn.job_id, self._lines[self._lines_written : lines])
        return True
