"""The options that steer TensorRT's builder."""

from collections.abc import Mapping
from typing import Annotated, Literal

from pydantic import Field

from service.errors import OctavoError, listing
from service.option_types import AnyCase, Section, Whole
from service.tensors import ShapeRange


class BuildOptions(Section):
    optimization_level: Annotated[Whole, Field(le=5)] = Field(
        3, description="From 0 to 5. Higher levels take longer, and may find faster kernels."
    )
    version_compatible: bool = Field(False, description="Lets newer releases of standard TensorRT load the plan.")
    hardware_compatibility: Annotated[Literal["none", "same_compute_capability", "ampere_plus"], AnyCase] = Field(
        "none", description="Lets other GPUs load the plan, which may then be slower."
    )
    dla_core: Annotated[Whole, Field(le=15)] | None = Field(
        None, description="Builds for this DLA core of a Jetson. The shapes must be fixed."
    )
    gpu_fallback: bool = Field(True, description="Lets the GPU run the layers that the DLA cannot.")
    compare_fp16: bool = Field(True, description="On a GPU, also builds an FP16 engine, to time INT8 against.")

    @property
    def for_standard_only(self) -> list[str]:
        """Those that are set, and that TensorRT-RTX has no use for."""
        names = ("version_compatible", "hardware_compatibility", "dla_core")
        return [name for name in names if getattr(self, name) != getattr(BuildOptions(), name)]

    def check_shapes(self, profile: Mapping[str, ShapeRange]) -> None:
        if self.dla_core is not None and (free := [name for name, b in profile.items() if b.min != b.max]):
            hint = "Set max_batch_size to 1, or give equal min and max in the option inputs."
            raise OctavoError("invalid_options", f"The DLA takes one shape only, and {listing(free)} may vary.", hint)
