"""Reads a GraphDef and finds its way around one."""

import json
from collections.abc import Collection, Iterable, Iterator
from graphlib import CycleError, TopologicalSorter
from typing import Any, TypeVar

from google.protobuf import text_format
from google.protobuf.message import DecodeError
from tensorflow.core.framework.graph_pb2 import GraphDef
from tensorflow.core.framework.node_def_pb2 import NodeDef

from service.errors import OctavoError

__all__ = ["GraphDef", "NodeDef"]
_LAYERS = ("BatchMatMul", "BlockLSTM", "Conv2D", "Conv3D", "DepthwiseConv2d", "Einsum", "LSTMBlockCell", "MatMul")
Message = TypeVar("Message", bound=Any)


def parse(content: bytes) -> GraphDef | None:
    graph = parse_message(content, GraphDef)
    return graph if graph is not None and graph.node and all(node.name and node.op for node in graph.node) else None


def parse_message(content: bytes, kind: type[Message]) -> Message | None:
    """From protobuf's binary form or its text form."""
    try:
        message: Message = kind.FromString(content)
        if message.ListFields():
            return message
    except DecodeError:
        pass
    try:
        message = text_format.Parse(content.decode(json.detect_encoding(content)), kind())
    except (text_format.ParseError, UnicodeError, RecursionError):
        return None
    return message


def node_name(reference: str) -> str:
    """The node behind `name`, `name:1` or the control input `^name`."""
    return reference.removeprefix("^").partition(":")[0]


def tensor_name(reference: str) -> str:
    return reference if ":" in reference else f"{reference}:0"


def data_inputs(node: NodeDef) -> list[str]:
    return [tensor_name(reference) for reference in node.input if not reference.startswith("^")]


def control_inputs(node: NodeDef) -> list[str]:
    return [reference for reference in node.input if reference.startswith("^")]


def by_name(graph: GraphDef) -> dict[str, NodeDef]:
    return {node.name: node for node in graph.node}


def ancestors(graph: GraphDef, tensors: Iterable[str], given: Collection[str] = ()) -> set[str]:
    """The names of the nodes that must run to compute `tensors` when those in `given` are fed."""
    nodes = by_name(graph)
    pending, found = list(tensors), set()
    while pending:
        reference = pending.pop()
        name = node_name(reference)
        if name not in found and name in nodes and tensor_name(reference) not in given:
            found.add(name)
            pending += nodes[name].input
    return found


def in_running_order(graph: GraphDef) -> list[NodeDef]:
    """The edge that closes each loop does not count."""
    nodes = by_name(graph)
    forward = {name for name, node in nodes.items() if not node.op.endswith("NextIteration")}
    sources = {name: [s for s in map(node_name, node.input) if s in forward] for name, node in nodes.items()}
    try:
        return [nodes[name] for name in TopologicalSorter(sources).static_order()]
    except CycleError as error:
        message = f"The node {error.args[1][0]} depends on itself."
        raise OctavoError("invalid_model", message, "Export the graph again.") from error


def subgraph(graph: GraphDef, names: Collection[str]) -> GraphDef:
    """With only the library functions that those nodes call."""
    part = GraphDef(node=[node for node in graph.node if node.name in names], versions=graph.versions)
    functions = {function.signature.name: function for function in graph.library.function}
    pending = list(part.node)
    while pending:
        node = pending.pop()
        called = [node.op, *(f.name for attr in node.attr.values() for f in (attr.func, *attr.list.func))]
        for function in filter(None, (functions.pop(name, None) for name in called)):
            part.library.function.append(function)
            pending += function.node_def
    return part


def pruned(graph: GraphDef, outputs: Iterable[str]) -> GraphDef:
    return subgraph(graph, ancestors(graph, outputs))


def every_node(graph: GraphDef) -> Iterator[NodeDef]:
    """Those in library functions too."""
    yield from graph.node
    for function in graph.library.function:
        yield from function.node_def


def has_layers(graph: GraphDef) -> bool:
    return any(node.op.startswith(_LAYERS) for node in every_node(graph))
