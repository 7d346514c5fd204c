"""Octavo beside NVIDIA Model Optimizer and ONNX Runtime's quantizer. `make benchmark` runs it.

Each run is a whole process. Finished ones are kept in the work folder, so delete that to measure anew.
"""

import argparse
import json
import os
import sys
from pathlib import Path

import onnx
import plot
import scoring
import speed
import tools
from tools import HERE, timed

CASES = ("mobilenet", "resnet18", "resnet50", "distilbert", "vit")
COMPARED = ("octavo auto", *tools.PEERS)


def make_case(name, folder, corpus, peer_python):
    if not (folder / "model.onnx").exists():
        timed([peer_python, HERE / "cases.py", name, corpus, folder], folder.with_suffix(".log"))
    if name == "mobilenet" and not (folder / "model.onnx").exists():
        edges = ["--inputs", "input:0", "--outputs", "MobilenetV1/Predictions/Reshape_1:0", "--opset", "17"]
        source = ["--graphdef", corpus / "frozen/mobilenet_v1_025.pb", "--output", folder / "model.onnx"]
        timed([sys.executable, "-m", "tf2onnx.convert", *source, *edges], folder.with_suffix(".log"))


def remembered(path, measure, *arguments):
    if not path.exists():
        print(f"{path.parent.name}: {path.stem}", file=sys.stderr)
        path.write_text(json.dumps(measure(*arguments)))
    return json.loads(path.read_text())


def accuracy(tool, case, peer_python):
    return tools.quantize(tool, case, peer_python) | scoring.score(case, onnx.load(tools.result_of(tool, case)))


def print_table(results, columns):
    print("| run | " + " | ".join(columns) + " |\n" + "|---" * (len(columns) + 1) + "|")
    for run, found in results.items():
        print(f"| {run} | " + " | ".join(f"{found[c]:.4g}" if c in found else "" for c in columns) + " |")
    print()


def main():
    parser, corpus = argparse.ArgumentParser(description=__doc__), os.environ.get("OCTAVO_CORPUS")
    parser.add_argument("--corpus", type=Path, default=corpus, required=not corpus)
    parser.add_argument("--work", type=Path, default=Path("build/benchmarks"))
    parser.add_argument("--peer-python", type=Path, required=True)
    parser.add_argument("--cases", nargs="+", choices=CASES, default=CASES)
    arguments = parser.parse_args()
    work, peer_python = arguments.work, arguments.peer_python
    work.mkdir(parents=True, exist_ok=True)
    for name in arguments.cases:
        make_case(name, work / name, arguments.corpus, peer_python)
    if "resnet18" in arguments.cases:
        timings = remembered(work / "resnet18/speed.json", speed.measure, work / "resnet18", peer_python)
        print_table(timings, ("seconds", "gigabytes"))
    results = {
        (name, tool): remembered(work / name / f"{tool}.json", accuracy, tool, work / name, peer_python)
        for name in arguments.cases
        for tool in COMPARED
    }
    print_table({", ".join(key): found for key, found in results.items()}, ("kl", "top1", "top1_float", "int8_share"))
    (work / "kl.svg").write_text(plot.dots({key: found["kl"] for key, found in results.items()}))


if __name__ == "__main__":
    main()
