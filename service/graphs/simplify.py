"""Reduces an ONNX graph to what inference needs. Tensors that survive keep their names."""

import onnx
import onnx_ir
from onnx_ir.passes import common as passes
from onnxscript import optimizer

from calibrators.graph_view import GraphView, nested_graphs, rename_reads
from calibrators.qdq_rules import QDQ
from calibrators.retype import element_types, to_float32, widen_float16
from calibrators.shape_inference import infer_shapes
from service.graphs.fold_affine import fold_affine
from service.graphs.rounding import spell_out_qdq
from service.graphs.small_integers import widen_small_integers
from service.graphs.unroll import unroll_loops

# Folding a larger result, such as a tiled mask, would only bloat the file.
_LARGEST_NEW_CONSTANT = 1 << 24
_RANDOM = ("Random", "Bernoulli", "Multinomial")


def simplify(model: onnx.ModelProto) -> onnx.ModelProto:
    """The result computes in float32, and has no Q/DQ. `model` is used up."""
    to_float32(model, [onnx.TensorProto.DOUBLE])
    if onnx.TensorProto.FLOAT16 in element_types(model):
        widen_float16(model)
    model = _fold_constants(model)
    if any(node.op_type in QDQ for node in model.graph.node):
        spell_out_qdq(model)
        model = _fold_constants(model)
    while unroll_loops(model):
        model = _fold_constants(model)
    before = [node.SerializeToString() for node in model.graph.node]
    widen_small_integers(model)
    fold_affine(model)
    if [node.SerializeToString() for node in model.graph.node] != before:
        model = _fold_constants(model)
    _compute_constant_outputs(model.graph)
    return model


def _compute_constant_outputs(graph: onnx.GraphProto) -> None:
    """Segments are made of nodes, so every output needs one."""
    view = GraphView(graph)
    for tensor in [tensor for tensor in graph.initializer if tensor.name in view.outputs]:
        output, tensor.name = tensor.name, view.fresh_name(f"{tensor.name}/value")
        rename_reads(graph, {output: tensor.name})
        graph.node.append(onnx.helper.make_node("Identity", [tensor.name], [output], output))


def _forget_shapes(model: onnx.ModelProto) -> None:
    """Exporters leave shapes that are stale or wrong, and folding would believe them."""
    for graph in nested_graphs(model.graph):
        del graph.value_info[:]
    for value in model.graph.output:
        if value.type.HasField("tensor_type"):
            value.type.tensor_type.ClearField("shape")


def _fold_constants(proto: onnx.ModelProto) -> onnx.ModelProto:
    _forget_shapes(proto)
    model = onnx_ir.from_proto(infer_shapes(proto, data_prop=True))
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
    return node.op_type not in QDQ and not node.op_type.startswith(_RANDOM)
