"""Reads options as people type them, and says what is wrong with them."""

import json
from typing import Any, TypeVar, get_args

from pydantic import BaseModel, ValidationError
from pydantic_core import ErrorDetails

from service.errors import OctavoError, listing, nearest
from service.option_types import Section
from service.pipeline.options import Options

AnySection = TypeVar("AnySection", bound=Section)


def parse_options(text: str | bytes, *, has_cache: bool = False) -> Options:
    options = parse_section(text, Options)
    options.check(has_cache)
    return options


def read_json(text: str | bytes) -> Any:
    try:
        if isinstance(text, bytes):
            text = text.decode(json.detect_encoding(text))
        data = json.loads(text.removeprefix("\ufeff").strip() or "{}", object_pairs_hook=_without_repeats)
        json.dumps(data, ensure_ascii=False).encode()  # half of a surrogate pair parses, but cannot be stored
    except (ValueError, RecursionError) as error:
        hint = 'Write one JSON object in UTF-8, with double quotes: {"accuracy": {"mode": "report"}}.'
        raise OctavoError("invalid_options", f"The options are not valid JSON: {error}.", hint) from error
    return data


def parse_section(text: str | bytes, kind: type[AnySection]) -> AnySection:
    try:
        return kind.model_validate(read_json(text))
    except ValidationError as error:
        causes, hints = zip(*(_explain(kind, fault) for fault in error.errors()), strict=True)
        raise OctavoError("invalid_options", " ".join(causes), " ".join(dict.fromkeys(hints))) from error


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    found: dict[str, Any] = {}
    for key, value in pairs:
        if key in found:
            raise ValueError(f"the key {key!r} is given twice")
        found[key] = value
    return found


def _explain(kind: type[BaseModel], error: ErrorDetails) -> tuple[str, str]:
    path = ".".join(map(str, error["loc"]))
    if error["type"] == "extra_forbidden":
        return f"There is no option {path}.", _suggest(kind, *map(str, error["loc"]))
    wanted = error["msg"].removeprefix("Value error, ").replace("Input should", "it should")
    if error["type"] in ("model_type", "dict_type"):
        wanted = "it should be a JSON object"
    subject = f"The option {path} is" if path else "The options are"
    return (f"{subject} {json.dumps(error['input'])[:80]}, but {wanted}.", "docs/options.md lists every option.")


def _suggest(kind: type[BaseModel], *path: str) -> str:
    section = kind
    for key in path[:-1]:
        section = _subsection(section, key) or section
    if likely := nearest(path[-1], section.model_fields, 1):
        return f"Did you mean {likely[0]}?"
    nested = {
        key: f"{parent}.{key}"
        for parent in kind.model_fields
        if parent != "inputs" and (inner := _subsection(kind, parent))
        for key in inner.model_fields
    }
    if likely := nearest(path[-1], nested, 1):
        return f"Did you mean {nested[likely[0]]}?"
    return f"The options there are {listing(section.model_fields, 20)}."


def _subsection(section: type[BaseModel], key: str) -> type[BaseModel] | None:
    annotation = section.model_fields[key].annotation if key in section.model_fields else None
    candidates = (annotation, *get_args(annotation))
    return next((c for c in candidates if isinstance(c, type) and issubclass(c, BaseModel)), None)
