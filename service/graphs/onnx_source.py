"""An ONNX model as the user sent it."""

from collections.abc import Sequence

import onnx
from onnx.external_data_helper import uses_external_data

from calibrators.arrays import Array, Feed
from calibrators.graph_view import defined_names, nested_graphs, reads, set_nodes
from calibrators.qdq_rules import INTEGER_OPS
from calibrators.simulation import Simulator
from service.errors import OctavoError, brief
from service.graphs.onnx_edges import needed_nodes, set_shape, spec_of
from service.graphs.source import OPSET, Edges
from service.tensors import TensorSpec, resolve_name


class OnnxSource:
    format = "onnx"

    def __init__(self, model: onnx.ModelProto, edges: Edges) -> None:
        _refuse_unsupported(model)
        self._model = model
        _select(model.graph, edges)
        self.inputs = [spec_of(value) for value in model.graph.input]
        self.outputs = [value.name for value in model.graph.output]
        model.ir_version = max(model.ir_version, 4)  # before 4, weights had to be listed as inputs
        try:
            self._simulator = Simulator(model)
        except Exception as error:
            message = f"ONNX Runtime cannot load the model: {brief(error)}"
            hint = "Export it again with standard ONNX operators, and check that onnxruntime loads it."
            raise OctavoError("invalid_model", message, hint) from error

    def run(self, feed: Feed) -> dict[str, Array]:
        return self._simulator(feed)

    def to_onnx(self, inputs: Sequence[TensorSpec]) -> onnx.ModelProto:
        model = self._model
        for value, spec in zip(model.graph.input, inputs, strict=True):
            set_shape(value, spec.shape or [])
        if opset_of(model) >= OPSET:
            return model
        try:
            return onnx.version_converter.convert_version(model, OPSET)
        except Exception as error:
            message = f"The model cannot be raised from opset {opset_of(model)} to {OPSET}: {brief(error)}"
            raise OctavoError("unsupported_model", message, f"Export it with opset {OPSET}.") from error


def opset_of(model: onnx.ModelProto) -> int:
    return next((entry.version for entry in model.opset_import if entry.domain in ("", "ai.onnx")), OPSET)


def _select(graph: onnx.GraphProto, edges: Edges) -> None:
    """Keeps what the chosen outputs need."""
    if edges.outputs:
        declared = {value.name: value for value in graph.output}
        names = [resolve_name(name, defined_names(graph), "outputs", list(declared)) for name in edges.outputs]
        chosen = [declared.get(name, onnx.ValueInfoProto(name=name)) for name in dict.fromkeys(names)]
        del graph.output[:]
        graph.output.extend(chosen)
    set_nodes(graph, needed_nodes(graph, (value.name for value in graph.output)))
    used = {name for node in graph.node for name in reads(node)} | {value.name for value in graph.output}
    used -= {tensor.name for tensor in graph.initializer}
    inputs = [value for value in graph.input if value.name in used]
    del graph.input[:]
    graph.input.extend(inputs)


def _refuse_unsupported(model: onnx.ModelProto) -> None:
    graphs = list(nested_graphs(model.graph))
    tensors = [tensor for graph in graphs for tensor in graph.initializer]
    tensors += [attr.t for graph in graphs for node in graph.node for attr in node.attribute]
    if any(map(uses_external_data, tensors)):
        hint = "Save it as one file: onnx.save(onnx.load(PATH), NEW_PATH)."
        raise OctavoError("invalid_model", "The model keeps its weights in another file.", hint)
    quantized = {"QuantizeLinear", "DequantizeLinear", *INTEGER_OPS}
    if any(node.op_type in quantized for graph in graphs for node in graph.node):
        raise OctavoError("unsupported_model", "The model is already quantized.", "Send the float model.")
