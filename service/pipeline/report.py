"""report.json: what was measured, on what, and what stayed float."""

from typing import Literal

from pydantic import BaseModel, Field

from calibrators.findings import Finding
from service.pipeline.manifest import Engine
from service.pipeline.options import Mode, Precision

REPORT = "report.json"
REPORT_PAGE = "report.html"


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


class Layer(BaseModel):
    name: str
    segment: str
    op: str
    share: float = Field(description="Its share of the model's multiply-adds.")
    int8: bool
    sqnr_db: float | None = Field(description="Its result beside float's on one batch, with all error before it.")
    harm: float | None = Field(description="Its own share of the error, if a repair ranked the layers.")


class TensorRange(BaseModel):
    name: str
    segment: str
    range: float
    largest: float
    clipped_share: float
    histogram: list[int] = Field(
        [],
        exclude_if=lambda counts: not counts,
        description="Equal bins from 0 to `largest`. Only the most clipped have one.",
    )


class Stability(BaseModel):
    """The ranges from half of the samples beside those from all."""

    median_change: float
    largest_change: float
    most_changed: str
    more_data_would_help: bool


class Attempt(BaseModel):
    recipe: str
    error: float = Field(description="On calibration samples, in units of the budget.")


class CalibrationReport(BaseModel):
    precision: Precision
    method: str | None = Field(None, description="How the graph's ranges were chosen. Null if it has none.")
    cache_method: str | None = None
    corrections: list[str] = []
    samples: int = 0
    int8_share: float = 0
    int8_layers: int = 0
    float_layers: list[FloatLayer] = Field([], description="In an INT8 engine, the layers that stay float.")
    fp32_layers: list[FloatLayer] = Field([], description="Where FP16 was asked for, the operations that stay FP32.")
    attempts: list[Attempt] = []
    stability: Stability | None = None
    layers: list[Layer] = []
    tensors: list[TensorRange] = []


class Measurement(BaseModel):
    recipe: str
    passed: bool
    outputs: list[Finding]


class DifferingSample(BaseModel):
    sample: str
    output: str = Field(description="The one in which it differs most.")
    sqnr_db: float
    float_choice: int | None = Field(None, description="Where the output is a row of scores, the highest one's index.")
    choice: int | None = None


class AccuracyReport(BaseModel):
    """All of it is simulated on CPU."""

    mode: Mode
    passed: bool | None = None
    data: Literal["validation", "held_out", "calibration"] | None = Field(None, description="What was measured on.")
    samples: int = 0
    outputs: list[Finding] = []
    most_different: list[DifferingSample] = []
    cache_route: Measurement | None = Field(None, description="An engine from the float graph and the cache.")
    before_repair: list[Measurement] = Field([], description="The attempts that were judged before this one.")


class Report(BaseModel):
    format: Literal[1] = 1
    graph: GraphReport
    calibration: CalibrationReport
    accuracy: AccuracyReport
    engines: list[Engine] = Field([], description="As in the manifest, and with each layer's precision.")
    warnings: list[str]
