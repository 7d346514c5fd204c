"""Tells a model's format from its content, and opens it."""

from pathlib import Path

import onnx
from google.protobuf.message import DecodeError

from service.errors import OctavoError
from service.graphs.onnx_source import OnnxSource
from service.graphs.source import Edges, Source

_ACCEPTED = "Send a frozen TensorFlow GraphDef (.pb) or an ONNX model."
_PROTOBUF_LIMIT = 2**31


def open_model(path: Path, filename: str, edges: Edges) -> Source:
    """`filename` is what the user calls the file."""
    if path.is_dir():
        raise OctavoError("invalid_model", f"{filename} is a folder.", _ACCEPTED)
    with path.open("rb") as file:
        _refuse_lookalikes(file.read(512), filename)
    if path.stat().st_size >= _PROTOBUF_LIMIT:
        hint = "Send a model whose weights total less than 2 GiB."
        raise OctavoError("unsupported_model", f"{filename} is past protobuf's limit of 2 GiB.", hint)
    content = path.read_bytes()
    if (model := _parse_onnx(content)) is not None:
        return OnnxSource(model, edges)

    from service.graphs.tf import graphdef, graphdef_source  # slow to import, and ONNX does without

    if (graph := graphdef.parse(content)) is not None:
        return graphdef_source.GraphDefSource(graph, edges)
    message = f"{filename} is neither a GraphDef nor an ONNX model, or it is cut short."
    raise OctavoError("invalid_model", message, f"{_ACCEPTED} If it is one, export or copy it again.")


def _parse_onnx(content: bytes) -> onnx.ModelProto | None:
    try:
        model = onnx.ModelProto.FromString(content)
    except DecodeError:
        return None
    return model if model.ir_version and model.graph.output else None


def _refuse_lookalikes(head: bytes, filename: str) -> None:
    lookalikes = [
        (not head, "empty", "Export or copy the model again."),
        (head.startswith(b"version https://git-lfs"), "a Git LFS pointer", "Fetch it with `git lfs pull`."),
        (head.lstrip()[:5].lower() in (b"<!doc", b"<html"), "a web page", "Download the raw file instead."),
        (head[4:8] == b"TFL3", "a TensorFlow Lite model", "Send the model that it was converted from."),
        (head[:4] in (b"ftrt", b"vtrt", b"ptrt"), "a TensorRT plan", "Send the model that it was built from."),
        (
            head.startswith(b"\x93NUMPY") or (head.startswith(b"PK") and b".npy" in head),
            "a NumPy file",
            "Check that the model and the dataset are not swapped.",
        ),
        (
            head[:2] in (b"\x80\x02", b"\x80\x04", b"\x80\x05") or (head[:2] == b"PK" and b"data.pkl" in head),
            "a PyTorch or pickle file",
            "Export it with torch.onnx.export, and send the ONNX file.",
        ),
    ]
    for found, what, hint in lookalikes:
        if found:
            raise OctavoError("invalid_model", f"{filename} is {what}, which Octavo cannot convert.", hint)
