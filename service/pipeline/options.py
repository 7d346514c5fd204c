"""A job's options, read as people type them."""

import json
from typing import Annotated, Any, Literal, get_args

from pydantic import BaseModel, BeforeValidator, Field, JsonValue, ValidationError
from pydantic_core import ErrorDetails

from calibrators.findings import Kind
from service.datasets.preprocess import Preprocess
from service.engines.targets import TARGETS
from service.errors import OctavoError, listing, nearest
from service.option_types import AnyCase, Bytes, Count, Names, Number, Section, listed, lower

DEFAULT_MAX_BATCH_SIZE = 8


def _known_target(value: object) -> object:
    if not isinstance(value, str) or lower(value) not in TARGETS:
        raise ValueError(f"it should be one of {listing(TARGETS)}")
    return lower(value)


def _named_inputs(value: object) -> object:
    names = listed(value)
    return {name: {} for name in names} if isinstance(names, list) and all(isinstance(n, str) for n in names) else value


def _named_preset(value: object) -> object:
    return {"preset": value} if isinstance(value, str) else value


Drop = Annotated[Number, Field(ge=0, le=1)]
FreeLength = Annotated[Count | None, BeforeValidator(lambda length: None if length == -1 else length)]
Target = Annotated[str, BeforeValidator(_known_target)]
Precision = Literal["int8", "int8-weights", "fp16", "fp32"]
Mode = Literal["repair", "enforce", "report", "off"]


class InputOptions(Section):
    shape: list[FreeLength] | None = Field(None, description="The input's shape, with null for a free length.")
    min: list[Count] | None = Field(None, description="The smallest shape that the engine accepts.")
    opt: list[Count] | None = Field(None, description="The shape that the engine is tuned for.")
    max: list[Count] | None = Field(None, description="The largest shape that the engine accepts.")
    value: JsonValue = Field(None, description="Makes the tensor a constant, so that it is no longer an input.")


class CalibrationOptions(Section):
    method: Annotated[Literal["entropy", "mse", "percentile", "minmax", "auto"], AnyCase] = "entropy"
    calibrator: Annotated[Literal["octavo"], AnyCase] = "octavo"
    batch_size: Count = Field(8, description="Samples per calibration batch. It does not change the ranges.")
    correct: bool = Field(True, description="Fit weights and biases to their rounding, where that measures better.")
    exclude: Names = Field([], description="Names, scopes or shell-style patterns of layers that stay float.")


class OutputBudget(Section):
    kind: Annotated[Kind, AnyCase] | None = None
    max_drop: Drop | None = None
    min_sqnr_db: Number | None = None


class AccuracyOptions(Section):
    mode: Annotated[Mode, AnyCase] = "repair"
    max_drop: Drop = 0.01
    min_sqnr_db: Number = 20
    outputs: dict[str, OutputBudget] = {}


class Options(Section):
    precision: Annotated[Precision, AnyCase] = "int8"
    float_precision: Annotated[Literal["fp32", "fp16"], AnyCase] = "fp32"
    inputs: Annotated[dict[str, InputOptions], BeforeValidator(_named_inputs)] = {}
    outputs: Names = []
    max_batch_size: Count | None = None
    workspace: Bytes = 1 << 30
    minimum_segment_size: Count = 3
    preprocess: Annotated[Preprocess | None, BeforeValidator(_named_preset)] = None
    calibration: CalibrationOptions = CalibrationOptions()
    accuracy: AccuracyOptions = AccuracyOptions()
    targets: Annotated[list[Target], BeforeValidator(listed), Field(min_length=1)] = ["rtx"]

    @property
    def uses_fp16(self) -> bool:
        return self.precision == "fp16" or (self.precision != "fp32" and self.float_precision == "fp16")


def parse_options(text: str | bytes) -> Options:
    try:
        if isinstance(text, bytes):
            text = text.decode(json.detect_encoding(text))
        data = json.loads(text.removeprefix("\ufeff").strip() or "{}", object_pairs_hook=_without_repeats)
        json.dumps(data, ensure_ascii=False).encode()  # half of a surrogate pair parses, but cannot be stored
    except (ValueError, RecursionError) as error:
        hint = 'Write one JSON object in UTF-8, with double quotes: {"accuracy": {"mode": "report"}}.'
        raise OctavoError("invalid_options", f"The options are not valid JSON: {error}.", hint) from error
    try:
        return Options.model_validate(data)
    except ValidationError as error:
        causes, hints = zip(*map(_explain, error.errors()), strict=True)
        raise OctavoError("invalid_options", " ".join(causes), " ".join(dict.fromkeys(hints))) from error


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    found: dict[str, Any] = {}
    for key, value in pairs:
        if key in found:
            raise ValueError(f"the key {key!r} is given twice")
        found[key] = value
    return found


def _explain(error: ErrorDetails) -> tuple[str, str]:
    path = ".".join(map(str, error["loc"]))
    if error["type"] == "extra_forbidden":
        return f"There is no option {path}.", _suggest(*map(str, error["loc"]))
    wanted = error["msg"].removeprefix("Value error, ").replace("Input should", "it should")
    if error["type"] in ("model_type", "dict_type"):
        wanted = "it should be a JSON object"
    subject = f"The option {path} is" if path else "The options are"
    return (f"{subject} {json.dumps(error['input'])[:80]}, but {wanted}.", "docs/options.md lists every option.")


def _suggest(*path: str) -> str:
    section: type[BaseModel] = Options
    for key in path[:-1]:
        section = _subsection(section, key) or section
    if likely := nearest(path[-1], section.model_fields, 1):
        return f"Did you mean {likely[0]}?"
    nested = {
        key: f"{parent}.{key}"
        for parent in ("preprocess", "calibration", "accuracy")
        for key in (_subsection(Options, parent) or Options).model_fields
    }
    if likely := nearest(path[-1], nested, 1):
        return f"Did you mean {nested[likely[0]]}?"
    return f"The options there are {listing(section.model_fields, 20)}."


def _subsection(section: type[BaseModel], key: str) -> type[BaseModel] | None:
    annotation = section.model_fields[key].annotation if key in section.model_fields else None
    candidates = (annotation, *get_args(annotation))
    return next((c for c in candidates if isinstance(c, type) and issubclass(c, BaseModel)), None)
