"""TensorRT's calibration cache: a header, then `name: hex` with the float32 bits of each scale."""

import struct
from collections.abc import Mapping

from calibrators.scales import scale_for

# TensorRT 10.3, as in JetPack 6.
HEADER = "TRT-100300-EntropyCalibration2"


def format_cache(ranges: Mapping[str, float]) -> bytes:
    lines = [
        f"{name}: {struct.pack('>f', scale_for(largest)).hex()}"
        for name, largest in ranges.items()
        if "\n" not in name  # the format cannot hold such a name; its tensor falls back to float
    ]
    return "\n".join([HEADER, *lines, ""]).encode()
