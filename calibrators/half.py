"""Converts a graph to FP16, except for what FP16 cannot hold.

Strongly typed builds take the graph's types as they are, so every cast has to be in the graph.
"""

from collections.abc import Mapping, Sequence

import numpy as np
import onnx
from onnx import NodeProto, TensorProto, helper

from calibrators.graph_view import (
    GraphView,
    drop_unread_constants,
    layer_name,
    opset_of,
    reads,
    set_nodes,
    shape_tensors,
    subgraphs,
)
from calibrators.placement import excluded
from calibrators.qdq_rules import QDQ
from calibrators.shape_inference import infer_shapes

# Half of FP16's largest number, since values in use may pass those seen.
_LARGEST = 65504 / 2
_SMALLEST_NORMAL = 2.0**-14
_FP16_SCALES_OPSET = 19
_SQUARING = ("InstanceNormalization", "LpNormalization", "LRN", "ReduceL2", "ReduceSumSquare")
# After a tiny epsilon is added, these turn its loss into an infinity.
_GUARDED = ("Div", "Log", "Pow", "Reciprocal", "Sqrt")


def to_float16(
    model: onnx.ModelProto, largest: Mapping[str, float], exclude: Sequence[str] = ()
) -> tuple[onnx.ModelProto, dict[str, str]]:
    """`largest` has each activation's greatest magnitude. Also returns why each other node stays FP32, by name."""
    if opset_of(model) < _FP16_SCALES_OPSET and any(node.op_type in QDQ for node in model.graph.node):
        model = onnx.version_converter.convert_version(model, _FP16_SCALES_OPSET)
    model = infer_shapes(model)
    view = GraphView(model.graph)
    kept = _kept_in_fp32(view, largest, exclude)
    names = {
        layer_name(view.producers[name]): why for name, why in kept.items() if why and not view.made_by(name, *QDQ)
    }
    _Converter(view, opset_of(model)).run(kept)
    del model.graph.value_info[:]
    drop_unread_constants(model.graph)
    return model, names


def _kept_in_fp32(view: GraphView, largest: Mapping[str, float], exclude: Sequence[str]) -> dict[str, str]:
    """By first output. The reason is empty where it is not worth telling."""
    shapes, kept, guarded = shape_tensors(view), dict[str, str](), set[str]()
    named = excluded(view.graph, exclude)
    for node in view.graph.node:
        key = node.output[0]
        constants = [view.constant(name) for name in node.input if view.is_constant(name)]
        floats = [np.abs(c) for c in constants if c.dtype == np.float32 and c.size]
        sizes = [largest[name] for name in (*node.input, *node.output) if name in largest]
        operands = [float(c.max()) for c in floats[: 1 if node.op_type in QDQ else None] if node.op_type != "Clip"]
        most = max(sizes + operands, default=0)
        is_tiny = node.op_type not in QDQ and any(c.size == 1 and 0 < c.max() < _SMALLEST_NORMAL for c in floats)
        if (key in shapes and node.op_type not in QDQ) or any(True for _ in subgraphs(node)):
            kept[key] = ""
        elif key in named:
            kept[key] = named[key]
        elif not most <= _LARGEST or (node.op_type in _SQUARING and most**2 > _LARGEST):
            kept[key] = f"it meets values of up to {most:.3g}, which would overflow FP16"
        elif any(0 < size < 16 * _SMALLEST_NORMAL for size in sizes):
            kept[key] = "its values are too small for FP16"
        elif is_tiny or (node.op_type in _GUARDED and guarded & set(node.input)):
            kept[key] = "it depends on a constant that is too small for FP16"
            guarded.update(node.output if node.op_type not in ("Div", "Log") else ())
    _keep_pairs_with_their_layers(view, kept)
    return kept


def _keep_pairs_with_their_layers(view: GraphView, kept: dict[str, str]) -> None:
    """A cast between a Q/DQ pair and its reader would keep TensorRT from running that in INT8."""
    groups = [
        [view.producers[node.input[0]], node, *view.consumers[node.output[0]]]
        for node in view.graph.node
        if node.op_type == "DequantizeLinear"
    ]
    while mixed := [group for group in groups if len({node.output[0] in kept for node in group}) == 2]:
        for node in (node for group in mixed for node in group):
            kept.setdefault(node.output[0], "it shares an input with an FP32 layer")


class _Converter:
    def __init__(self, view: GraphView, opset: int) -> None:
        self._view, self._opset, graph = view, opset, view.graph
        values = (*graph.input, *graph.value_info, *graph.output)
        self._floats = {v.name for v in values if v.type.tensor_type.elem_type == TensorProto.FLOAT}
        self._floats |= {tensor.name for tensor in graph.initializer if tensor.data_type == TensorProto.FLOAT}
        self._as_half: dict[str, str] = {}
        self._only_half: set[str] = set()
        self._nodes: list[NodeProto] = []

    def run(self, kept: Mapping[str, str]) -> None:
        for node in self._view.graph.node:
            inputs, outputs = ([], []) if node.output[0] in kept else self._half_positions(node)
            for position in inputs:
                node.input[position] = self._half(node.input[position], node.op_type in QDQ and position == 1)
            self._restore(reads(node))
            for position in outputs:
                name = node.output[position]
                node.output[position] = self._as_half[name] = self._view.fresh_name(f"{name}/fp16")
                self._only_half.add(name)
            self._nodes.append(node)
        self._restore([value.name for value in self._view.graph.output])
        set_nodes(self._view.graph, self._nodes)

    def _half_positions(self, node: NodeProto) -> tuple[list[int], list[int]]:
        """The float inputs that may be FP16, and the outputs that then are."""
        schema = onnx.defs.get_schema(node.op_type, self._opset)
        allowed = {c.type_param_str for c in schema.type_constraints if "tensor(float16)" in c.allowed_type_strs}
        input_types, output_types = (
            {at: formal[min(at, len(formal) - 1)].type_str for at, name in enumerate(names) if name in self._floats}
            for formal, names in ((schema.inputs, node.input), (schema.outputs, node.output))
        )
        inputs = [at for at, kind in input_types.items() if kind in allowed]
        if node.op_type in ("Cast", "Shape", "Size") and node.input[0] not in self._only_half:
            return [], []
        bound = {input_types[at] for at in inputs}
        is_dq = node.op_type == "DequantizeLinear"
        return inputs, [at for at, kind in output_types.items() if kind in bound or is_dq]

    def _half(self, name: str, is_scale: bool) -> str:
        if name not in self._as_half and self._view.is_constant(name):
            value = self._view.constant(name)
            half = np.asarray(value.clip(-2 * _LARGEST, 2 * _LARGEST), np.float16)
            if is_scale:  # rounded up, so that it neither clips nor becomes zero
                half = np.where(half < value, np.nextafter(half, np.float16(np.inf)), half)
            self._as_half[name] = self._view.add_constant(f"{name}/fp16", half)
        elif name not in self._as_half:
            half_name = self._as_half[name] = self._view.fresh_name(f"{name}/fp16")
            self._nodes.append(helper.make_node("Cast", [name], [half_name], half_name, to=TensorProto.FLOAT16))
        return self._as_half[name]

    def _restore(self, names: Sequence[str]) -> None:
        for name in names:
            if name in self._only_half:
                self._only_half.remove(name)
                cast = helper.make_node("Cast", [self._as_half[name]], [name], f"{name}/fp32", to=TensorProto.FLOAT)
                self._nodes.append(cast)
