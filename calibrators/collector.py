"""Gathers statistics on every float activation of a graph while it runs."""

import os
from collections import Counter, defaultdict
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field

import numpy as np
import onnx

from calibrators import cost
from calibrators.arrays import Array, Feed
from calibrators.graph_view import GraphView
from calibrators.histogram import Histogram
from calibrators.simulation import Simulator


@dataclass
class Statistics:
    histograms: dict[str, Histogram] = field(default_factory=lambda: defaultdict(Histogram))
    """By tensor name, in graph order."""
    multiply_adds: Counter[str] = field(default_factory=Counter)
    """Summed over all feeds, by the name of the layer's output."""


class Collector:
    """Runs a float graph like a Simulator, and adds what it sees to `statistics`."""

    def __init__(self, model: onnx.ModelProto) -> None:
        self.statistics = Statistics()
        self._view = view = GraphView(model.graph)
        inputs = [value.name for value in model.graph.input if not view.is_constant(value.name)]
        used = [name for name in view.producers if view.consumers[name] or name in view.outputs]
        computed = [name for name in used if not view.is_constant(name)]
        self._activations = inputs + computed
        self._simulator = Simulator(model, expose=[name for name in computed if name not in view.outputs])
        self._threads = ThreadPoolExecutor(min(os.cpu_count() or 1, 8))

    def __call__(self, feed: Feed, *, filled: tuple[int, int] = (1, 1)) -> dict[str, Array]:
        """`filled` is (real samples, batch size) for a batch that was padded to a fixed size."""
        values = {**feed, **self._simulator(feed)}
        floats = [
            (self.statistics.histograms[name], _real_rows(values[name], *filled))
            for name in self._activations
            if getattr(values[name], "dtype", None) == np.float32
        ]
        list(self._threads.map(lambda pair: pair[0].add(pair[1]), floats))
        self._count_multiply_adds(values)
        return {name: values[name] for name in self._view.outputs}

    def _count_multiply_adds(self, values: Feed) -> None:
        def shape(name: str) -> tuple[int, ...]:
            return values[name].shape if name in values else self._view.constant_shape(name)

        for node in self._view.graph.node:
            if node.op_type in cost.COUNTED and (made := next((n for n in node.output if n in values), None)):
                inputs = [shape(name) for name in node.input if name]
                self.statistics.multiply_adds[made] += cost.multiply_adds(node, inputs, shape(made))


def _real_rows(values: Array, real: int, size: int) -> Array:
    if real == size or values.ndim == 0 or len(values) % size:
        return values
    return values[: len(values) // size * real]
