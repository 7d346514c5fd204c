"""Infers the inputs and outputs of a TensorFlow graph."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping

from service.graphs.tf.blockers import is_known
from service.graphs.tf.graphdef import GraphDef, NodeDef, ancestors, by_name, data_inputs, node_name, subgraph
from service.graphs.tf.runner import load, spec_of
from service.tensors import TensorSpec

_NEVER_OUTPUTS = (
    *("Apply", "Assert", "Assign", "Const", "Exit", "Iterator", "NoOp", "Placeholder", "Print", "Queue"),
    *("ResourceApply", "Restore", "Save", "Switch"),
)
_PIPELINES = ("IteratorGetNext", "QueueDequeue")
_TRAINING_SCOPES = ("gradients", "save", "report_uninitialized_variables")


def tensor_specs(graph: GraphDef) -> dict[str, TensorSpec]:
    """Every tensor. Those behind an operation that TensorFlow lacks are taken to be float32 of any shape."""
    names = {node.name for node in graph.node}
    unknown = [n.name for n in graph.node if not is_known(n.op, graph) or not names >= set(map(node_name, n.input))]
    unloadable = descendants(graph, unknown)
    loaded = load(subgraph(graph, names - unloadable))
    specs = {tensor.name: spec_of(tensor) for op in loaded.get_operations() for tensor in op.outputs}
    guessed = [f"{name}:0" for name in sorted(unloadable)] + [t for node in graph.node for t in data_inputs(node)]
    return specs | {name: TensorSpec(name=name, dtype="float32", shape=None) for name in guessed if name not in specs}


def descendants(graph: GraphDef, names: Iterable[str]) -> set[str]:
    readers = defaultdict(list)
    for node in graph.node:
        for reference in node.input:
            readers[node_name(reference)].append(node.name)
    pending = list(names)
    found = set(pending)
    while pending:
        new = set(readers[pending.pop()]) - found
        found |= new
        pending += new
    return found


def is_source(node: NodeDef) -> bool:
    return bool(node.op.startswith(("Placeholder", *_PIPELINES)))


def infer_outputs(graph: GraphDef, specs: Mapping[str, TensorSpec], fed: Collection[str]) -> list[str]:
    """The results that nothing reads and that depend on what is fed, or else on some placeholder."""
    live = descendants(graph, [*map(node_name, fed), *(node.name for node in graph.node if is_source(node))])
    read = {node_name(r) for node in graph.node if not _is_bookkeeping(node) for r in node.input}
    results = [n for n in graph.node if n.name in live and n.name not in read and not _is_bookkeeping(n)]
    tensors = defaultdict(list)
    for name, spec in specs.items():
        if spec.dtype not in ("resource", "variant"):
            tensors[node_name(name)].append(name)
    return [
        tensor
        for node in results
        if not node.op.startswith(_NEVER_OUTPUTS)
        # The other outputs of these are statistics for training, and the number of the branch taken.
        for tensor in tensors[node.name][: 1 if "BatchNorm" in node.op or node.op == "Merge" else None]
    ]


def _is_bookkeeping(node: NodeDef) -> bool:
    return bool(node.op.endswith("Summary")) or node.name.partition("/")[0] in _TRAINING_SCOPES


def pipeline_inputs(graph: GraphDef, outputs: Collection[str], given: Collection[str]) -> list[str]:
    """Where an input pipeline hands over to the model: at a placeholder that it fills, or else at its own end."""
    nodes, found = by_name(graph), list[str]()
    for node in graph.node:
        if node.op == "PlaceholderWithDefault":
            default = ancestors(graph, node.input, given)
            is_piped = any(nodes[name].op.startswith(_PIPELINES) for name in default)
            if is_piped and not any(
                nodes[name].op == "PlaceholderWithDefault" and name + ":0" in found for name in default
            ):
                found.append(f"{node.name}:0")
    needed = ancestors(graph, outputs, [*given, *found])
    read = dict.fromkeys(tensor for node in graph.node if node.name in needed for tensor in data_inputs(node))
    piped = [
        t for t in read if t not in given and node_name(t) in nodes and nodes[node_name(t)].op.startswith(_PIPELINES)
    ]
    return [tensor for tensor in found if tensor in read and tensor not in given] + sorted(piped)
