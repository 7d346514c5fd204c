"""Converts a clean GraphDef to ONNX with tf2onnx."""

import copy
from collections.abc import Sequence
from typing import Any

import onnx
import tensorflow as tf
from tf2onnx import optimizer, tf_loader, tfonnx
from tf2onnx.optimizer.transpose_optimizer import TransposeOptimizer

from service.graphs.source import OPSET
from service.graphs.tf.graphdef import GraphDef


class _NameKeepingTransposeOptimizer(TransposeOptimizer):  # type: ignore[misc]
    """Leaves a constant Add or Mul for Octavo to fold.

    tf2onnx would fold it into a new convolution with a made-up name, and edit weights that may be shared.
    """

    def _add_handler(self, transpose: Any, node: Any) -> Any:
        return self._handle_node_having_branches(transpose, node)

    def _mul_handler(self, transpose: Any, node: Any) -> Any:
        if any(source.is_const() for source in node.inputs):
            return self._handle_node_having_branches(transpose, node)
        return super()._mul_handler(transpose, node)


def convert(graph: GraphDef, inputs: Sequence[str], outputs: Sequence[str]) -> onnx.ModelProto:
    with tf.Graph().as_default():
        folded = tf_loader.tf_optimize(list(inputs), list(outputs), graph)
    with tf.Graph().as_default() as loaded:
        tf.import_graph_def(folded, name="")
        converted = tfonnx.process_tf_graph(loaded, opset=OPSET, input_names=list(inputs), output_names=list(outputs))
    passes = {**optimizer._get_optimizers(), "optimize_transpose": _NameKeepingTransposeOptimizer}
    try:
        # Fast, because it does not copy the graph before each pass.
        optimized = optimizer.optimize_graph(copy.deepcopy(converted), catch_errors=False, optimizers=passes)
    except Exception:
        optimized = optimizer.optimize_graph(converted, catch_errors=True, optimizers=passes)
    model: onnx.ModelProto = optimized.make_model("")
    return model
