"""What each target stands for, and where its plans load."""

import shlex
from collections.abc import Mapping, Sequence

from service.tensors import ShapeRange

# Turing (7.5) is left out of `rtx`: it has no FP32 GEMM, and NVIDIA warns that it slows the other GPUs.
_AMPERE_AND_LATER = ("80", "86", "89", "120", "121")
TARGETS = {"rtx": _AMPERE_AND_LATER} | {f"rtx-sm{sm}": (sm,) for sm in ("75", *_AMPERE_AND_LATER)}


def compute_capabilities(target: str) -> list[str]:
    return [f"{sm[:-1]}.{sm[-1]}" for sm in TARGETS[target]]


def loads_on(runtime_version: str, capabilities: Sequence[str]) -> str:
    return (
        f"Loads in TensorRT-RTX {runtime_version} on GPUs of compute capability {', '.join(capabilities)}; "
        "it does not load in standard TensorRT, Triton or DeepStream, or on a Jetson."
    )


def trtexec_command(graph: str, profile: Mapping[str, ShapeRange]) -> str:
    """Builds the same graph with standard TensorRT 10 or 11, on the machine that will run it."""
    words = ["trtexec", f"--onnx={graph}", "--stronglyTyped", f"--saveEngine={graph.removesuffix('.onnx')}.plan"]
    for bound in ("min", "opt", "max") if profile else ():
        # trtexec splits at colons, except inside single quotes.
        shapes = (
            (f"'{name}'" if ":" in name else name) + ":" + "x".join(map(str, getattr(shapes, bound)))
            for name, shapes in profile.items()
        )
        words.append(f"--{bound}Shapes={','.join(shapes)}")
    return " ".join(map(_quoted, words))


def _quoted(word: str) -> str:
    # shlex would spell each single quote with five characters.
    is_plain = shlex.quote(word.replace("'", "")) == word.replace("'", "")
    return f'"{word}"' if "'" in word and is_plain else shlex.quote(word)
