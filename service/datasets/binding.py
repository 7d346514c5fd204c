"""Matches arrays to a model's inputs by name, and works out which axis counts samples."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Literal

from service.errors import OctavoError, listing
from service.tensors import TensorSpec, fits, shape_text

LABELS = "labels"
Dims = tuple[int, ...]


class UnevenArrays(OctavoError):
    """The arrays differ in length, so their rows cannot be paired into samples."""


@dataclass(frozen=True)
class Reading:
    """How one array becomes one sample's value."""

    role: Literal["rows", "feeds", "repeated"]
    """`rows` may be stacked into batches, `feeds` has one whole value per index, `repeated` has just one."""
    shape: Dims


def match_names(inputs: Sequence[TensorSpec], arrays: Collection[str]) -> dict[str, str]:
    """The array for each input."""
    found = {spec.name: name for spec in inputs if (name := spec.name_among(arrays))}
    candidates = [name for name in arrays if name != LABELS]
    if len(inputs) == len(candidates) == 1 and not found:
        return {inputs[0].name: candidates[0]}
    if missing := [spec for spec in inputs if spec.name not in found]:
        message = f"The dataset has no array for {listing(missing)}. Its arrays are {listing(arrays)}."
        example = ", ".join(f"{spec.name!r}: ..." for spec in inputs)
        hint = f"Name each array after its input: np.savez(PATH, **{{{example}}}). Labels go in {LABELS!r}."
        if len(inputs) > 1:
            hint += " If some inputs only served training, name the results that you need in the option outputs."
        raise OctavoError("invalid_dataset", message, hint)
    return found


def plan_reading(
    inputs: Sequence[TensorSpec], shapes: Mapping[str, Dims], whole: bool
) -> tuple[int, dict[str, Reading]]:
    """The number of samples, and how to read each input's array. `shapes` is keyed by input."""
    if whole and all(fits(shapes[spec.name], spec.shape) for spec in inputs):
        return 1, {name: Reading("repeated", shape) for name, shape in shapes.items()}
    readings = {spec.name: _natural_reading(spec, shapes[spec.name]) for spec in inputs}
    lengths = {name: shapes[name][0] for name, reading in readings.items() if reading.role != "repeated"}
    feeds = [length for name, length in lengths.items() if readings[name].role == "feeds"]
    count = max(feeds or lengths.values(), default=1)
    for spec in inputs:
        name = spec.name
        if lengths.get(name, count) == count:
            continue
        # With no shape declared, a shorter array is a setting, such as a list of thresholds.
        if spec.shape is None or (feeds and fits(shapes[name], spec.shape)):
            readings[name] = Reading("repeated", shapes[name])
        elif lengths[name] != 1:
            counts = listing(f"{input_name} has {length}" for input_name, length in lengths.items())
            message = f"The arrays hold different numbers of samples: {counts}."
            raise UnevenArrays("invalid_dataset", message, "Give every input the same samples, in one order.")
    return count, readings


def stackable(inputs: Sequence[TensorSpec], readings: Mapping[str, Reading]) -> list[str]:
    """The inputs to join into batches: none, if another input could not follow along."""
    repeated = [spec for spec in inputs if readings[spec.name].role == "repeated"]
    has_feeds = any(reading.role == "feeds" for reading in readings.values())
    if has_feeds or any(None in (spec.shape or []) for spec in repeated):
        return []
    return [name for name, reading in readings.items() if reading.role == "rows"]


def _natural_reading(spec: TensorSpec, shape: Dims) -> Reading:
    declared = spec.shape
    if fits(shape, declared) and (not shape or (declared and declared[0] is not None)):
        return Reading("repeated", shape)
    if shape and (declared is None or (declared and fits(shape[1:], declared[1:]))):
        return Reading("rows", (1, *shape[1:]))
    if shape and fits(shape[1:], declared):
        return Reading("feeds", shape[1:])
    if shape and declared and _without_ones(shape[1:]) == _without_ones(declared[1:]):  # such as grey pictures
        return Reading("rows", (1, *filter(None, declared[1:])))
    raise misfit(spec, shape)


def misfit(spec: TensorSpec, shape: Dims) -> OctavoError:
    declared = spec.shape
    message = f"The array for {spec.name} has shape {shape_text(shape)}, and the input takes {shape_text(declared)}."
    return OctavoError("invalid_dataset", message, _shape_hint(shape, declared or []))


def _without_ones(shape: Sequence[int | None]) -> list[int | None]:
    return [length for length in shape if length != 1]


def _shape_hint(shape: Dims, declared: Sequence[int | None]) -> str:
    for order, layout in (((0, 3, 1, 2), "first"), ((0, 2, 3, 1), "last")):
        if len(shape) == 4 and fits([shape[axis] for axis in order[1:]], declared[1:]):
            return f"The model wants channels {layout}: save array.transpose{order}."
    return "Save the samples along the first axis, each with the shape that the model takes."
