"""Gives a graph's edges the names that its signature has for them, which are the ones that people know."""

import re
from collections.abc import Mapping

import tensorflow as tf

from service.graphs.tf.edges import tensor_specs
from service.graphs.tf.edits import rename_node
from service.graphs.tf.graphdef import GraphDef, by_name, node_name


def name_edges(
    graph: GraphDef, inputs: Mapping[str, str], outputs: Mapping[str, str]
) -> tuple[list[str], dict[str, str]]:
    """Takes tensors by key. Returns the outputs' new names, and each former name with its new one."""
    specs, aliases, results = tensor_specs(graph), dict[str, str](), list[str]()
    sources = {
        key: graph.node.add(name=f"signature/{index}", op="Identity", input=[tensor])
        for index, (key, tensor) in enumerate(outputs.items())
    }
    for key, tensor in inputs.items():
        if tensor in specs and tensor.endswith(":0") and (name := _legal(key)) != node_name(tensor):
            _vacate(graph, name)
            rename_node(graph, node_name(tensor), name)
            aliases |= {tensor: f"{name}:0"}
    taken = set(map(_legal, inputs))
    for key, node in sources.items():
        name = _legal(key) + "_output" * (_legal(key) in taken)
        node.attr["T"].type = tf.as_dtype(specs[outputs[key]].dtype).as_datatype_enum
        _vacate(graph, name)
        node.name = name
        results.append(f"{name}:0")
        aliases |= {outputs[key]: f"{name}:0"}
    return results, {
        old: new for old, new in aliases.items() if old != new and old not in (*results, *aliases.values())
    }


def _legal(key: str) -> str:
    return re.sub(r"^(?=[^A-Za-z0-9.])", "x", re.sub(r"[^A-Za-z0-9_./-]", "_", key.removesuffix(":0")))


def _vacate(graph: GraphDef, name: str) -> None:
    if name in by_name(graph):
        rename_node(graph, name, f"{name}/inner")
