"""Runs a stage in a child process, so that a native crash or a leak costs only that stage."""

import asyncio
import contextlib
import os
import signal
import sys
from collections import deque
from collections.abc import AsyncIterator, Awaitable, Callable
from pathlib import Path

import service
from service.errors import Failure, StageName, brief
from service.pipeline.progress import StageStatus
from service.pipeline.workspace import Workspace

# With -I, a user's own service.py cannot shadow ours. It also hides `pip install --user`, hence the path.
_PROGRAM = (
    "import sys; root = sys.argv.pop(1); root in sys.path or sys.path.insert(0, root); "
    "from service.pipeline.stage_child import main; main()"
)
_LONGEST_LINE = 1 << 22


async def run_in_child(
    stage: StageName,
    workspace: Workspace,
    on_status: Callable[[StageStatus], None],
    on_log: Callable[[str], None],
    turn: Callable[[], Awaitable[object]] | None = None,
) -> StageStatus:
    """Returns the last status, which has a `failure` unless the stage succeeded. Cancelling kills the child.

    With `turn`, the child loads its libraries at once, and starts its work when that returns.
    """
    package_root = Path(service.__file__).parent.parent
    child = await asyncio.create_subprocess_exec(
        *(sys.executable, "-I", "-c", _PROGRAM, package_root, stage, workspace.root, str(os.getpid())),
        stdin=asyncio.subprocess.PIPE,
        stdout=asyncio.subprocess.PIPE,
        stderr=asyncio.subprocess.PIPE,
        env={"TF_CPP_MIN_LOG_LEVEL": "2", **os.environ, "TMPDIR": str(workspace.scratch)},
        limit=_LONGEST_LINE,
        start_new_session=True,
    )
    status = StageStatus()
    last_log: deque[str] = deque(maxlen=2)

    async def follow_statuses() -> None:
        nonlocal status
        async for line in _lines(child.stdout):
            with contextlib.suppress(ValueError):  # a line cut short by a crash
                status = StageStatus.model_validate_json(line)
            on_status(status)

    async def follow_log() -> None:
        async for line in _lines(child.stderr):
            last_log.append(line)
            on_log(line)

    async def start() -> None:
        if turn is not None:
            await turn()
        if child.stdin is not None:
            child.stdin.close()

    try:
        await asyncio.gather(start(), follow_statuses(), follow_log(), child.wait())
    finally:
        if child.returncode is None:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(child.pid, signal.SIGKILL)
            await child.wait()
    if not status.finished:
        status.failure = _crash(stage, status.activity, child.returncode or 0, " ".join(last_log))
    return status


async def _lines(stream: asyncio.StreamReader | None) -> AsyncIterator[str]:
    while stream is not None and not stream.at_eof():
        with contextlib.suppress(ValueError):  # a line past the limit is dropped
            if line := await stream.readline():
                yield line.decode(errors="replace").rstrip()


def _crash(stage: StageName, activity: str, exit_code: int, last_log: str) -> Failure:
    how = f"was ended by signal {-exit_code}" if exit_code < 0 else f"exited with status {exit_code}"
    message = f"The stage's process {how} while {activity or 'starting'}. Its log ends: {brief(last_log, 300)}"
    hint = "A library crashed on this model. Name earlier tensors in the option outputs to find the operation."
    if exit_code == -signal.SIGKILL:
        hint = "Most likely memory ran out. Lower calibration.batch_size, or use a machine with more memory."
    return Failure(code="stage_crashed", message=message, hint=hint, stage=stage)
