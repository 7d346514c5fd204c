"""`octavo submit`: sends a job, and follows it to its end."""

import tempfile
import time
from pathlib import Path

from service.cli.client import Client, files_route
from service.cli.display import stage_bars, tell
from service.cli.model_files import gathered, packed
from service.cli.verdict import show_verdict
from service.errors import OctavoError
from service.jobs.schemas import Job
from service.pipeline.manifest import Manifest
from service.pipeline.options import Options

_SECONDS_TO_OUTLAST_A_RESTART = 120


def send(client: Client, name: str, model: Path, dataset: Path, validation: Path | None, options: Options) -> Job:
    with tempfile.TemporaryDirectory(prefix="octavo-") as folder:
        paths = {"model": gathered(model, Path(folder)), "dataset": dataset, "validation": validation}
        return client.submit(name, options, **{key: packed(path, Path(folder)) for key, path in paths.items() if path})


def follow(client: Client, job: Job) -> None:
    waiting = None
    with stage_bars() as bars:
        while not job.ended:
            job = _poll(client, job.id)
            if job.waiting and job.waiting != waiting:
                tell(f"waiting: {job.waiting}")
            waiting = job.waiting
            for stage in job.stages:
                if stage.seconds is not None:
                    bars.update(stage.name, stage.done, stage.total, stage.activity)
    if job.error is not None:
        for warning in job.warnings:
            tell(f"warning: {warning}")
        raise OctavoError.of(job.error)
    manifest = Manifest.model_validate_json(client.manifest_json(job.name, str(job.version)))
    show_verdict(manifest, client.report(job.id), client.url + files_route(job.name, str(job.version)))


def _poll(client: Client, job_id: str) -> Job:
    deadline = time.monotonic() + _SECONDS_TO_OUTLAST_A_RESTART
    while True:
        try:
            return client.job(job_id, wait=0.25)
        except OctavoError as error:
            if error.failure.code != "server_unreachable" or time.monotonic() > deadline:
                raise
        time.sleep(1)
