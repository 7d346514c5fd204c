"""Stage 1: the user's model becomes a float ONNX graph that is shown to match it."""

from itertools import islice

import onnx

from calibrators.placement import matches
from calibrators.simulation import Simulator
from service.datasets.dataset import Dataset
from service.datasets.survey import Survey, survey
from service.errors import OctavoError, brief, listing, nearest
from service.graphs.formats import open_model
from service.graphs.match import check_match, original_answers
from service.graphs.onnx_edges import set_shape, spec_of
from service.graphs.simplify import simplify
from service.graphs.source import Edges
from service.pipeline import data, shapes
from service.pipeline.manifest import Segment
from service.pipeline.options import DEFAULT_MAX_BATCH_SIZE, Options
from service.pipeline.progress import Progress
from service.pipeline.report import GraphReport, OutputMatch
from service.pipeline.software import loaded_software
from service.pipeline.workspace import GraphResult, Request, Workspace, write_record
from service.tensors import resolve_name

_MATCH_FEEDS = 8


def run(request: Request, workspace: Workspace, progress: Progress) -> None:
    options = request.options
    progress.expect(5)
    progress.begin("reading the model")
    source = open_model(request.model.path, request.model.filename, Edges(list(options.inputs), options.outputs))
    for name in options.accuracy.outputs:
        resolve_name(name, source.outputs, "accuracy.outputs")
    given = shapes.options_by_input(source.inputs, options.inputs)
    data_inputs = [shapes.with_given_shape(spec, given[spec.name]) for spec in source.inputs]
    progress.advance()

    progress.begin("checking the data")
    dataset, validation = data.open_datasets(request, data_inputs, workspace)
    found = _survey(dataset, validation, options, progress)
    batch = _max_batch_size(dataset, options)
    inputs, profile = [], {}
    for spec in data_inputs:
        seen, stacked = found.inputs[spec.name].shapes, spec.name in dataset.stacked
        inputs.append(spec := shapes.with_seen_shape(spec, seen, stacked))
        bounds = shapes.shape_range(spec, seen, batch if stacked else None, given[spec.name])
        if None in (spec.shape or []):
            profile[spec.name] = bounds
    progress.advance()

    progress.begin("running the original")
    feeds = [batch.feed for batch in islice(dataset.batches(range(len(dataset)), 2), _MATCH_FEEDS)]
    expected = original_answers(source.run, feeds)
    progress.advance()

    progress.begin("converting and folding")
    model = simplify(source.to_onnx(inputs))
    _check_exclusions(model, options)
    progress.advance()

    progress.begin("matching the original")
    distances = check_match(_load(model), feeds, expected)
    for value in model.graph.output:
        declared, rank = spec_of(value).shape, expected[0][value.name].ndim
        set_shape(value, declared if declared is not None and len(declared) == rank else [None] * rank)
    outputs = [spec_of(value) for value in model.graph.output]
    segment = Segment(
        name="model",
        runtime="tensorrt",
        inputs=inputs,
        outputs=outputs,
        graph="model.onnx",
        float_graph="model.float.onnx",
        cache="model.cache",
    )
    onnx.save(model, workspace.version / "model.float.onnx")
    matched = [OutputMatch(name=n, sqnr_db=d.sqnr_db, largest_error=d.largest_error) for n, d in distances.items()]
    result = GraphResult(
        source_format=source.format,
        data_inputs=data_inputs,
        inputs=inputs,
        outputs=outputs,
        segments=[segment],
        profiles={segment.name: profile},
        max_batch_size=batch,
        held_out=[] if validation or options.accuracy.mode == "off" else found.held_out(),
        report=GraphReport(feeds=len(feeds), outputs=matched),
        software=loaded_software(),
        warnings=progress.status.warnings,
    )
    write_record(workspace.graph_result_file, result)


def _survey(dataset: Dataset, validation: Dataset | None, options: Options, progress: Progress) -> Survey:
    found = survey(dataset)
    progress.warn(*dataset.warnings)
    data.check_signal(found, progress)
    if validation is not None:
        with data.about_validation():
            checked = survey(validation)
        data.check_validation(dataset.inputs, found, checked, options.accuracy.mode, progress)
        for name, summary in checked.inputs.items():
            found.inputs[name].shapes += summary.shapes
    return found


def _max_batch_size(dataset: Dataset, options: Options) -> int:
    fixed = dataset.fixed_batch
    if fixed and (options.max_batch_size or fixed) > fixed:
        message = f"max_batch_size is {options.max_batch_size}, and the model's batch is fixed at {fixed}."
        raise OctavoError("invalid_options", message, "Leave it out, or export the model with a free batch axis.")
    return fixed or options.max_batch_size or DEFAULT_MAX_BATCH_SIZE


def _check_exclusions(model: onnx.ModelProto, options: Options) -> None:
    for pattern in options.calibration.exclude:
        if not any(matches(node, pattern) for node in model.graph.node):
            likely = nearest(pattern.strip("*"), (node.name for node in model.graph.node))
            hint = f"Did you mean {listing(likely)}?" if likely else "Use a layer's name, or a pattern with *."
            raise OctavoError("invalid_options", f"calibration.exclude: {pattern!r} matches no layer.", hint)


def _load(model: onnx.ModelProto) -> Simulator:
    try:
        return Simulator(model)
    except Exception as error:
        hint = "Name earlier tensors in the option outputs, or replace the operation that is named."
        raise OctavoError("unsupported_model", f"The graph has no ONNX form: {brief(error)}", hint) from error
