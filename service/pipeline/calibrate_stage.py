"""Stage 2: batches flow through the float graph, and a measured Q/DQ graph comes out."""

import json
from collections.abc import Sequence
from pathlib import Path

import onnx

from calibrators.cache import format_cache
from calibrators.collector import Collector, Statistics
from calibrators.graph_view import GraphView, layer_name
from calibrators.placement import place
from calibrators.qdq import insert_qdq
from calibrators.qdq_rules import qdq_faults
from calibrators.scales import activation_ranges, scale_for
from calibrators.simulation import Simulator
from service.datasets.dataset import Dataset
from service.errors import OctavoError, listing
from service.pipeline.accuracy import measure
from service.pipeline.data import open_datasets
from service.pipeline.golden import GOLDEN, Golden
from service.pipeline.options import Options
from service.pipeline.progress import Progress
from service.pipeline.report import REPORT, AccuracyReport, CalibrationReport, FloatLayer, Report
from service.pipeline.software import loaded_software
from service.pipeline.workspace import GraphResult, Request, Workspace, read_record, write_record

_GOLDEN_SAMPLES_WHEN_OFF = 8


def run(request: Request, workspace: Workspace, progress: Progress) -> None:
    options, folder = request.options, workspace.version
    graph = read_record(workspace.graph_result_file, GraphResult)
    dataset, validation = open_datasets(request, graph.data_inputs, workspace)
    calibrating = sorted(set(range(len(dataset))) - set(graph.held_out))
    judged = range(len(validation)) if validation else graph.held_out or calibrating
    mode = options.accuracy.mode
    if mode == "off":
        judged = judged[:_GOLDEN_SAMPLES_WHEN_OFF]
    progress.expect(len(calibrating) + len(judged))

    progress.begin("collecting statistics")
    model = onnx.load(folder / "model.float.onnx")
    statistics = _collect(model, dataset, calibrating, options, progress)
    progress.begin("choosing ranges")
    calibration = _quantize(model, statistics, len(calibrating), options, folder)

    progress.begin("keeping golden samples" if mode == "off" else "measuring against float")
    golden = Golden()
    batches = (validation or dataset).batches(judged, min(options.calibration.batch_size, graph.max_batch_size))
    names = [] if mode == "off" else [spec.name for spec in graph.outputs]
    runners = Simulator(model), Simulator(folder / "model.onnx")
    outputs = measure(*runners, batches, names, options.accuracy, golden, progress.advance)
    golden.save(folder / GOLDEN)

    accuracy = AccuracyReport(mode=mode, passed=None, data=None, samples=0, outputs=outputs)
    if mode != "off":
        accuracy.passed, accuracy.samples = all(output.passed for output in outputs), len(judged)
        accuracy.data = "validation" if validation else "held_out" if graph.held_out else "calibration"
    if accuracy.data == "calibration":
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
    model: onnx.ModelProto, dataset: Dataset, indices: Sequence[int], options: Options, progress: Progress
) -> Statistics:
    collector = Collector(model)
    for batch in dataset.batches(indices, options.calibration.batch_size):
        collector(batch.feed, filled=(batch.samples, batch.size))
        progress.advance(batch.samples)
    return collector.statistics


def _quantize(
    model: onnx.ModelProto, statistics: Statistics, samples: int, options: Options, folder: Path
) -> CalibrationReport:
    ranges = activation_ranges(statistics.histograms)
    placement = place(model.graph, ranges, options.calibration.exclude)
    quantized = insert_qdq(model, placement, ranges)
    if faults := qdq_faults(quantized):
        hint = "Name those layers in calibration.exclude, and please report this."
        raise OctavoError("internal_error", f"The Q/DQ graph breaks TensorRT's rules: {listing(faults)}.", hint)
    onnx.save(quantized, folder / "model.onnx")
    (folder / "model.cache").write_bytes(format_cache(ranges))
    scales = {name: {"range": largest, "scale": float(scale_for(largest))} for name, largest in ranges.items()}
    (folder / "model.scales.json").write_text(json.dumps({"format": 1, "tensors": scales}, indent=2) + "\n")
    producers, costs = GraphView(model.graph).producers, statistics.multiply_adds
    return CalibrationReport(
        method=options.calibration.method,
        samples=samples,
        int8_share=sum(costs[name] for name in placement.int8_layers) / max(costs.total(), 1),
        int8_layers=len(placement.int8_layers),
        float_layers=[
            FloatLayer(name=layer_name(producers[name]), reason=reason)
            for name, reason in placement.float_layers.items()
        ],
    )
