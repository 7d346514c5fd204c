"""manifest.json: what a version holds, where it came from, and how good it is."""

from typing import Any, Literal

from pydantic import BaseModel, Field

from service.files import FileInfo
from service.graphs.outside import Outside, Runtime
from service.tensors import ShapeRange, TensorSpec

MANIFEST = "manifest.json"


class Origin(BaseModel):
    format: str
    model_sha256: str
    dataset_sha256: str
    validation_sha256: str | None = None


class Segment(BaseModel):
    name: str
    runtime: Runtime
    inputs: list[TensorSpec]
    outputs: list[TensorSpec]
    graph: str
    float_graph: str | None = None
    cache: str | None = None
    outside: list[Outside] = Field([], description="The operations that keep this segment out of TensorRT.")


class Engine(BaseModel):
    segment: str
    target: str
    file: str
    runtime: str
    runtime_version: str
    compute_capabilities: list[str]
    profile: dict[str, ShapeRange] = Field(description="The shapes accepted by each input with a free dimension.")
    loads_on: str
    build_elsewhere: str = Field(description="The command that builds this segment with standard TensorRT.")
    executed: bool = Field(False, description="True only if this plan itself ran on a GPU.")
    check: dict[str, Any] | None = None


class Verdict(BaseModel):
    passed: bool | None = Field(description="Whether every output kept its budget; null if none was measured.")
    int8_share: float = Field(description="The share of multiply-adds whose two operands are INT8.")
    measured_on: Literal["simulation", "engine"] = "simulation"
    warnings: list[str]


class Manifest(BaseModel):
    format: Literal[1] = 1
    name: str
    version: int | None = Field(None, description="Null in a folder that `octavo convert` wrote.")
    source: Origin
    options: dict[str, Any]
    software: dict[str, str]
    inputs: list[TensorSpec]
    outputs: list[TensorSpec]
    pinned: dict[str, Any] = Field({}, description="Former inputs, with the values that are built into the graphs.")
    whole_feeds: bool = Field(False, description="True if a free first axis of the inputs does not count samples.")
    segments: list[Segment]
    engines: list[Engine]
    verdict: Verdict
    files: dict[str, FileInfo]

    def to_json(self) -> str:
        return self.model_dump_json(indent=2) + "\n"
