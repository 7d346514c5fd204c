"""Reads a GraphDef and finds its way around one."""

from collections.abc import Collection, Iterable

from google.protobuf.message import DecodeError
from tensorflow.core.framework.graph_pb2 import GraphDef
from tensorflow.core.framework.node_def_pb2 import NodeDef

__all__ = ["GraphDef", "NodeDef"]


def parse(content: bytes) -> GraphDef | None:
    try:
        graph = GraphDef.FromString(content)
    except DecodeError:
        return None
    return graph if graph.node and all(node.name and node.op for node in graph.node) else None


def node_name(reference: str) -> str:
    """The node behind `name`, `name:1` or the control input `^name`."""
    return reference.removeprefix("^").partition(":")[0]


def tensor_name(reference: str) -> str:
    return reference if ":" in reference else f"{reference}:0"


def data_inputs(node: NodeDef) -> list[str]:
    return [tensor_name(reference) for reference in node.input if not reference.startswith("^")]


def ancestors(graph: GraphDef, tensors: Iterable[str], given: Collection[str] = ()) -> set[str]:
    """The names of the nodes that must run to compute `tensors` when those in `given` are fed."""
    nodes = {node.name: node for node in graph.node}
    pending, found = list(tensors), set()
    while pending:
        reference = pending.pop()
        name = node_name(reference)
        if name not in found and tensor_name(reference) not in given:
            found.add(name)
            pending += nodes[name].input
    return found


def subgraph(graph: GraphDef, names: Collection[str]) -> GraphDef:
    nodes = [node for node in graph.node if node.name in names]
    return GraphDef(node=nodes, library=graph.library, versions=graph.versions)
