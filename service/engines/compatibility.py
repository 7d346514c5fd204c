"""Where a plan loads, in plain words."""

from collections.abc import Sequence

from pydantic import BaseModel

from service.engines.build_options import BuildOptions
from service.engines.targets import TITLES, ComputeCapability, EngineRuntime, Machine, PlainText, Release, release

_AMPERE = (8, 0)
# A version-compatible plan also loads in the next major release. There was no TensorRT 9 for most users.
_NEXT_MAJOR = {8: 10}


class PlanOrigin(BaseModel):
    runtime: EngineRuntime
    runtime_version: Release
    compute_capabilities: list[ComputeCapability]
    platform: PlainText = "linux-x86_64"
    build: BuildOptions = BuildOptions()

    def where_it_loads(self) -> str:
        library, gpus = f"{TITLES[self.runtime]} {self.runtime_version}", _capabilities(self.compute_capabilities)
        if self.runtime == "tensorrt-rtx":
            others = "standard TensorRT, Triton or DeepStream, or on a Jetson"
            return f"Loads in {library} on {gpus}; it does not load in {others}."
        if self.build.version_compatible:
            library += " or later"
        if self.build.hardware_compatibility == "ampere_plus":
            gpus = _capabilities(["8.0 or later"])
        dla = "" if self.build.dla_core is None else " with a DLA"
        return f"Loads in {library} on {self.platform}, on {gpus}{dla}."

    def why_not_on(self, machine: Machine) -> list[str]:
        """`machine` has this plan's runtime."""
        title, reasons = TITLES[self.runtime], []
        if not self._suits_release(machine.runtime_version):
            reasons.append(
                f"it was built by {title} {self.runtime_version}, and this machine has {machine.runtime_version}"
            )
        if not self.suits_gpu(machine.compute_capability):
            here = f"this {machine.gpu} has {machine.compute_capability}"
            reasons.append(f"it is for {_capabilities(self.compute_capabilities)}, and {here}")
        if self.runtime == "tensorrt" and self.platform != machine.platform:
            reasons.append(f"it is for {self.platform}, and this is {machine.platform}")
        return reasons

    def suits_gpu(self, compute_capability: str) -> bool:
        is_covered = self.build.hardware_compatibility == "ampere_plus" and release(compute_capability) >= _AMPERE
        return is_covered or compute_capability in self.compute_capabilities

    def _suits_release(self, version: str) -> bool:
        built, here = release(self.runtime_version), release(version)
        is_covered = (
            self.build.version_compatible and built <= here and here[0] <= _NEXT_MAJOR.get(built[0], built[0] + 1)
        )
        return is_covered or built == here


def _capabilities(capabilities: Sequence[str]) -> str:
    return f"GPUs of compute capability {', '.join(capabilities)}"
