"""Stage 3: TensorRT builds a plan for each target, and the manifest seals the version."""

from pathlib import Path

from service.engines import targets
from service.engines.builder import build_plan
from service.files import describe_files, files_under
from service.pipeline.manifest import MANIFEST, Engine, Manifest, Origin, Segment, Verdict
from service.pipeline.progress import Progress
from service.pipeline.report import REPORT, Report
from service.pipeline.software import loaded_software
from service.pipeline.workspace import GraphResult, Request, Workspace, read_record
from service.tensors import ShapeRange


def run(request: Request, workspace: Workspace, progress: Progress) -> None:
    options, folder = request.options, workspace.version
    graph = read_record(workspace.graph_result_file, GraphResult)
    report = read_record(folder / REPORT, Report)
    segments = [segment for segment in graph.segments if segment.runtime == "tensorrt"]
    builds = [(target, segment) for target in dict.fromkeys(options.targets) for segment in segments]
    progress.expect(len(builds) + 1)
    engines = []
    for target, segment in builds:
        progress.begin(f"building {segment.name} for {target}")
        engines.append(_build(folder, segment, target, graph.profiles[segment.name], options.workspace))
        progress.warn(f"The {target} engine was built, not run on a GPU. {engines[-1].loads_on}")
        progress.advance()

    progress.begin("writing the manifest")
    resolved = options.model_copy(
        update={
            "outputs": [spec.name for spec in graph.outputs],
            "max_batch_size": graph.max_batch_size,
            "preprocess": graph.preprocess,
        }
    )
    manifest = Manifest(
        name=request.name,
        source=Origin(
            format=graph.source_format,
            model_sha256=request.model.sha256,
            dataset_sha256=request.dataset.sha256,
            validation_sha256=request.validation.sha256 if request.validation else None,
        ),
        options=resolved.model_dump(mode="json"),
        software=dict(sorted((graph.software | loaded_software()).items())),
        inputs=graph.inputs,
        outputs=graph.outputs,
        pinned=graph.pinned,
        whole_feeds=graph.wanted.whole,
        segments=graph.segments,
        engines=engines,
        verdict=Verdict(
            passed=report.accuracy.passed, int8_share=report.calibration.int8_share, warnings=report.warnings
        ),
        files=describe_files(files_under(folder)),
    )
    (folder / MANIFEST).write_text(manifest.to_json(), "utf-8")


def _build(folder: Path, segment: Segment, target: str, profile: dict[str, ShapeRange], workspace: int) -> Engine:
    plan = build_plan((folder / segment.graph).read_bytes(), target, profile, workspace)
    file = f"engines/{target}/{segment.name}.plan"
    (folder / file).parent.mkdir(parents=True, exist_ok=True)
    (folder / file).write_bytes(plan.content)
    capabilities = targets.compute_capabilities(target)
    return Engine(
        segment=segment.name,
        target=target,
        file=file,
        runtime=plan.runtime,
        runtime_version=plan.runtime_version,
        compute_capabilities=capabilities,
        profile=profile,
        loads_on=targets.loads_on(plan.runtime_version, capabilities),
        build_elsewhere=targets.trtexec_command(segment.graph, profile),
    )
