"""The building blocks of options, which read values as people type them."""

import re
from typing import Annotated

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, model_validator


def lower(value: object) -> object:
    return value.strip().lower() if isinstance(value, str) else value


def listed(value: object) -> object:
    return [value] if isinstance(value, str | int | float) else value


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


AnyCase = BeforeValidator(lower)
Names = Annotated[list[str], BeforeValidator(listed)]
Number = Annotated[float, BeforeValidator(_not_a_flag), Field(allow_inf_nan=False)]
Whole = Annotated[int, BeforeValidator(_not_a_flag), Field(ge=0)]
Count = Annotated[int, BeforeValidator(_not_a_flag), Field(ge=1, lt=2**31)]
Bytes = Annotated[int, BeforeValidator(_byte_count), Field(ge=1, lt=2**50)]


class Section(BaseModel):
    model_config = ConfigDict(extra="forbid")

    @model_validator(mode="before")
    @classmethod
    def _any_case_and_nulls(cls, data: object) -> object:
        if not isinstance(data, dict):
            return data
        lowered = {lower(key): value for key, value in data.items()}
        if len(lowered) < len(data):
            raise ValueError("a key is given twice, in different letter case")
        return {key: value for key, value in lowered.items() if value is not None or key not in cls.model_fields}
