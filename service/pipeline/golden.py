"""golden.npz: a few feeds with their answers, for checking an engine where there is no dataset."""

from pathlib import Path

import numpy as np

from calibrators.arrays import Array, Feed

GOLDEN = "golden.npz"
_MOST_SAMPLES = 64
_MOST_BYTES = 16 << 20


class Golden:
    """Arrays are named `<feed>/input/<tensor>`, `<feed>/float/<tensor>` and `<feed>/simulated/<tensor>`."""

    def __init__(self) -> None:
        self._arrays: dict[str, Array] = {}
        self._feeds = self._samples = self._bytes = 0

    def offer(self, samples: int, feed: Feed, reference: Feed, simulated: Feed) -> None:
        """Keeps the first feed, and later ones while there is room."""
        parts = {"input": feed, "float": reference, "simulated": simulated}
        arrays = {f"{self._feeds}/{part}/{n}": value for part, named in parts.items() for n, value in named.items()}
        arrays = {key: np.array(v.tolist()) if v.dtype == object else v for key, v in arrays.items()}  # no pickles
        size = sum(value.nbytes for value in arrays.values())
        if self._feeds and (self._samples + samples > _MOST_SAMPLES or self._bytes + size > _MOST_BYTES):
            return
        self._arrays |= arrays
        self._feeds += 1
        self._samples += samples
        self._bytes += size

    def save(self, path: Path) -> None:
        np.savez(path, allow_pickle=False, **self._arrays)
