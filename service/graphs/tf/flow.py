"""TensorFlow 1's loops and branches, which are spelled as Enter, Switch, Merge and Exit nodes."""

from collections.abc import Collection

from service.graphs.tf.edits import become, become_identity
from service.graphs.tf.graphdef import GraphDef, NodeDef, by_name, data_inputs, in_running_order, node_name, tensor_name


def is_branch(node: NodeDef, nodes: dict[str, NodeDef]) -> bool:
    """Whether a Switch or a Merge belongs to a conditional, and not to a loop."""
    sources = [nodes[name].op for name in map(node_name, node.input) if name in nodes]
    return node.op in ("Switch", "RefSwitch", "Merge") and not {"LoopCond", "NextIteration"} & set(sources)


def depths(graph: GraphDef) -> dict[str, int]:
    """How many loops and branches each node's results lie within."""
    nodes, depth = by_name(graph), dict[str, int]()
    for node in in_running_order(graph):
        outer = max((depth.get(node_name(reference), 0) for reference in node.input), default=0)
        step = {"Enter": 1, "Exit": -1}.get(node.op, 0)
        if is_branch(node, nodes):
            step = -1 if node.op == "Merge" else 1
        depth[node.name] = max(outer + step, 0)
    return depth


def take_branches(graph: GraphDef, taken: dict[str, bool]) -> None:
    """Rewires the named Switch nodes to one side, which leaves the other side for pruning."""
    dead = {f"{name}:{int(not side)}" for name, side in taken.items()}
    dead_nodes: set[str] = set()
    nodes = by_name(graph)
    for node in in_running_order(graph):
        live = [r for r in node.input if tensor_name(r) not in dead and node_name(r) not in dead_nodes]
        if len(live) < len(node.input):
            live_data = [reference for reference in live if not reference.startswith("^")]
            if not (node.op == "Merge" and is_branch(node, nodes) and live_data):
                dead_nodes.add(node.name)
            elif len(live_data) == 1:
                become(node, "Identity", live)
            else:
                node.input[:], node.attr["N"].i = live, len(live_data)
    for node in graph.node:
        node.input[:] = [node_name(r) if node_name(r) in taken and not r.startswith("^") else r for r in node.input]
    for name in taken:
        become_identity(nodes[name], nodes[name].input[0])


def lift(graph: GraphDef, depth: dict[str, int], cut: Collection[str]) -> None:
    """Frees what lies behind inputs that were cut inside a loop or a branch, so that it runs on its own."""
    level = max((depth.get(node_name(tensor), 0) for tensor in cut), default=0)
    nodes = by_name(graph)
    gates = [n for n in graph.node if (n.op == "Enter" or (n.op == "Switch" and is_branch(n, nodes)))]
    passing = {node.name for node in gates if 0 < depth.get(node.name, 0) <= level}
    for node in graph.node:
        if 0 < depth.get(node.name, 0) <= level:
            node.input[:] = [node_name(r) if node_name(r) in passing else r for r in data_inputs(node)]
    for name in passing:
        become(nodes[name], "Identity", nodes[name].input[:1])
