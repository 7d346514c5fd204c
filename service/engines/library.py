"""Loads TensorRT or TensorRT-RTX, and listens to its log. The two define the same C++ types, so load only one."""

import importlib
import importlib.util
import logging
from functools import cache
from typing import Any

from service.engines.targets import TITLES, EngineRuntime, release
from service.errors import OctavoError, brief

log = logging.getLogger(__name__)
_OLDEST = (8, 6)
_HOW_TO_INSTALL: dict[EngineRuntime, str] = {
    "tensorrt": "Install it: `pip install '.[gpu]'` in Octavo's folder. On a Jetson it comes with JetPack.",
    "tensorrt-rtx": "Run this on x86-64 Linux, where `pip install tensorrt-rtx` provides it.",
}


class Library:
    """TensorRT reports a failure as None or False, and tells only its logger why."""

    def __init__(self, runtime: EngineRuntime, trt: Any) -> None:
        self.runtime, self.trt = runtime, trt
        self.version: str = trt.__version__
        self.title = f"{TITLES[runtime]} {self.version}"
        self.is_rtx = runtime == "tensorrt-rtx"
        self.has_calibrators = hasattr(trt, "IInt8EntropyCalibrator2")
        self.has_strong_typing = hasattr(trt.NetworkDefinitionCreationFlag, "STRONGLY_TYPED")
        self.errors: list[str] = []
        self.warnings: list[str] = []
        hear = self._hear

        class Logger(trt.ILogger):  # type: ignore[misc]
            def __init__(self) -> None:
                trt.ILogger.__init__(self)

            def log(self, severity: Any, message: str) -> None:
                hear(int(severity), message)

        self.logger = Logger()  # TensorRT keeps the first one that it is given for good
        if not self.is_rtx:
            trt.init_libnvinfer_plugins(self.logger, "")

    def forget_messages(self) -> None:
        self.errors.clear()
        self.warnings.clear()

    def cause(self) -> str:
        """The first error, since later ones follow from it."""
        return next(filter(None, map(self.without_noise, self.errors)), None) or brief(
            next(iter(self.errors), "it gave no reason")
        )

    def without_noise(self, message: str) -> str:
        """With no GPU, RTX adds a complaint about the driver to errors that have nothing to do with it."""
        return " ".join(line for line in message.splitlines() if not (self.is_rtx and "cudaError" in line))

    def _hear(self, severity: int, message: str) -> None:
        levels = self.trt.ILogger
        if severity <= int(levels.WARNING):
            (self.errors if severity <= int(levels.ERROR) else self.warnings).append(message)
            log.warning("TensorRT: %s", message)
        elif severity == int(levels.INFO):
            log.info("TensorRT: %s", message)


def is_installed(runtime: EngineRuntime) -> bool:
    return importlib.util.find_spec(runtime.replace("-", "_")) is not None


@cache
def load_library(runtime: EngineRuntime) -> Library:
    try:
        trt = importlib.import_module(runtime.replace("-", "_"))
    except (ImportError, OSError) as error:
        message = f"{TITLES[runtime]} is not available here: {brief(error, 200)}."
        raise OctavoError("gpu_unavailable", message, _HOW_TO_INSTALL[runtime]) from error
    if runtime == "tensorrt" and release(trt.__version__) < _OLDEST:
        hint = "Upgrade it, or build from the float graph and the cache with trtexec: see docs/gpus.md."
        raise OctavoError("gpu_unavailable", f"TensorRT {trt.__version__} is older than 8.6.", hint)
    return Library(runtime, trt)
