"""The corpus's data as arrays, and the scorer that lies beside it."""

import runpy

import numpy as np


def mobilenet_arrays(corpus, part):
    return runpy.run_path(corpus.parent / "cases.py")["arrays"]("mobilenet", part)


def score(corpus, version, data):
    scorer = runpy.run_path(corpus.parent / "score.py")["score"]
    return scorer(version.folder / "model.float.onnx", version.folder / "model.onnx", data)


def cifar_arrays(corpus, part):
    data = np.load(corpus / f"data/cifar10_{part}.npz")
    return {"data": data["images"].transpose(0, 3, 1, 2).astype(np.float32) - 128, "labels": data["labels"]}
