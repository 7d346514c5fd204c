"""What each target's name stands for."""

import re
from typing import Annotated, Literal

from pydantic import BaseModel, BeforeValidator, Field

from service.errors import listing
from service.option_types import lower

EngineRuntime = Literal["tensorrt", "tensorrt-rtx"]
TITLES: dict[EngineRuntime, str] = {"tensorrt": "TensorRT", "tensorrt-rtx": "TensorRT-RTX"}
LOCAL = "local"
AUTO = "auto"
"""Stands for `local` where that works, and else for `rtx`."""
# Turing (7.5) is left out of `rtx`: it has no FP32 GEMM, and NVIDIA warns that it slows the other GPUs.
_AMPERE_AND_LATER = ("8.0", "8.6", "8.9", "12.0", "12.1")
RTX_TARGETS = {"rtx": _AMPERE_AND_LATER} | {f"rtx-sm{cc.replace('.', '')}": (cc,) for cc in ("7.5", *_AMPERE_AND_LATER)}
# These go into HTTP headers.
PlainText = Annotated[str, Field(pattern=r"^[ -~]{1,100}$")]
ComputeCapability = Annotated[str, Field(pattern=r"^[0-9]{1,2}\.[0-9]$")]
Release = Annotated[str, Field(pattern=r"^[0-9]{1,3}(\.[0-9]{1,3}){2}[A-Za-z0-9.+-]{0,30}$")]


class Machine(BaseModel):
    """A GPU, and the TensorRT that runs on it."""

    gpu: PlainText
    compute_capability: ComputeCapability
    platform: PlainText
    runtime: EngineRuntime
    runtime_version: Release

    @property
    def kind(self) -> tuple[str, str, tuple[int, ...]]:
        """Machines of one kind load each other's plans."""
        return self.compute_capability, self.platform, release(self.runtime_version)

    @property
    def usual_name(self) -> str:
        numbers = ".".join(map(str, release(self.runtime_version)))
        return f"sm{self.compute_capability.replace('.', '')}-{self.platform.rpartition('-')[2]}-trt{numbers}"

    def __str__(self) -> str:
        library = f"{TITLES[self.runtime]} {self.runtime_version}"
        return f"{self.gpu} (compute capability {self.compute_capability}), {library}, {self.platform}"


def release(version: str) -> tuple[int, ...]:
    return tuple(map(int, re.findall("[0-9]+", version)[:3]))


def is_named(target: str) -> bool:
    """Whether it is a name that users gave to a kind of machine."""
    return target not in (LOCAL, AUTO, *RTX_TARGETS)


def checked_target(value: object) -> str:
    name = lower(value)
    if not isinstance(name, str) or not re.fullmatch("[a-z0-9][a-z0-9._-]{0,62}", name):
        raise ValueError("it should be rtx, local, or a worker's name of letters, digits, dots and dashes")
    if re.fullmatch(r"rtx[-_]?sm[-_]?[0-9.]*", name) and name not in RTX_TARGETS:
        raise ValueError(f"the targets of TensorRT-RTX are {listing(RTX_TARGETS)}")
    return name


Target = Annotated[str, BeforeValidator(checked_target)]
