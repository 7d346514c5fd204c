"""The types in which values travel."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from numpy.typing import NDArray

Array = NDArray[Any]
Feed = Mapping[str, Array]
Runner = Callable[[Feed], dict[str, Array]]


@dataclass(frozen=True)
class Batch:
    feed: dict[str, Array]
    first: int
    """The index of its first sample."""
    samples: int
    size: int
    """More than `samples` where real samples were repeated to fill a model's fixed batch."""
    labels: Array | None

    def real_rows(self, output: Array) -> Array:
        return output[: self.samples] if output.shape[:1] == (self.size,) else output
