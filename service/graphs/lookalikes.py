"""Recognizes the files that people send by mistake for a model."""

from service.errors import OctavoError


def refuse_lookalikes(head: bytes, filename: str) -> None:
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
