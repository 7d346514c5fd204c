"""Runs stages on this machine, with no server."""

import asyncio
import tempfile
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path

from service.cli.display import StageBars, stage_bars, tell
from service.errors import OctavoError, StageName
from service.pipeline.progress import StageStatus
from service.pipeline.stage_runner import run_in_child
from service.pipeline.workspace import Request, Workspace, write_record

_WITH_A_TELLING_LOG = ("internal_error", "stage_crashed", "build_failed")


def run_stages(stages: Sequence[StageName], root: Path, request: Callable[[], Request]) -> Workspace:
    """`request` may take its time: the first stage loads its libraries meanwhile."""
    workspace = Workspace.create(root)
    with stage_bars(stages) as bars:
        asyncio.run(_run(stages, workspace, request, bars))
    return workspace


async def _run(
    stages: Sequence[StageName], workspace: Workspace, request: Callable[[], Request], bars: StageBars
) -> None:
    turns, logs = {stage: asyncio.Event() for stage in stages}, {stage: list[str]() for stage in stages}
    children: dict[StageName, asyncio.Task[StageStatus]] = {}

    def spawn(stage: StageName) -> None:
        if stage not in children:
            child = run_in_child(stage, workspace, partial(show, stage), logs[stage].append, turns[stage].wait)
            children[stage] = asyncio.create_task(child)

    def show(stage: StageName, status: StageStatus) -> None:
        bars.update(stage, status.done, status.total, status.activity)
        for later in stages:  # they load only now, so as not to hold the first one up
            spawn(later)

    spawn(stages[0])
    write_record(workspace.request_file, await asyncio.to_thread(request))
    warnings: list[str] = []
    for stage in stages:  # on a failure, asyncio.run cancels those that still wait
        spawn(stage)
        turns[stage].set()
        status = await children[stage]
        warnings += status.warnings
        if status.failure is not None:
            for warning in warnings:
                tell(f"warning: {warning}")
            if status.failure.code in _WITH_A_TELLING_LOG:
                status.failure.hint += f" The log is in {_save_log(logs[stage])}."
            raise OctavoError.of(status.failure)


def _save_log(lines: list[str]) -> str:
    with tempfile.NamedTemporaryFile("w", encoding="utf-8", prefix="octavo-", suffix=".log", delete=False) as file:
        file.writelines(f"{line}\n" for line in lines)
    return file.name
