"""`octavo convert`: the three stages in a row."""

from pathlib import Path

from service.cli.destination import move_into_place, staging_for
from service.cli.local_stages import run_stages
from service.cli.model_files import gathered
from service.cli.verdict import show_verdict
from service.errors import STAGES
from service.files import digest_of
from service.pipeline.manifest import MANIFEST, Manifest
from service.pipeline.options import Options
from service.pipeline.report import REPORT, Report
from service.pipeline.workspace import InputFile, Request, read_record


def convert_locally(model: Path, dataset: Path, validation: Path | None, options: Options, out: Path) -> None:
    with staging_for(out) as staging:

        def request() -> Request:
            return Request(
                name=model.resolve().stem,
                options=options,
                model=_input_file(model, gathered(model, staging)),
                dataset=_input_file(dataset),
                validation=_input_file(validation) if validation else None,
            )

        workspace = run_stages(STAGES, staging, request)
        manifest = read_record(workspace.version / MANIFEST, Manifest)
        report = read_record(workspace.version / REPORT, Report)
        move_into_place(workspace.version, out)
    show_verdict(manifest, report, str(out))


def _input_file(named: Path, found: Path | None = None) -> InputFile:
    path = (found or named).resolve()
    return InputFile(path=path, filename=named.name or path.name, sha256=digest_of(path))
