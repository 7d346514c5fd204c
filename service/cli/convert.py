"""`octavo convert`: the three stages in a row."""

import asyncio
import tempfile
from functools import partial
from pathlib import Path

from service.cli.destination import move_into_place, staging_for
from service.cli.display import StageBars, stage_bars, tell
from service.cli.model_files import gathered
from service.cli.verdict import show_verdict
from service.errors import STAGES, OctavoError, StageName
from service.files import digest_of
from service.pipeline.manifest import MANIFEST, Manifest
from service.pipeline.options import Options
from service.pipeline.progress import StageStatus
from service.pipeline.report import REPORT, Report
from service.pipeline.stage_runner import run_in_child
from service.pipeline.workspace import InputFile, Request, Workspace, read_record


def convert_locally(model: Path, dataset: Path, validation: Path | None, options: Options, out: Path) -> None:
    with staging_for(out) as staging:
        request = Request(
            name=model.resolve().stem,
            options=options,
            model=_input_file(model, gathered(model, staging)),
            dataset=_input_file(dataset),
            validation=_input_file(validation) if validation else None,
        )
        workspace = Workspace.create(staging, request)
        with stage_bars() as bars:
            asyncio.run(_run_stages(workspace, bars))
        manifest = read_record(workspace.version / MANIFEST, Manifest)
        report = read_record(workspace.version / REPORT, Report)
        move_into_place(workspace.version, out)
    show_verdict(manifest, report, str(out))


def _input_file(named: Path, found: Path | None = None) -> InputFile:
    path = (found or named).resolve()
    return InputFile(path=path, filename=named.name or path.name, sha256=digest_of(path))


async def _run_stages(workspace: Workspace, bars: StageBars) -> None:
    def show(stage: StageName, status: StageStatus) -> None:
        bars.update(stage, status.done, status.total, status.activity)

    turns, logs = {stage: asyncio.Event() for stage in STAGES}, {stage: list[str]() for stage in STAGES}

    def spawn(stage: StageName) -> asyncio.Task[StageStatus]:
        return asyncio.create_task(
            run_in_child(stage, workspace, partial(show, stage), logs[stage].append, turns[stage].wait)
        )

    children = {stage: spawn(stage) for stage in STAGES}
    warnings: list[str] = []
    for stage in STAGES:  # on a failure, asyncio.run cancels those that still wait
        show(stage, StageStatus())
        turns[stage].set()
        status = await children[stage]
        warnings += status.warnings
        if status.failure is not None:
            for warning in warnings:
                tell(f"warning: {warning}")
            if status.failure.code in ("internal_error", "stage_crashed", "build_failed"):
                status.failure.hint += f" The log is in {_save_log(logs[stage])}."
            raise OctavoError.of(status.failure)


def _save_log(lines: list[str]) -> str:
    with tempfile.NamedTemporaryFile("w", encoding="utf-8", prefix="octavo-", suffix=".log", delete=False) as file:
        file.writelines(f"{line}\n" for line in lines)
    return file.name
