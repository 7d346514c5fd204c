"""Infers the inputs and outputs of a TensorFlow graph."""

import tensorflow as tf

from service.tensors import TensorSpec

_NEVER_OUTPUTS = ("Apply", "Assert", "Assign", "Placeholder", "Print", "ResourceApply", "Save", "Switch")


def spec_of(tensor: tf.Tensor) -> TensorSpec:
    shape = None if tensor.shape.rank is None else tensor.shape.as_list()
    return TensorSpec(name=tensor.name, dtype=tensor.dtype.base_dtype.name, shape=shape)


def infer_outputs(graph: tf.Graph) -> list[str]:
    """The results that nothing reads and that depend on some placeholder."""
    operations = graph.get_operations()
    fed = [op for op in operations if op.type.startswith("Placeholder")]
    live = set(fed)
    while fed:
        readers = {reader for tensor in fed.pop().outputs for reader in tensor.consumers()} - live
        live |= readers
        fed += readers
    awaited = {control for op in operations for control in op.control_inputs}
    return [
        tensor.name
        for op in operations
        if op in live and op not in awaited and _is_result(op)
        # A batch norm's other outputs are statistics for training.
        for tensor in (op.outputs[:1] if "BatchNorm" in op.type else op.outputs)
    ]


def _is_result(op: tf.Operation) -> bool:
    is_unread = not any(tensor.consumers() for tensor in op.outputs)
    return is_unread and not op.type.startswith(_NEVER_OUTPUTS) and not op.type.endswith("Summary")
