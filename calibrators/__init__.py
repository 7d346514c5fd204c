"""Octavo's numerics: arrays and ONNX graphs in, arrays and ONNX graphs out.

`quantize`, `Result`, `Budget` and `Finding` are public. The modules are not.
"""

import importlib
from typing import TYPE_CHECKING, Any

from calibrators.findings import Budget, Finding

if TYPE_CHECKING:
    from calibrators.api import Result, quantize

__all__ = ["Budget", "Finding", "Result", "quantize"]


def __getattr__(name: str) -> Any:
    # Late, so that importing the light modules does not load ONNX Runtime.
    if name in __all__:
        return getattr(importlib.import_module("calibrators.api"), name)
    raise AttributeError(f"module 'calibrators' has no attribute {name!r}")
