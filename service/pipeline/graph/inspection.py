"""What can be told about a model with no data."""

from pathlib import Path
from typing import Any

from pydantic import BaseModel, Field

from service.errors import Blocker, Blockers
from service.graphs.formats import open_model
from service.graphs.probes import Probes
from service.graphs.source import ShapesNeededError, Source
from service.pipeline.graph import segmenting, shapes
from service.pipeline.graph.opening import edges_for
from service.pipeline.manifest import Segment
from service.pipeline.options import Options
from service.tensors import TensorSpec


class Inspection(BaseModel):
    format: str | None = None
    inputs: list[TensorSpec] = []
    outputs: list[TensorSpec] = []
    segments: list[Segment] = Field([], description="A job may split further, since it builds with real shapes.")
    notes: list[str] = []
    blockers: list[Blocker] = []
    suggested_options: dict[str, Any] = {}


def inspect_model(path: Path, filename: str, options: Options, scratch: Path) -> Inspection:
    found, blockers = Inspection(), Blockers()
    with blockers.catching():
        source = open_model(path, filename, edges_for(options), scratch)
        found.format, found.notes = source.format, source.notes
        given = shapes.options_by_input(source, options.inputs)
        found.inputs = [shapes.with_given_shape(spec, given[spec.name]) for spec in source.inputs]
        found.outputs = [source.output_spec(name) for name in source.outputs]
        found.suggested_options = _suggest(source, found)
        try:
            parts = segmenting.into_segments(source.lower(found.inputs, []), Probes([], {}), options)
        except ShapesNeededError:
            found.notes.append("How it is split depends on shapes that only the data or the option inputs can give.")
            return found
        made = {spec.name: spec for spec in (*found.inputs, *(spec for part in parts for spec in part.outputs))}
        found.outputs = [made[name] for name in source.outputs]
        found.segments = segmenting.describe(parts, options)
        if not source.branch_selectors():
            segmenting.check_worthwhile(parts, options.minimum_segment_size)
    found.blockers = blockers.found
    return found


def _suggest(source: Source, found: Inspection) -> dict[str, Any]:
    """Options that spell out what was inferred. What only the user knows goes into the notes."""
    inputs: dict[str, Any] = {spec.name: {"shape": spec.shape} if spec.shape else {} for spec in found.inputs}
    inputs |= {name: {"value": value.tolist()} for name, value in source.pinned.items() if value.dtype != object}
    for spec in found.inputs:
        if spec.name in source.branch_selectors():
            found.notes.append(
                f"{spec.name} selects a branch. A job pins it to its value in the data, and splits anew."
            )
        elif spec.shape is None:
            found.notes.append(f"{spec.name} declares no shape, so it is taken from the data.")
        elif None in spec.shape[1:]:
            found.notes.append(f"{spec.name} has free lengths. The engine spans those in the data, or min to max.")
        if spec.dtype.startswith("float") and len(spec.shape or []) == 4:
            found.notes.append(f"If {spec.name} is fed from picture files, declare their scaling in preprocess.")
    return {"inputs": inputs, "outputs": source.outputs}
