"""Rewrites the operations that tf2onnx lacks, or converts only in part, so that they need no split."""

from typing import Any

import numpy as np
from tf2onnx import utils

from service.graphs.rounding import Grid

_FAKE_QUANT = ("FakeQuantWithMinMaxArgs", "FakeQuantWithMinMaxVars")


class MissingOps:
    """A rewriter for tf2onnx."""

    OPS = (*_FAKE_QUANT, "BatchNormWithGlobalNormalization", "Erfc", "Expm1", "Inv", "Log1p")

    def __init__(self) -> None:
        self.grids: dict[str, Grid] = {}
        """By the name of the Clip node that stands for a FakeQuant until the layouts are settled."""

    def __call__(self, graph: Any, _nodes: Any) -> Any:
        for node in [node for node in graph.get_nodes() if node.type in self.OPS]:
            self._rewrite(graph, node)
        return graph.get_nodes()

    def _rewrite(self, graph: Any, node: Any) -> None:
        x, dtype, shape = node.input[0], graph.get_dtype(node.output[0]), graph.get_shape(node.output[0])

        def constant(value: Any) -> Any:
            array = np.array(value, utils.map_onnx_to_numpy_type(dtype))
            return graph.make_const(utils.make_name(node.name), array).output[0]

        def apply(op: str, *inputs: str) -> Any:
            return graph.make_node(op, list(inputs)).output[0]

        last: tuple[str, ...]
        if node.type in _FAKE_QUANT:
            grid = self.grids[node.name] = _grid(node)
            last = "Clip", x, constant(grid.low), constant(grid.high)
        elif node.type == "BatchNormWithGlobalNormalization":
            _, mean, variance, beta, gamma = node.input
            spread = apply("Sqrt", apply("Add", variance, constant(node.get_attr_value("variance_epsilon"))))
            scale = apply("Div", gamma if node.get_attr_value("scale_after_normalization") else constant(1), spread)
            last = "Add", apply("Mul", x, scale), apply("Sub", beta, apply("Mul", mean, scale))
        elif node.type == "Erfc":
            last = "Sub", constant(1), apply("Erf", x)
        elif node.type == "Expm1":
            last = "Sub", apply("Exp", x), constant(1)
        elif node.type == "Log1p":
            last = "Log", apply("Add", x, constant(1))
        else:
            last = "Reciprocal", x
        name, outputs = node.name, list(node.output)
        graph.remove_node(name)
        graph.make_node(last[0], list(last[1:]), name=name, outputs=outputs, shapes=[shape], dtypes=[dtype])


def _grid(node: Any) -> Grid:
    if node.type == "FakeQuantWithMinMaxArgs":
        least, most = node.get_attr_value("min", -6.0), node.get_attr_value("max", 6.0)
    else:
        least, most = (source.get_tensor_value() for source in node.inputs[1:])
    if least == most:
        raise ValueError(f"{node.name} has an empty range")
    return Grid.nudged(least, most, node.get_attr_value("num_bits", 8), bool(node.get_attr_value("narrow_range")))
