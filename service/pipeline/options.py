"""A job's options, read as people type them."""

import json
import re
from typing import Annotated, Any, Literal, get_args

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationError, model_validator
from pydantic_core import ErrorDetails

from service.engines.targets import TARGETS
from service.errors import OctavoError, listing, nearest

DEFAULT_MAX_BATCH_SIZE = 8


def _lower(value: object) -> object:
    return value.strip().lower() if isinstance(value, str) else value


def _listed(value: object) -> object:
    return [value] if isinstance(value, str) else value


def _not_a_flag(value: object) -> object:
    if isinstance(value, bool):
        raise ValueError("it should be a number")
    return value


def _byte_count(value: object) -> object:
    if not isinstance(value, str):
        return _not_a_flag(value)
    if not (match := re.fullmatch(r"(\d+(?:\.\d+)?)\s*(?:([kmgt])(i?))?b?", value.strip().lower())):
        raise ValueError("it should be a size such as 1GiB, 500MB or a number of bytes")
    number, prefix, binary = match.groups()
    return int(float(number) * (1024 if binary else 1000) ** " kmgt".index(prefix or " "))


def _known_target(value: object) -> object:
    if not isinstance(value, str) or _lower(value) not in TARGETS:
        raise ValueError(f"it should be one of {listing(TARGETS)}")
    return _lower(value)


AnyCase = BeforeValidator(_lower)
Names = Annotated[list[str], BeforeValidator(_listed)]
Count = Annotated[int, BeforeValidator(_not_a_flag), Field(ge=1, lt=2**31)]
Drop = Annotated[float, BeforeValidator(_not_a_flag), Field(ge=0, le=1)]
Decibels = Annotated[float, BeforeValidator(_not_a_flag), Field(allow_inf_nan=False)]
FreeLength = Annotated[Count | None, BeforeValidator(lambda length: None if length == -1 else length)]
Mode = Literal["enforce", "report", "off"]
Kind = Literal["classes", "segmentation", "tensor"]


class _Section(BaseModel):
    model_config = ConfigDict(extra="forbid")

    @model_validator(mode="before")
    @classmethod
    def _any_case_and_nulls(cls, data: object) -> object:
        if not isinstance(data, dict):
            return data
        lowered = {_lower(key): value for key, value in data.items()}
        if len(lowered) < len(data):
            raise ValueError("a key is given twice, in different letter case")
        return {key: value for key, value in lowered.items() if value is not None or key not in cls.model_fields}


class InputOptions(_Section):
    shape: list[FreeLength] | None = Field(None, description="The input's shape, with null for a free length.")
    min: list[Count] | None = Field(None, description="The smallest shape that the engine accepts.")
    opt: list[Count] | None = Field(None, description="The shape that the engine is tuned for.")
    max: list[Count] | None = Field(None, description="The largest shape that the engine accepts.")


class CalibrationOptions(_Section):
    method: Annotated[Literal["entropy"], AnyCase] = "entropy"
    calibrator: Annotated[Literal["octavo"], AnyCase] = "octavo"
    batch_size: Count = Field(8, description="Samples per calibration batch. It does not change the ranges.")
    correct: Literal[False] = False
    exclude: Names = Field([], description="Names, scopes or shell-style patterns of layers that stay float.")


class OutputBudget(_Section):
    kind: Annotated[Kind, AnyCase] | None = None
    max_drop: Drop | None = None
    min_sqnr_db: Decibels | None = None


class AccuracyOptions(_Section):
    mode: Annotated[Mode, AnyCase] = "report"
    max_drop: Drop = 0.01
    min_sqnr_db: Decibels = 20
    outputs: dict[str, OutputBudget] = {}


class Options(_Section):
    precision: Annotated[Literal["int8"], AnyCase] = "int8"
    float_precision: Annotated[Literal["fp32"], AnyCase] = "fp32"
    inputs: dict[str, InputOptions] = {}
    outputs: Names = []
    max_batch_size: Count | None = None
    workspace: Annotated[int, BeforeValidator(_byte_count), Field(ge=1, lt=2**50)] = 1 << 30
    calibration: CalibrationOptions = CalibrationOptions()
    accuracy: AccuracyOptions = AccuracyOptions()
    targets: Annotated[
        list[Annotated[str, BeforeValidator(_known_target)]], BeforeValidator(_listed), Field(min_length=1)
    ] = ["rtx"]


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
        for parent in ("calibration", "accuracy")
        for key in (_subsection(Options, parent) or Options).model_fields
    }
    if likely := nearest(path[-1], nested, 1):
        return f"Did you mean {nested[likely[0]]}?"
    return f"The options there are {listing(section.model_fields, 20)}."


def _subsection(section: type[BaseModel], key: str) -> type[BaseModel] | None:
    annotation = section.model_fields[key].annotation if key in section.model_fields else None
    candidates = (annotation, *get_args(annotation))
    return next((c for c in candidates if isinstance(c, type) and issubclass(c, BaseModel)), None)
