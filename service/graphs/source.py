"""What the graph stage needs from a user's model, whatever its format."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Protocol

import onnx

from calibrators.arrays import Array, Feed
from service.tensors import TensorSpec

# Per-channel Q/DQ needs 13, and TensorRT 8 reads nothing past 17.
OPSET = 17


@dataclass(frozen=True)
class Edges:
    """The tensors that the user named. Whatever is left empty is inferred."""

    inputs: Sequence[str] = field(default_factory=list)
    outputs: Sequence[str] = field(default_factory=list)


class Source(Protocol):
    format: str
    inputs: list[TensorSpec]
    outputs: list[str]

    def run(self, feed: Feed) -> dict[str, Array]:
        """The original's own answer, from its own runtime."""

    def to_onnx(self, inputs: Sequence[TensorSpec]) -> onnx.ModelProto:
        """The same computation in ONNX, with the input shapes as they were settled."""
