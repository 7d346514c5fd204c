"""Reduces an ONNX graph to what inference needs. Tensors that survive keep their names."""

import onnx
import onnx_ir
from onnx_ir.passes import common as passes
from onnxscript import optimizer

from calibrators.graph_view import nested_graphs
from service.graphs.fold_affine import fold_affine

# Folding a larger result, such as a tiled mask, would only bloat the file.
_LARGEST_NEW_CONSTANT = 1 << 24


def simplify(model: onnx.ModelProto) -> onnx.ModelProto:
    _forget_shapes(model)
    model = _fold_constants(infer_shapes(model))
    fold_affine(model)
    _forget_shapes(model)
    return _fold_constants(infer_shapes(model))


def infer_shapes(model: onnx.ModelProto) -> onnx.ModelProto:
    return onnx.shape_inference.infer_shapes(model, data_prop=True)


def _forget_shapes(model: onnx.ModelProto) -> None:
    """Exporters leave shapes that are stale or wrong, and folding would believe them."""
    for graph in nested_graphs(model.graph):
        del graph.value_info[:]
    for value in model.graph.output:
        if value.type.HasField("tensor_type"):
            value.type.tensor_type.ClearField("shape")


def _fold_constants(proto: onnx.ModelProto) -> onnx.ModelProto:
    model = onnx_ir.from_proto(proto)
    passes.InlinePass()(model)
    for _ in range(8):  # each round can uncover shapes that let the next fold more
        result = optimizer.fold_constants(
            model, onnx_shape_inference=True, output_size_limit=_LARGEST_NEW_CONSTANT, should_fold=_should_fold
        )
        passes.RemoveUnusedNodesPass()(model)
        if not result.modified:
            break
    onnx_ir.passes.Sequential(
        passes.LiftConstantsToInitializersPass(lift_all_constants=True, size_limit=0),
        passes.IdentityEliminationPass(),
        passes.RemoveUnusedNodesPass(),
        passes.RemoveUnusedFunctionsPass(),
        passes.RemoveUnusedOpsetsPass(),
        passes.TopologicalSortPass(),
        passes.NameFixPass(),
    )(model)
    return onnx_ir.to_proto(model)


def _should_fold(node: onnx_ir.Node) -> bool:
    return node.op_type not in ("QuantizeLinear", "DequantizeLinear")
