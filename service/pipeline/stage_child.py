"""The child process that runs one stage. Its statuses go to stdout as JSON lines, its log to stderr."""

import ctypes
import importlib
import logging
import os
import signal
import sys
from pathlib import Path
from types import ModuleType
from typing import cast

from service.errors import StageName, unexpected
from service.pipeline.progress import Progress
from service.pipeline.workspace import Request, Workspace, read_record

_PR_SET_PDEATHSIG = 1


def run_stage(stage: StageName, workspace: Workspace, progress: Progress) -> None:
    _module(stage).run(read_record(workspace.request_file, Request), workspace, progress)


def _module(stage: StageName) -> ModuleType:
    """Imported by name, so that each child loads only its own stage's libraries."""
    return importlib.import_module(f"service.pipeline.{stage}_stage")


def main() -> None:
    stage, root, parent = cast(StageName, sys.argv[1]), Path(sys.argv[2]), int(sys.argv[3])
    _end_only_with(parent)
    statuses = os.fdopen(os.dup(1), "w", encoding="utf-8")
    os.dup2(2, 1)  # whatever a library prints belongs in the log
    logging.basicConfig(level=logging.WARNING, format="%(asctime)s %(levelname)s %(message)s")
    for package in ("service", "calibrators"):
        logging.getLogger(package).setLevel(logging.INFO)
    progress = Progress(lambda status: print(status.model_dump_json(), file=statuses, flush=True))
    try:
        getattr(_module(stage), "warm_up", lambda: None)()
        sys.stdin.read()  # it is closed when it is this stage's turn
        run_stage(stage, Workspace(root), progress)
    except Exception as error:
        failure = unexpected(error, stage)
        logging.error("%s: %s", failure.code, failure.message, exc_info=failure.code == "internal_error")
        progress.finish(failure)
    else:
        progress.finish()
    sys.stdout.flush()
    os._exit(0)  # tearing down TensorFlow and TensorRT takes time, and can crash


def _end_only_with(parent: int) -> None:
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    if os.getppid() != parent:
        os._exit(1)
    # A service manager signals every process at once. That must interrupt the job, and not fail it.
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
