"""Makes a benchmark case: model.onnx, calibration.npz and validation.npz.

    python benchmarks/cases.py NAME CORPUS OUT

It runs in the peers' environment, which has PyTorch. Weights come from the Hugging Face Hub, except
MobileNet's, which is in the corpus.
"""

import sys
from pathlib import Path

import numpy as np
from PIL import Image

SENTIMENT = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
IMAGENET = np.float32([123.675, 116.28, 103.53]), np.float32([58.395, 57.12, 57.375])


def pictures(name, corpus, part):
    paths = sorted((corpus / "imagenet" / part).iterdir())
    pixels = np.float32([np.asarray(Image.open(path).crop((16, 16, 240, 240))) for path in paths])
    labels = np.array([int(path.name[:4]) for path in paths])
    mean, spread = IMAGENET if name.startswith("resnet") else (127.5, 127.5)
    pixels = (pixels - mean) / spread
    if name == "mobilenet":
        return {"input": pixels, "labels": labels + 1}
    return {"input": pixels.transpose(0, 3, 1, 2).copy(), "labels": labels}


def sentences(corpus, part):
    from transformers import AutoTokenizer

    rows = [line.rpartition("\t") for line in (corpus / f"sst2/{part}.tsv").read_text("utf-8").splitlines()]
    tokenize = AutoTokenizer.from_pretrained(SENTIMENT)
    tokens = tokenize([row[0] for row in rows], padding="max_length", truncation=True, max_length=48)
    return {key: np.int64(tokens[key]) for key in ("input_ids", "attention_mask")} | {
        "labels": np.int64([r[2] for r in rows])
    }


def resnet(name):
    """timm's weights in the transformers library's ResNet, which has the same layers under other names."""
    import re

    from huggingface_hub import hf_hub_download
    from safetensors.torch import load_file
    from transformers import ResNetConfig, ResNetForImageClassification

    basic = {"layer_type": "basic", "depths": [2] * 4, "hidden_sizes": [64, 128, 256, 512]}
    model = ResNetForImageClassification(ResNetConfig(num_labels=1000, **(basic if name == "resnet18" else {})))
    renames = [
        (r"^layer(\d)\.(\d+)", lambda m: f"resnet.encoder.stages.{int(m[1]) - 1}.layers.{m[2]}"),
        (r"^(conv|bn)1", r"resnet.embedder.embedder.\1"),
        (r"\.(conv|bn)(\d)", lambda m: f".layer.{int(m[2]) - 1}.{m[1]}"),
        (r"downsample\.0", "shortcut.conv"),
        (r"downsample\.1", "shortcut.bn"),
        (r"\.conv\.", ".convolution."),
        (r"\.bn\.", ".normalization."),
        (r"^fc", "classifier.1"),
    ]
    weights = load_file(hf_hub_download(f"timm/{name}.a1_in1k", "model.safetensors"))
    for pattern, replacement in renames:
        weights = {re.sub(pattern, replacement, key): value for key, value in weights.items()}
    model.load_state_dict(weights)
    return model


def export(name, example, path):
    import torch
    import transformers

    if name == "vit":
        model = transformers.AutoModelForImageClassification.from_pretrained(
            "google/vit-base-patch16-224", attn_implementation="eager"
        )
    elif name == "distilbert":
        model = transformers.AutoModelForSequenceClassification.from_pretrained(SENTIMENT, attn_implementation="eager")
    else:
        model = resnet(name)

    class Classifier(torch.nn.Sequential):
        def forward(self, *inputs):
            return self[0](*inputs).logits

    inputs = {key: torch.from_numpy(values[:2]) for key, values in example.items() if key != "labels"}
    axes = {key: {0: "batch"} for key in (*inputs, "logits")}
    names = {"input_names": list(inputs), "output_names": ["logits"], "dynamic_axes": axes}
    torch.onnx.export(Classifier(model).eval(), tuple(inputs.values()), path, opset_version=17, dynamo=False, **names)


def main(name, corpus, out):
    out.mkdir(parents=True, exist_ok=True)
    for part in ("calibration", "validation"):
        arrays = sentences(corpus, part) if name == "distilbert" else pictures(name, corpus, part)
        np.savez(out / f"{part}.npz", **arrays)
    if name != "mobilenet":
        export(name, arrays, out / "model.onnx")


if __name__ == "__main__":
    main(sys.argv[1], Path(sys.argv[2]), Path(sys.argv[3]))
