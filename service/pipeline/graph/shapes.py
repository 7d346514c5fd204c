"""Settles the shapes that an engine accepts, from the model, the options and the data."""

from collections import Counter
from collections.abc import Mapping

from service.errors import OctavoError, listing
from service.graphs.source import Source
from service.pipeline.options import InputOptions
from service.tensors import Shape, ShapeRange, TensorSpec, fits, shape_text

SeenShapes = Counter[tuple[int, ...]]


def options_by_input(source: Source, options: Mapping[str, InputOptions]) -> dict[str, InputOptions]:
    named = {spec.name: spec.name_among(options) for spec in source.inputs}
    if idle := [name for name, given in options.items() if given.value is None and name not in named.values()]:
        message = f"inputs names {listing(idle)}, and no output depends on that."
        raise OctavoError("invalid_options", message, f"The inputs that are needed are {listing(named)}.")
    return {name: options[key] if key else InputOptions() for name, key in named.items()}


def with_given_shape(spec: TensorSpec, options: InputOptions) -> TensorSpec:
    if options.shape is None:
        stated = options.min or options.opt or options.max
        return spec.with_shape([None] * len(stated)) if stated and spec.shape is None else spec
    if not fits(options.shape, spec.shape):
        message = f"The shape {shape_text(options.shape)} does not fit the input {spec}."
        raise OctavoError("invalid_options", message, "Keep the model's rank and its fixed lengths.")
    declared = spec.shape or options.shape
    return spec.with_shape([a or b for a, b in zip(declared, options.shape, strict=True)])


def with_seen_shape(spec: TensorSpec, seen: SeenShapes, stacked: bool) -> TensorSpec:
    """An input that declares no shape takes it from the data."""
    if spec.shape is not None:
        return spec
    if len(ranks := {len(shape) for shape in seen}) > 1:
        message = f"The feeds for {spec.name} differ in their number of axes: {listing(sorted(ranks))}."
        raise OctavoError("invalid_dataset", message, "Save every feed with the same axes.")
    shape: Shape = [lengths[0] if len(set(lengths)) == 1 else None for lengths in zip(*seen, strict=True)]
    return spec.with_shape([None, *shape[1:]] if stacked else shape)


def shape_range(spec: TensorSpec, seen: SeenShapes, batch: int | None, options: InputOptions) -> ShapeRange:
    """By default it spans the shapes seen, and is tuned for the most common one in the largest batch."""
    low, high = ([pick(lengths) for lengths in zip(*seen, strict=True)] for pick in (min, max))
    best = list(max(sorted(seen), key=seen.__getitem__))
    if batch is not None and spec.shape:
        low[0], best[0], high[0] = spec.shape[0] or 1, spec.shape[0] or batch, spec.shape[0] or batch
    for bound, given in (("min", options.min), ("opt", options.opt), ("max", options.max)):
        if given is not None and not fits(given, spec.shape):
            message = f"The {bound} shape {shape_text(given)} does not fit the input {spec}."
            raise OctavoError("invalid_options", message, "Give every axis, and vary only the free ones.")
    stated = [shape for shape in (options.min, options.opt, options.max) if shape is not None]
    low = options.min or [min(lengths) for lengths in zip(low, *stated, strict=True)]
    high = options.max or [max(lengths) for lengths in zip(high, *stated, strict=True)]
    best = options.opt or [min(max(a, b), c) for a, b, c in zip(low, best, high, strict=True)]
    if not all(a <= b <= c for a, b, c in zip(low, best, high, strict=True)):
        message = f"The shapes for {spec.name} are out of order: min {low}, opt {best}, max {high}."
        raise OctavoError("invalid_options", message, "Make min <= opt <= max on every axis.")
    return ShapeRange(min=low, opt=best, max=high)
