"""Stage 2: batches flow through the float segments, and measured graphs in the engine's precision come out."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from functools import partial
from pathlib import Path

import onnx

from calibrators.arrays import Array
from calibrators.collector import Collector, Statistics
from calibrators.cost import COUNTED
from service.datasets.dataset import Batch, Dataset
from service.errors import OctavoError
from service.graphs.match import cannot_run
from service.graphs.parts import Chain, Runner
from service.pipeline.accuracy import Gate
from service.pipeline.golden import GOLDEN, Golden
from service.pipeline.manifest import Segment
from service.pipeline.opening import open_datasets, open_source
from service.pipeline.options import Options
from service.pipeline.precision import write_segment
from service.pipeline.progress import Progress
from service.pipeline.report import REPORT, AccuracyReport, CalibrationReport, FloatLayer, OutputAccuracy, Report
from service.pipeline.segmenting import load_segment
from service.pipeline.software import loaded_software
from service.pipeline.workspace import GraphResult, Request, Workspace, read_record, write_record

_GOLDEN_SAMPLES_WHEN_OFF = 8


def run(request: Request, workspace: Workspace, progress: Progress) -> None:
    options, folder = request.options, workspace.version
    graph = read_record(workspace.graph_result_file, GraphResult)
    dataset, validation = open_datasets(request, graph.wanted, workspace.scratch)
    spared = sorted(set(range(len(dataset))) - set(graph.held_out))
    calibrating = spared if options.precision == "int8" or options.uses_fp16 else []
    judged = range(len(validation)) if validation else graph.held_out or spared
    mode = options.accuracy.mode
    if mode == "off":
        judged = judged[:_GOLDEN_SAMPLES_WHEN_OFF]
    progress.expect(len(calibrating) + len(judged))

    progress.begin("collecting statistics")
    statistics = _collect(graph.segments, folder, dataset, calibrating, options, progress)
    progress.begin("choosing ranges" if options.precision == "int8" else f"converting to {options.precision}")
    calibration = _convert(graph.segments, statistics, len(calibrating), options, folder, progress)

    progress.begin("keeping golden samples" if mode == "off" else "measuring against float")
    outputs = _measure(request, workspace, graph, validation or dataset, judged, progress)
    accuracy = AccuracyReport(mode=mode, passed=None, data=None, samples=0, outputs=outputs)
    if mode != "off":
        accuracy.passed, accuracy.samples = all(output.passed for output in outputs), len(judged)
        accuracy.data = "validation" if validation else "held_out" if graph.held_out else "calibration"
    if accuracy.data == "calibration" and calibrating:
        progress.warn("No samples could be spared, so accuracy was measured on those that calibrated.")
    missed = "; ".join(f"{output.name}: {output.summary}" for output in outputs if not output.passed)
    if missed and mode == "report":
        progress.warn(f"The accuracy budget was missed. {missed}.")
    warnings = graph.warnings + progress.status.warnings
    report = Report(graph=graph.report, calibration=calibration, accuracy=accuracy, warnings=warnings)
    write_record(folder / REPORT, report)
    graph.software |= loaded_software()
    write_record(workspace.graph_result_file, graph)
    if missed and mode == "enforce":
        hint = (
            "Keep sensitive layers float with calibration.exclude, calibrate on more typical samples, "
            "or set accuracy.mode to report to publish the engine as it is."
        )
        raise OctavoError("accuracy_budget_missed", f"The accuracy budget was missed. {missed}.", hint)


def _collect(
    segments: Sequence[Segment],
    folder: Path,
    dataset: Dataset,
    indices: Sequence[int],
    options: Options,
    progress: Progress,
) -> dict[str, Statistics]:
    """By segment. Each sees what the float segments before it really pass on."""
    collectors = {}
    for segment in segments if indices else ():
        if segment.runtime != "tensorflow":
            model = onnx.load(folder / (segment.float_graph or segment.graph))
            if segment.runtime == "tensorrt" or any(node.op_type in COUNTED for node in model.graph.node):
                collectors[segment.name] = Collector(model)
    needed = segments[: max((at + 1 for at, s in enumerate(segments) if s.name in collectors), default=0)]
    hosts = {s.name: load_segment(folder, s, as_float=True) for s in needed if s.name not in collectors}
    for batch in dataset.batches(indices, options.calibration.batch_size):
        filled = batch.samples, batch.size
        runners = [hosts.get(s.name) or partial(collectors[s.name], filled=filled) for s in needed]
        _run(Chain(runners, []).trace, dataset, batch)
        progress.advance(batch.samples)
    return defaultdict(Statistics, {name: collector.statistics for name, collector in collectors.items()})


def _convert(
    segments: Sequence[Segment],
    statistics: dict[str, Statistics],
    samples: int,
    options: Options,
    folder: Path,
    progress: Progress,
) -> CalibrationReport:
    outcomes = {
        s.name: write_segment(onnx.load(folder / s.float_graph), statistics[s.name], s, options, folder)
        for s in segments
        if s.float_graph
    }
    in_int8 = sum(statistics[s].multiply_adds[name] for s, found in outcomes.items() for name in found.int8_layers)
    fp32_layers = _layers(outcome.fp32_layers for outcome in outcomes.values())
    if kept := sum(outcome.trained_ranges for outcome in outcomes.values()):
        progress.warn(
            f"The model was already quantized. Its Q/DQ is redone for TensorRT, keeping {kept} of its ranges."
        )
    if fp32_layers:
        progress.warn(
            f"{len(fp32_layers)} operations stay FP32. One is {fp32_layers[0].name}: {fp32_layers[0].reason}."
        )
    return CalibrationReport(
        precision=options.precision,
        method=options.calibration.method if options.precision == "int8" else None,
        samples=samples,
        int8_share=in_int8 / max(sum(found.multiply_adds.total() for found in statistics.values()), 1),
        int8_layers=sum(len(outcome.int8_layers) for outcome in outcomes.values()),
        float_layers=_layers(outcome.float_layers for outcome in outcomes.values()),
        fp32_layers=fp32_layers,
    )


def _layers(reasons: Iterable[dict[str, str]]) -> list[FloatLayer]:
    return [FloatLayer(name=name, reason=reason) for found in reasons for name, reason in found.items()]


def _measure(
    request: Request,
    workspace: Workspace,
    graph: GraphResult,
    dataset: Dataset,
    indices: Sequence[int],
    progress: Progress,
) -> list[OutputAccuracy]:
    options, folder, names = request.options, workspace.version, list(graph.budgets)
    floats = [load_segment(folder, segment, as_float=True) for segment in graph.segments]
    pairs = zip(graph.segments, floats, strict=True)
    finals = [load_segment(folder, s, as_float=False) if s.runtime == "tensorrt" else same for s, same in pairs]
    engines = [run for run, segment in zip(finals, graph.segments, strict=True) if segment.runtime == "tensorrt"]
    reference: Runner = Chain(floats, names).trace
    if options.precision == "fp32":  # the float graphs are what is being judged
        reference, engines = open_source(request, workspace.scratch, graph.selected).run, []
        if graph.exported_batch and dataset.stacked:
            dataset.fixed_batch = graph.exported_batch
    gate, golden = Gate(graph.budgets, options.accuracy, graph.detections), Golden()
    for batch in dataset.batches(indices, min(options.calibration.batch_size, graph.max_batch_size)):
        expected, actual = _run(reference, dataset, batch), _run(Chain(finals, names), dataset, batch)
        golden.offer(batch.samples, batch.feed, {name: expected[name] for name in names}, actual)
        gate.add(batch, expected, actual)
        for run in engines if graph.detections else ():
            gate.add_engine_outputs(batch, expected, run(expected))
        progress.advance(batch.samples)
    golden.save(folder / GOLDEN)
    return [] if options.accuracy.mode == "off" else gate.verdicts()


def _run(run: Runner, dataset: Dataset, batch: Batch) -> dict[str, Array]:
    try:
        return run(batch.feed)
    except (OctavoError, MemoryError):
        raise
    except Exception as error:
        raise cannot_run(dataset.describe(batch.first), error) from error
