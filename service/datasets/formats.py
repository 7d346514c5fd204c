"""Tells a dataset's format from its content, and opens it."""

from collections.abc import Sequence
from pathlib import Path

from service.datasets.array_dataset import ArrayDataset
from service.datasets.dataset import Dataset
from service.datasets.stored_array import open_npy, open_npz
from service.errors import OctavoError
from service.tensors import TensorSpec


def open_dataset(path: Path, filename: str, inputs: Sequence[TensorSpec], scratch: Path) -> Dataset:
    """`filename` is what the user calls the file. What has to be unpacked goes to `scratch`."""
    head = b""
    if path.is_file():
        with path.open("rb") as file:
            head = file.read(6)
    if head == b"\x93NUMPY":
        return ArrayDataset([open_npy(path, Path(filename).stem, scratch)], inputs)
    if head.startswith(b"PK") and (arrays := open_npz(path, filename, scratch)):
        return ArrayDataset(arrays, inputs)
    hint = "Save the samples with np.savez(PATH, INPUT_NAME=array) or np.save(PATH, array)."
    raise OctavoError("invalid_dataset", f"{filename} is not an .npz or .npy file with arrays in it.", hint)
