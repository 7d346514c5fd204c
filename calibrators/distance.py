"""How far one tensor's values are from another's, summed over any number of batches."""

import math

import numpy as np

from calibrators.arrays import Array

# Stands in for infinity, which JSON lacks. Float32 itself resolves about 150 dB.
EXACT_DB = 300.0


class Distance:
    def __init__(self) -> None:
        self._signal = self._noise = 0.0
        self._elements = self._unequal = 0
        self.largest_error = 0.0
        self.fault: str | None = None
        """A difference that no tolerance excuses."""

    def add(self, reference: Array, result: Array) -> None:
        if reference.shape != result.shape:
            self.fault = f"has shape {list(result.shape)} instead of {list(reference.shape)}"
            return
        if reference.dtype == object:  # strings
            reference, result = np.ones(reference.shape), np.asarray(_as_bytes(reference) == _as_bytes(result))
        expected, actual = reference.astype(np.float64).ravel(), result.astype(np.float64).ravel()
        finite = np.isfinite(expected) & np.isfinite(actual)
        if not np.array_equal(expected[~finite], actual[~finite], equal_nan=True):
            self.fault = "differs in where it holds NaN or infinity"
        expected = expected[finite]
        error = expected - actual[finite]
        self._signal += float(np.square(expected).sum())
        self._noise += float(np.square(error).sum())
        self._elements += error.size
        self._unequal += int(np.count_nonzero(error))
        self.largest_error = max(self.largest_error, float(np.abs(error).max(initial=0)))

    @property
    def sqnr_db(self) -> float:
        """The ratio of signal to error; each 6 dB is one more correct bit."""
        if self._noise == 0:
            return -EXACT_DB if self.fault else EXACT_DB
        if self._signal == 0:
            return -EXACT_DB
        return min(10 * math.log10(self._signal / self._noise), EXACT_DB)

    @property
    def unequal_share(self) -> float:
        return self._unequal / max(self._elements, 1)


def _as_bytes(strings: Array) -> Array:
    return np.array([text.encode() if isinstance(text, str) else text for text in strings.flat], object).reshape(
        strings.shape
    )
