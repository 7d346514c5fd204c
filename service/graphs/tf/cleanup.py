"""Removes from a GraphDef what only mattered while it was trained or debugged."""

from service.graphs.tf.graphdef import GraphDef, NodeDef, data_inputs, node_name

_PASS_THROUGH = ("CheckNumerics", "CheckNumericsV2", "EnsureShape", "PreventGradient", "Print", "StopGradient")
_FLOW = ("Switch", "Merge", "Enter")


def unpin(graph: GraphDef) -> None:
    """Forgets the devices of the machine that saved the graph."""
    bodies = [node for function in graph.library.function for node in function.node_def]
    for node in (*graph.node, *bodies):
        node.device = ""
        node.attr.pop("_class", None)


def drop_checks(graph: GraphDef) -> None:
    """Makes checks into Identity nodes, and cuts the control edges that keep asserts alive."""
    nodes = {node.name: node for node in graph.node}
    has_flow = any(node.op in _FLOW for node in graph.node)

    def is_pivot(node: NodeDef) -> bool:
        """Control edges from these are what puts a node inside a loop or a branch."""
        return node.op in _FLOW or (node.op == "Identity" and nodes[node_name(node.input[0])].op in _FLOW)

    for node in graph.node:
        data = [reference for reference in node.input if not reference.startswith("^")]
        control = node.input[len(data) :]
        if data_inputs(node) or not has_flow:
            control = [reference for reference in control if is_pivot(nodes[node_name(reference)])]
        if node.op in _PASS_THROUGH:
            node.op, data = "Identity", data[:1]
            for key in set(node.attr) - {"T"}:
                del node.attr[key]
        node.input[:] = data + control
