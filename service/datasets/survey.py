"""One pass over a dataset: every sample is checked, fingerprinted and summarized."""

import hashlib
import math
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np

from calibrators.arrays import Array
from service.datasets.dataset import Dataset

# With fewer distinct samples, a quarter is too few to judge by and too many to lose.
FEWEST_TO_SPLIT = 16


@dataclass
class InputSummary:
    low: float = math.inf
    high: float = -math.inf
    count: int = 0
    total: float = 0.0
    squares: float = 0.0
    shapes: Counter[tuple[int, ...]] = field(default_factory=Counter)

    def add(self, values: Array) -> None:
        self.shapes[values.shape] += 1
        if values.size and values.dtype.kind in "biuf":
            self.low, self.high = min(self.low, float(values.min())), max(self.high, float(values.max()))
            self.count += values.size
            self.total += float(values.sum(dtype=np.float64))
            self.squares += float(np.square(values, dtype=np.float64).sum())

    @property
    def mean(self) -> float:
        return self.total / max(self.count, 1)

    @property
    def deviation(self) -> float:
        return math.sqrt(max(self.squares / max(self.count, 1) - self.mean**2, 0))


@dataclass
class Survey:
    digests: list[bytes]
    inputs: dict[str, InputSummary]

    def held_out(self) -> list[int]:
        """A quarter of the samples, picked by content: order plays no part, and copies stay together."""
        distinct = sorted(set(self.digests))
        chosen = set(distinct[: len(distinct) // 4]) if len(distinct) >= FEWEST_TO_SPLIT else set()
        return [index for index, digest in enumerate(self.digests) if digest in chosen]


def survey(dataset: Dataset, on_sample: Callable[[], None] = lambda: None) -> Survey:
    result = Survey([], {spec.name: InputSummary() for spec in dataset.inputs})
    for index in range(len(dataset)):
        digest = hashlib.sha256()
        for name, values in dataset.sample(index).items():
            digest.update(b"".join(values.flat) if values.dtype == object else values.tobytes())
            result.inputs[name].add(values)
        result.digests.append(digest.digest()[:16])
        on_sample()
    return result
