"""A histogram of magnitudes that needs one pass and no range in advance."""

import mmap
from collections.abc import Callable
from typing import Any

import numba
import numpy as np

from calibrators.arrays import Array

# A bin is the top of a float32's bit pattern: its 8 exponent bits and 11 bits of mantissa.
_DROPPED_BITS = 12
_BINS = 1 << (31 - _DROPPED_BITS)
_INFINITY_BIN = 0x7F800000 >> _DROPPED_BITS
# Zeros are dealt over the lowest bins, since a run of increments to one counter stalls the CPU.
_ZERO_BINS = 16


def _compiled(function: Callable[..., Any]) -> Any:
    try:
        return numba.njit(nogil=True, cache=True)(function)
    except RuntimeError:  # nowhere to write the cache
        return numba.njit(nogil=True)(function)


@_compiled
def _count(patterns: Array, counts: Array) -> int:
    largest = 0
    for index in range(patterns.size):
        magnitude = patterns[index] & 0x7FFFFFFF
        largest = max(largest, magnitude)
        counts[np.uint64(max(magnitude >> _DROPPED_BITS, index & (_ZERO_BINS - 1)))] += 1
    return largest


def _as_float(patterns: Array) -> Array:
    return patterns.astype(np.uint32).view(np.float32).astype(np.float64)


class Histogram:
    """Counts |x|. The result does not depend on the order of the values or on how they are batched."""

    def __init__(self) -> None:
        # 4 MiB of address space, of which only the exponents that occur are ever backed by memory.
        self._counts = np.frombuffer(_zeroed_pages(_BINS * 8), np.int64)
        self._largest_pattern = 0

    def add(self, values: Array) -> None:
        patterns = np.ascontiguousarray(values, np.float32).reshape(-1).view(np.uint32)
        self._largest_pattern = max(self._largest_pattern, _count(patterns, self._counts))

    @property
    def finite(self) -> bool:
        return self._largest_pattern >> _DROPPED_BITS < _INFINITY_BIN

    @property
    def largest(self) -> float:
        """The largest magnitude seen, exactly. Denormal numbers count as zero."""
        if self._largest_pattern < 1 << 23:
            return 0.0
        return float(np.uint32(self._largest_pattern).view(np.float32))

    def count_below(self, thresholds: Array) -> Array:
        """How many magnitudes lie under each threshold, taking each bin as evenly filled."""
        top = self._largest_pattern >> _DROPPED_BITS
        # Thresholds of interest lie within 32 octaves of the largest value.
        bottom = max(top - (32 << 11), _ZERO_BINS)
        edges = _as_float(np.arange(bottom, top + 2) << _DROPPED_BITS)
        edges[-1] = _as_float(np.array(self._largest_pattern + 1))
        totals = self._counts[:bottom].sum() + np.append(0, np.cumsum(self._counts[bottom : top + 1]))
        return np.asarray(np.interp(thresholds, np.append(0, edges), np.append(0, totals)))

    def linear(self, bins: int) -> Array:
        """The counts in equal bins from 0 to the largest magnitude."""
        edges = np.linspace(0, self.largest, bins + 1)
        edges[-1] = np.inf
        return np.diff(self.count_below(edges))

    def share_above(self, threshold: float) -> float:
        if threshold >= self.largest:
            return 0.0
        below, total = self.count_below(np.array([threshold, np.inf]))
        return float(1 - below / total)


def _zeroed_pages(size: int) -> mmap.mmap:
    # Not np.zeros: NumPy asks for huge pages at this size, and those are backed whole.
    return mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE)
