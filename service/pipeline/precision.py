"""Brings one engine segment to the precision that was asked for, and writes its files."""

import json
import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path

import onnx

from calibrators import trained
from calibrators.cache import cacheable, format_cache
from calibrators.collector import Statistics
from calibrators.graph_view import GraphView, layer_name
from calibrators.half import to_float16
from calibrators.placement import Placement, place, place_weights
from calibrators.qdq import insert_qdq
from calibrators.qdq_rules import qdq_faults
from calibrators.scales import activation_ranges, scale_for
from service.errors import OctavoError, listing
from service.pipeline.manifest import Segment
from service.pipeline.options import Options


@dataclass
class Outcome:
    int8_layers: set[str] = field(default_factory=set)
    float_layers: dict[str, str] = field(default_factory=dict)
    fp32_layers: dict[str, str] = field(default_factory=dict)
    trained_ranges: int = 0


def write_segment(
    model: onnx.ModelProto, statistics: Statistics, segment: Segment, options: Options, folder: Path
) -> Outcome:
    outcome, exclude = Outcome(), options.calibration.exclude
    placement = Placement()
    if options.precision == "int8":
        stripped, kept = trained.without_rounding(model)
        ranges = activation_ranges(statistics.histograms) | kept
        placement = place(stripped.graph, ranges, exclude)
        _write_ranges(ranges, cacheable(model.graph, placement), segment, folder)
        if kept:
            model = insert_qdq(stripped, placement, ranges, trained.trained_weight_scale)
            trained.drop_redundant_clips(model)
        else:
            model = insert_qdq(stripped, placement, ranges)
        outcome.int8_layers, outcome.trained_ranges = placement.int8_layers, len(kept.keys() & placement.activations)
    elif options.precision == "int8-weights":
        placement = place_weights(model.graph, exclude)
        model = insert_qdq(model, placement, {})
    producers = GraphView(model.graph).producers
    outcome.float_layers = {layer_name(producers[name]): why for name, why in placement.float_layers.items()}
    if options.uses_fp16:
        largest = {name: h.largest if h.finite else math.inf for name, h in statistics.histograms.items()}
        model, outcome.fp32_layers = to_float16(model, largest, exclude if options.precision == "fp16" else ())
    if faults := qdq_faults(model):
        hint = "Name those layers in calibration.exclude, and please report this."
        raise OctavoError("internal_error", f"The Q/DQ graph breaks TensorRT's rules: {listing(faults)}.", hint)
    onnx.save(model, folder / segment.graph)
    return outcome


def _write_ranges(ranges: Mapping[str, float], wanted: set[str], segment: Segment, folder: Path) -> None:
    ranges = {name: largest for name, largest in ranges.items() if name in wanted}
    (folder / f"{segment.name}.cache").write_bytes(format_cache(ranges))
    scales = {name: {"range": largest, "scale": float(scale_for(largest))} for name, largest in ranges.items()}
    (folder / f"{segment.name}.scales.json").write_text(json.dumps({"format": 1, "tensors": scales}, indent=2) + "\n")
