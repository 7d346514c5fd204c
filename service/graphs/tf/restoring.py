"""Makes sure that a SavedModel's restore reads only the checkpoint that it is given."""

from collections.abc import Iterable, Mapping
from typing import Any

from service.graphs.tf.graphdef import GraphDef

RESTORES = ("RestoreV2", "RestoreSlice", "Restore")
_CALLS = ("PartitionedCall", "StatefulPartitionedCall")
_DEEPEST_CALL = 8


def reads_only(graph: GraphDef, path_node: str) -> bool:
    """`path_node` is fed the checkpoint's path."""
    return _is_confined(graph.node, {path_node}, {f.signature.name: f for f in graph.library.function}, 0)


def _is_confined(nodes: Iterable[Any], paths: set[str], functions: Mapping[str, Any], depth: int) -> bool:
    sources = {node.name: node.input[0].partition(":")[0] for node in nodes if node.op == "Identity" and node.input}

    def is_path(tensor: str) -> bool:
        name = tensor.partition(":")[0]
        seen = set()
        while name not in paths and name in sources and name not in seen:
            seen.add(name)
            name = sources[name]
        return name in paths

    for node in nodes:
        if node.op in RESTORES and not (node.input and is_path(node.input[0])):
            return False
        called = [node.op, *(f.name for attr in node.attr.values() for f in (attr.func, *attr.list.func))]
        for function in (functions[name] for name in called if name in functions):
            is_plain_call = node.op in _CALLS or node.op in functions
            arguments = zip(function.signature.input_arg, node.input if is_plain_call else (), strict=False)
            given = {argument.name for argument, tensor in arguments if is_path(tensor)}
            if depth > _DEEPEST_CALL or not _is_confined(function.node_def, given, functions, depth + 1):
                return False
    return True
