"""Counts the multiply-adds of a layer."""

from collections.abc import Sequence
from math import prod

from onnx import NodeProto

from calibrators.graph_view import attribute

WEIGHTED = ("Conv", "ConvTranspose", "Gemm", "MatMul")
RECURRENT = ("GRU", "LSTM", "RNN")
COUNTED = (*WEIGHTED, *RECURRENT, "Einsum")


def multiply_adds(node: NodeProto, inputs: Sequence[Sequence[int]], output: Sequence[int]) -> int:
    """For a node in COUNTED, given the shapes of its inputs and of its first output."""
    if node.op_type == "Conv":
        return prod(output) * prod(inputs[1][1:])
    if node.op_type == "ConvTranspose":
        return prod(inputs[0]) * prod(inputs[1][1:])
    if node.op_type in RECURRENT:
        return prod(inputs[0][:2]) * (prod(inputs[1]) + prod(inputs[2]))
    if node.op_type == "Einsum":
        return prod(output) * _summed_length(attribute(node, "equation").decode(), inputs)
    return prod(output) * inputs[0][0 if attribute(node, "transA", 0) else -1]


def _summed_length(equation: str, inputs: Sequence[Sequence[int]]) -> int:
    operands, arrow, result = equation.replace(" ", "").partition("->")
    lengths: dict[str, int] = {}
    for term, shape in zip(operands.split(","), inputs, strict=True):
        leading, _, trailing = term.partition("...")
        lengths |= dict(zip(leading, shape, strict=False))
        lengths |= dict(zip(reversed(trailing), reversed(shape), strict=False))
    summed = [i for i in lengths if (i not in result if arrow else operands.count(i) > 1)]
    return prod(lengths[index] for index in summed)
