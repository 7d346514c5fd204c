"""A frozen TensorFlow graph as the user sent it."""

import copy
from collections.abc import Sequence

import numpy as np
import onnx
import tensorflow as tf

from calibrators.arrays import Array, Feed
from service.errors import OctavoError, brief, listing
from service.graphs.onnx_edges import set_shape
from service.graphs.source import Edges
from service.graphs.tf import cleanup, to_onnx
from service.graphs.tf.edges import infer_outputs, spec_of
from service.graphs.tf.graphdef import GraphDef, ancestors, node_name, subgraph
from service.tensors import TensorSpec, resolve_name

_VARIABLES = ("Variable", "VariableV2", "VarHandleOp")


class GraphDefSource:
    format = "graphdef"

    def __init__(self, original: GraphDef, edges: Edges) -> None:
        cleanup.unpin(original)
        loaded = _load(original)
        self.outputs = _choose_outputs(loaded, edges)
        graph = copy.deepcopy(original)
        cleanup.drop_checks(graph)
        self._graph = subgraph(graph, ancestors(graph, self.outputs))
        if variables := [node.name for node in self._graph.node if node.op in _VARIABLES]:
            message = f"The graph is not frozen: it has no values for the variables {listing(variables)}."
            hint = "Freeze it with tf.compat.v1.graph_util.convert_variables_to_constants."
            raise OctavoError("invalid_model", message, hint)
        placeholders = [node.name for node in self._graph.node if node.op == "Placeholder"]
        self.inputs = [spec_of(loaded.get_tensor_by_name(f"{name}:0")) for name in placeholders]
        self._session = tf.compat.v1.Session(graph=loaded)

    def run(self, feed: Feed) -> dict[str, Array]:
        values = self._session.run(self.outputs, dict(feed))
        return {name: np.asarray(value) for name, value in zip(self.outputs, values, strict=True)}

    def to_onnx(self, inputs: Sequence[TensorSpec]) -> onnx.ModelProto:
        shapes = {node_name(spec.name): spec.shape for spec in inputs}
        for node in self._graph.node:
            node.attr.pop("_output_shapes", None)
            if node.name in shapes:
                node.attr["shape"].shape.CopyFrom(tf.TensorShape(shapes[node.name]).as_proto())
        try:
            model = to_onnx.convert(self._graph, [spec.name for spec in inputs], self.outputs)
        except Exception as error:
            message = f"The graph cannot be converted to ONNX: {brief(error)}"
            hint = "Name earlier tensors in the option outputs, or replace the operation that is named."
            raise OctavoError("unsupported_model", message, hint) from error
        for value in model.graph.input:
            set_shape(value, shapes[node_name(value.name)] or [])
        return model


def _load(graph: GraphDef) -> tf.Graph:
    with tf.Graph().as_default() as loaded:
        try:
            tf.import_graph_def(graph, name="")
        except (ValueError, tf.errors.OpError) as error:
            hint = "Export the graph again, with only TensorFlow's built-in operations."
            raise OctavoError("invalid_model", f"TensorFlow cannot load the graph: {brief(error)}", hint) from error
    return loaded


def _choose_outputs(graph: tf.Graph, edges: Edges) -> list[str]:
    inferred = infer_outputs(graph)
    tensors = dict.fromkeys(tensor.name for op in graph.get_operations() for tensor in op.outputs)
    named = [resolve_name(name, tensors, "outputs", inferred) for name in edges.outputs]
    if not named and not inferred:
        message = "No result of the graph depends on a placeholder."
        raise OctavoError("invalid_model", message, "Export it with a placeholder for each input.")
    return list(dict.fromkeys(named or inferred))
