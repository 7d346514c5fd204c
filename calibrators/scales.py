"""From ranges to TensorRT's symmetric INT8 scales."""

from collections.abc import Mapping

import numpy as np

from calibrators.arrays import Array
from calibrators.entropy import entropy_range
from calibrators.histogram import Histogram

INT8_MAX = 127
# The product of an activation's scale and a weight's must still be a normal float32.
_SMALLEST_SCALE = 2.0**-60
# Only masks, such as attention's lowest float32, get this large. No 8-bit range serves them.
_LARGEST_RANGE = 1e30


def activation_ranges(histograms: Mapping[str, Histogram]) -> dict[str, float]:
    """The range of each tensor that INT8 can hold. One that was always zero gets a range of 1."""
    return {
        name: entropy_range(histogram) or 1.0
        for name, histogram in histograms.items()
        if histogram.finite and histogram.largest < _LARGEST_RANGE
    }


def scale_for(largest: float | Array) -> Array:
    return np.asarray(np.maximum(np.asarray(largest, np.float64) / INT8_MAX, _SMALLEST_SCALE), np.float32)


def weight_scale(weight: Array, axis: int | None) -> Array:
    """One scale per index of `axis`, or a single one."""
    others = tuple(a for a in range(weight.ndim) if a != axis)
    return scale_for(np.abs(weight).max(axis=others, initial=0))
