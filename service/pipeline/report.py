"""report.json: what was measured, on what, and what stayed float."""

from typing import Literal

from pydantic import BaseModel, Field

from service.pipeline.options import Kind, Mode, Precision

REPORT = "report.json"


class OutputMatch(BaseModel):
    """The float ONNX graph beside the original."""

    name: str
    sqnr_db: float
    largest_error: float


class GraphReport(BaseModel):
    feeds: int
    outputs: list[OutputMatch]


class FloatLayer(BaseModel):
    name: str
    reason: str


class CalibrationReport(BaseModel):
    precision: Precision
    method: str | None = Field(description="How ranges were chosen. Null if the precision has none.")
    samples: int
    int8_share: float
    int8_layers: int
    float_layers: list[FloatLayer] = Field(description="In an INT8 engine, the layers that stay float.")
    fp32_layers: list[FloatLayer] = Field(description="Where FP16 was asked for, the operations that stay FP32.")


class OutputAccuracy(BaseModel):
    """One output of the quantized graph, simulated on CPU, beside the float graph's."""

    name: str
    kind: Kind
    passed: bool
    summary: str
    sqnr_db: float | None = Field(None, description="Null for detections, whose order may differ.")
    largest_error: float | None = None
    min_sqnr_db: float | None = None
    drop: float | None = None
    max_drop: float | None = None
    agreement: float | None = Field(None, description="The share of choices that are the float model's.")
    kl: float | None = None
    top1_float: float | None = None
    top1: float | None = None


class AccuracyReport(BaseModel):
    mode: Mode
    passed: bool | None
    data: Literal["validation", "held_out", "calibration"] | None = Field(description="What was measured on.")
    samples: int
    outputs: list[OutputAccuracy]


class Report(BaseModel):
    format: Literal[1] = 1
    graph: GraphReport
    calibration: CalibrationReport
    accuracy: AccuracyReport
    warnings: list[str]
