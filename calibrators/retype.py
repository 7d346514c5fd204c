"""Makes every float tensor of a graph float32."""

from collections.abc import Collection

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

from calibrators.arrays import Array
from calibrators.graph_view import GraphView, nested_graphs, rename_tensors, set_nodes
from calibrators.shape_inference import infer_shapes

_TYPE_ATTRIBUTES = ("to", "dtype")
_FLOAT32_MAX = float(np.finfo(np.float32).max)


def element_types(model: onnx.ModelProto) -> set[int]:
    """The types that a graph's inputs, constants and casts bring in."""
    graphs = list(nested_graphs(model.graph))
    attributes = [attr for graph in graphs for node in graph.node for attr in node.attribute]
    found = {value.type.tensor_type.elem_type for value in model.graph.input}
    found |= {tensor.data_type for graph in graphs for tensor in graph.initializer}
    return found | {a.i if a.name in _TYPE_ATTRIBUTES else a.t.data_type for a in attributes}


def to_float32(model: onnx.ModelProto, types: Collection[int]) -> None:
    """Changes tensors of the given types, also at the graph's edges."""
    for graph in nested_graphs(model.graph):
        for value in (*graph.input, *graph.output, *graph.value_info):
            if value.type.tensor_type.elem_type in types:
                value.type.tensor_type.elem_type = TensorProto.FLOAT
        attributes = [attr for node in graph.node for attr in node.attribute]
        for attr in attributes:
            if attr.name in _TYPE_ATTRIBUTES and attr.i in types:
                attr.i = TensorProto.FLOAT
        for tensor in (*graph.initializer, *(attr.t for attr in attributes)):
            if tensor.data_type in types:
                tensor.CopyFrom(numpy_helper.from_array(as_float32(numpy_helper.to_array(tensor)), tensor.name))


def as_float32(values: Array) -> Array:
    """Finite numbers stay finite."""
    wide = values.astype(np.float64)
    return np.where(np.isinf(wide), wide, wide.clip(-_FLOAT32_MAX, _FLOAT32_MAX)).astype(np.float32)


def widen_float16(model: onnx.ModelProto) -> None:
    """Computes in float32 what was float16. The graph's inputs and outputs keep their type."""
    graph, half = model.graph, TensorProto.FLOAT16
    inputs, outputs = (
        [v for v in edge if v.type.tensor_type.elem_type == half] for edge in (graph.input, graph.output)
    )
    to_float32(model, [half])
    view = GraphView(graph)
    inner = {name: view.fresh_name(f"{name}/float32") for name in dict.fromkeys(v.name for v in (*inputs, *outputs))}
    edges = [(value, value.name) for value in (*inputs, *outputs)]
    rename_tensors(graph, inner)
    for value, name in edges:
        value.name, value.type.tensor_type.elem_type = name, half
    entering = [_cast(value.name, inner[value.name], TensorProto.FLOAT) for value in inputs]
    leaving = [_cast(inner[value.name], value.name, half) for value in outputs if value.name in view.producers]
    set_nodes(graph, [*entering, *graph.node, *leaving])
    del graph.value_info[:]


def with_float16_rounding(model: onnx.ModelProto) -> onnx.ModelProto:
    """A float32 graph that rounds, and overflows, after each float16 operation.

    ONNX Runtime has few float16 kernels for CPUs. Left to itself it would run whole stretches in float32.
    """
    model = infer_shapes(model)
    halves = {v.name for v in model.graph.value_info if v.type.tensor_type.elem_type == TensorProto.FLOAT16}
    widen_float16(model)
    view, nodes = GraphView(model.graph), []
    for node in model.graph.node:
        nodes.append(node)
        for position, name in enumerate(node.output):
            # An INT8 layer reads integers, so the value that a DequantizeLinear stands for is never rounded.
            if name in halves and node.op_type != "DequantizeLinear":
                exact, rounded = view.fresh_name(f"{name}/exact"), view.fresh_name(f"{name}/rounded")
                node.output[position] = exact
                nodes += [_cast(exact, rounded, TensorProto.FLOAT16), _cast(rounded, name, TensorProto.FLOAT)]
    set_nodes(model.graph, nodes)
    return model


def _cast(source: str, result: str, to: int) -> onnx.NodeProto:
    return helper.make_node("Cast", [source], [result], f"{source}/to/{result}", to=to)
