"""The memory and the time that a stage may take."""

import asyncio
import contextlib
import time
from dataclasses import dataclass
from pathlib import Path

import psutil

from service.errors import OctavoError
from service.files import size_text

_SECONDS_BETWEEN_LOOKS, _SECONDS_BETWEEN_LISTINGS = 0.25, 2
_NICENESS = 15
_USUAL_SHARE = 0.9
_CONTAINER_LIMITS = ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes")


@dataclass(frozen=True)
class Limits:
    memory: int
    seconds: float

    @classmethod
    def of(cls, memory: int | None, seconds: float) -> "Limits":
        return cls(memory or int(_USUAL_SHARE * _all_memory()), seconds)

    async def passed_by(self, pid: int) -> OctavoError | None:
        """Returns when the process and its children pass a limit, or have ended.

        It counts the memory that is really held, since CUDA reserves far more address space than that.
        """
        deadline = time.monotonic() + self.seconds
        with contextlib.suppress(psutil.NoSuchProcess):
            process = psutil.Process(pid)
            _give_way(process)
            children, listed_at = [], time.monotonic()
            while time.monotonic() < deadline:
                if time.monotonic() > listed_at + _SECONDS_BETWEEN_LISTINGS:  # it reads every process's status
                    children, listed_at = process.children(recursive=True), time.monotonic()
                if process.memory_info().rss + sum(map(_held, children)) > self.memory:
                    hint = "Lower calibration.batch_size or max_batch_size, or raise OCTAVO_STAGE_MEMORY."
                    return OctavoError(
                        "limit_exceeded", f"The stage took more than {size_text(self.memory)} of memory.", hint
                    )
                await asyncio.sleep(_SECONDS_BETWEEN_LOOKS)
            hint = "Use fewer samples or a quicker calibration.method, or raise OCTAVO_STAGE_SECONDS."
            return OctavoError("limit_exceeded", f"The stage ran for more than {self.seconds:g} seconds.", hint)
        return None


def _give_way(process: psutil.Process) -> None:
    """The API may share these cores. Where Linux groups processes by session, only the group's niceness counts."""
    with contextlib.suppress(OSError, psutil.AccessDenied):
        process.nice(max(process.nice(), _NICENESS))
        Path(f"/proc/{process.pid}/autogroup").write_text(str(_NICENESS))


def _held(process: psutil.Process) -> int:
    with contextlib.suppress(psutil.Error):
        return process.memory_info().rss
    return 0


def _all_memory() -> int:
    sizes = [psutil.virtual_memory().total]
    for path in _CONTAINER_LIMITS:
        with contextlib.suppress(OSError, ValueError):
            sizes.append(int(Path(path).read_text()))
    return min(sizes)
