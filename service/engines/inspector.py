"""Reads each layer's precision from the JSON of TensorRT's engine inspector, in which any key may be missing."""

import json
import re
from typing import Any

from service.engines.checks import EngineLayer, LayerPrecision

_NOT_COMPUTING = ("constant", "noop", "reformat", "shape_call", "signal", "wait")
_PRECISIONS: dict[LayerPrecision, str] = {
    "int8": r"(?<!u)int8",
    "fp16": r"(?<!b)(half|fp16|float16)",
    "fp32": r"\b(float|fp32|float32)\b",
}


def read_layers(information: str) -> list[EngineLayer]:
    """Those that compute. A layer's precision is that of its first input."""
    try:
        layers = json.loads(information)["Layers"]
    except (ValueError, KeyError, TypeError):
        return []
    described = (layer if isinstance(layer, dict) else {"Name": layer} for layer in layers)
    return [
        EngineLayer(name=str(layer.get("Name", "")), type=str(layer.get("LayerType", "")), precision=_precision(layer))
        for layer in described
        if str(layer.get("LayerType", "")).lower() not in _NOT_COMPUTING
    ]


def _precision(layer: dict[str, Any]) -> LayerPrecision:
    first: dict[str, Any] = next(iter(layer.get("Inputs") or []), {})
    if not (text := str(first.get("Datatype") or first.get("Format/Datatype") or "")):
        return "unknown"
    return next((name for name, pattern in _PRECISIONS.items() if re.search(pattern, text, re.IGNORECASE)), "other")
