"""Runs one quantizer on one case, as a whole process."""

import json
import os
import subprocess
import sys
import time
from pathlib import Path

HERE = Path(__file__).parent
OCTAVO = {
    "octavo auto": {"calibration": {"method": "auto"}, "accuracy": {"mode": "report"}},
    "octavo default": {},
    "octavo plain": {"calibration": {"correct": False}, "accuracy": {"mode": "off"}},
}
PEERS = ("modelopt entropy", "modelopt max", "onnxruntime MinMax")


def timed(command, log):
    """Seconds, and the peak memory in GB of the largest process."""
    started = time.monotonic()
    with log.open("w") as file, subprocess.Popen(list(map(str, command)), stdout=file, stderr=file) as process:
        _, status, usage = os.wait4(process.pid, 0)
    if status:
        raise RuntimeError(f"it failed; see {log}")
    return {"seconds": round(time.monotonic() - started, 1), "gigabytes": round(usage.ru_maxrss / 1e6, 2)}


def result_of(tool, case):
    return case / tool.replace(" ", "-") / "model.onnx"


def quantize(tool, case, peer_python, data="calibration.npz"):
    out = result_of(tool, case).parent
    if tool in OCTAVO:
        command = [sys.executable, "-m", "service.cli", "convert", case / "model.onnx", case / data, "--out", out]
        return timed([*command, "--options", json.dumps(OCTAVO[tool])], out.with_suffix(".log"))
    out.mkdir(exist_ok=True)
    return timed([peer_python, HERE / "peers.py", *tool.split(), case, out / "model.onnx"], out.with_suffix(".log"))
