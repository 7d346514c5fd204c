"""The versions of the libraries that took part in a job."""

import contextlib
import platform
import sys
from importlib import metadata

# Each module, and the distributions that may have installed it.
_LIBRARIES = {
    "service": ("octavo",),
    "google.protobuf": ("protobuf",),
    "h5py": ("h5py",),
    "keras": ("keras",),
    "networkx": ("networkx",),
    "numba": ("numba",),
    "numpy": ("numpy",),
    "onnx": ("onnx",),
    "onnx_ir": ("onnx-ir",),
    "onnxruntime": ("onnxruntime", "onnxruntime-gpu"),
    "onnxscript": ("onnxscript",),
    "PIL": ("pillow",),
    "tensorflow": ("tensorflow", "tensorflow-cpu"),
    "cuda.bindings": ("cuda-bindings",),
    "pycuda": ("pycuda",),
    "tensorrt_rtx": ("tensorrt-rtx",),
    "tf2onnx": ("tf2onnx",),
}


def loaded_software() -> dict[str, str]:
    """Those that this process has imported."""
    versions = {"python": platform.python_version()}
    for module, distributions in _LIBRARIES.items():
        for distribution in distributions if module in sys.modules else ():
            with contextlib.suppress(metadata.PackageNotFoundError):
                versions[distributions[0]] = metadata.version(distribution)
    if "tensorrt" in sys.modules:  # JetPack installs it without pip
        versions["tensorrt"] = sys.modules["tensorrt"].__version__
    return versions
