"""A job as a list of tasks, each of which gets a process of its own."""

from dataclasses import dataclass

from service.engines.targets import RTX_TARGETS
from service.errors import StageName
from service.pipeline.options import Options


@dataclass(frozen=True)
class Task:
    stage: StageName
    target: str | None = None
    """The target whose machine it needs."""


def tasks_for(options: Options) -> list[Task]:
    standard = (target for target in options.wanted_targets if target not in RTX_TARGETS)
    calibrating = next(standard) if options.calibration.calibrator == "tensorrt" else None
    return [Task("graph"), Task("calibrate", calibrating), *build_tasks(options)]


def build_tasks(options: Options) -> list[Task]:
    return [Task("finalize", target) for target in options.wanted_targets]
