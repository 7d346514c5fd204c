"""Octavo beside NVIDIA Model Optimizer and ONNX Runtime's quantizer. `make benchmark` runs it.

Each run is a whole process. Finished ones are kept in the work folder, so delete that to measure anew.
"""

import argparse
import json
import os
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import onnx
import plot
import scoring

HERE = Path(__file__).parent
CASES = ("mobilenet", "resnet18", "resnet50", "distilbert", "vit")
AUTO = {"calibration": {"method": "auto"}, "accuracy": {"mode": "report"}}
PLAIN = {"calibration": {"correct": False}, "accuracy": {"mode": "off"}}
OCTAVO = {"octavo auto": AUTO, "octavo default": {}, "octavo plain": PLAIN, "octavo plain, 10x": PLAIN}
PEERS = ("modelopt entropy", "modelopt max", "onnxruntime MinMax")
SPEED = ("octavo plain", "octavo default", "octavo plain, 10x")


def timed(command, log):
    """Seconds, and the peak memory in GB of the largest process."""
    started = time.monotonic()
    with log.open("w") as file, subprocess.Popen(list(map(str, command)), stdout=file, stderr=file) as process:
        _, status, usage = os.wait4(process.pid, 0)
    if status:
        raise RuntimeError(f"it failed; see {log}")
    return {"seconds": round(time.monotonic() - started, 1), "gigabytes": round(usage.ru_maxrss / 1e6, 2)}


def make_case(name, folder, corpus, peer_python):
    if not (folder / "model.onnx").exists():
        timed([peer_python, HERE / "cases.py", name, corpus, folder], folder.with_suffix(".log"))
    if name == "mobilenet" and not (folder / "model.onnx").exists():
        edges = ["--inputs", "input:0", "--outputs", "MobilenetV1/Predictions/Reshape_1:0", "--opset", "17"]
        source = ["--graphdef", corpus / "frozen/mobilenet_v1_025.pb", "--output", folder / "model.onnx"]
        timed([sys.executable, "-m", "tf2onnx.convert", *source, *edges], folder.with_suffix(".log"))


def measure(tool, case, peer_python):
    out, data = case / tool.replace(", ", "-").replace(" ", "-"), case / "calibration.npz"
    if tool.endswith("10x"):
        np.savez(
            data := case / "tenfold.npz",
            **{k: np.concatenate([v] * 10) for k, v in np.load(case / "calibration.npz").items()},
        )
    if tool in OCTAVO:
        command = [sys.executable, "-m", "service.cli", "convert", case / "model.onnx", data, "--out", out]
        found = timed([*command, "--options", json.dumps(OCTAVO[tool])], out.with_suffix(".log"))
    else:
        out.mkdir(exist_ok=True)
        found = timed(
            [peer_python, HERE / "peers.py", *tool.split(), case, out / "model.onnx"], out.with_suffix(".log")
        )
    return found if tool.endswith("10x") else found | scoring.score(case, onnx.load(out / "model.onnx"))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--corpus", type=Path, default=os.environ.get("OCTAVO_CORPUS"), required="OCTAVO_CORPUS" not in os.environ
    )
    parser.add_argument("--work", type=Path, default=Path("build/benchmarks"))
    parser.add_argument("--peer-python", type=Path, required=True)
    parser.add_argument("--cases", nargs="+", choices=CASES, default=CASES)
    parser.add_argument("--tools", nargs="+", choices=[*OCTAVO, *PEERS])
    arguments = parser.parse_args()
    arguments.work.mkdir(parents=True, exist_ok=True)
    for name in arguments.cases:
        make_case(name, case := arguments.work / name, arguments.corpus, arguments.peer_python)
        for tool in arguments.tools or ("octavo auto", *PEERS, *(SPEED if name == "resnet18" else ())):
            if not (result := case / f"{tool}.json").exists():
                print(f"{name}: {tool}", file=sys.stderr)
                try:
                    result.write_text(json.dumps(measure(tool, case, arguments.peer_python)))
                except RuntimeError as error:
                    print(f"  {error}", file=sys.stderr)

    files = [(name, tool, arguments.work / name / f"{tool}.json") for name in CASES for tool in (*OCTAVO, *PEERS)]
    results = {(name, tool): json.loads(path.read_text()) for name, tool, path in files if path.exists()}
    columns = ("kl", "top1", "top1_float", "int8_share", "seconds", "gigabytes")
    print("| case | tool | " + " | ".join(columns) + " |\n" + "|---" * (len(columns) + 2) + "|")
    for (name, tool), found in results.items():
        print(f"| {name} | {tool} | " + " | ".join(f"{found[c]:.3g}" if c in found else "" for c in columns) + " |")
    shown = {key: found["kl"] for key, found in results.items() if key[1] in ("octavo auto", *PEERS)}
    (arguments.work / "kl.svg").write_text(plot.dots(shown))


if __name__ == "__main__":
    main()
