"""Finds the operations that keep a TensorFlow graph from being run, or from being safe to run."""

from collections import defaultdict
from collections.abc import Collection

from tensorflow.python.framework import op_def_registry

from service.errors import Blockers, listing
from service.graphs.tf.graphdef import GraphDef, every_node

VARIABLES = ("Variable", "VariableV2", "VarHandleOp")
_CUT_IT_OFF = "Name the tensors after it in the option inputs, or those before it in outputs."
# Operations that TensorFlow calls stateful, and that touch nothing outside one run of the graph.
_HARMLESS_STATE = (
    *("Assert", "Assign", "Case", "CheckNumerics", "CudnnRNN", "If", "Multinomial", "Random", "ReadVariableOp"),
    *("ResourceGather", "Stack", "StatefulPartitionedCall", "TensorArray", "TruncatedNormal", "While"),
    *("DisableCopyOnRead", "VarIsInitializedOp", "IsVariableInitialized"),
)
_STATELESS_DANGERS = ("ReadFile", "MatchingFiles", "ImmutableConst", "PyFunc", "Vocab", "Dataset", "Debug", "Xla")


def is_known(op: str, graph: GraphDef) -> bool:
    return op_def_registry.get(op) is not None or any(f.signature.name == op for f in graph.library.function)


def is_stateful(op: str) -> bool:
    definition = op_def_registry.get(op)
    return definition is None or bool(definition.is_stateful)


def find_blockers(graph: GraphDef, blockers: Blockers, allowed: Collection[str] = ()) -> None:
    """Looks at every node, so prune the graph first."""
    found = defaultdict(list)
    for node in every_node(graph):
        if node.op not in allowed:
            found[node.op].append(node.name)
    if variables := [name for op in VARIABLES for name in found.pop(op, [])]:
        message = f"The graph is not frozen: it has no values for the variables {listing(variables)}."
        hint = "Freeze it with tf.compat.v1.graph_util.convert_variables_to_constants, or send a SavedModel."
        blockers.add("invalid_model", message, hint)
    for op, names in found.items():
        where = f"{op} (at {listing(names, 3)})"
        if not is_known(op, graph):
            hint = "Send the graph as it was before TF-TRT." if op == "TRTEngineOp" else _CUT_IT_OFF
            blockers.add("unsupported_model", f"{where} is not one of TensorFlow's built-in operations.", hint)
        elif op == "TRTEngineOp":
            blockers.add("unsupported_model", f"{where} is an engine.", "Send the graph as it was before TF-TRT.")
        elif op_def_registry.get(op) is not None and _reaches_outside(op):
            message = f"{where} reads files, runs code or keeps state between runs, so Octavo does not run it."
            blockers.add("unsupported_model", message, _CUT_IT_OFF)


def _reaches_outside(op: str) -> bool:
    return any(word in op for word in _STATELESS_DANGERS) or (is_stateful(op) and not op.startswith(_HARMLESS_STATE))
