"""Turns a received form into a stored submission."""

import re
from collections.abc import Mapping

from pydantic import BaseModel, Field

from service.api.uploads import EXAMPLE, Part
from service.errors import Code, OctavoError, listing
from service.jobs.schemas import NAME_PATTERN, ModelName, Submission, Upload
from service.pipeline.options import parse_options
from service.registry.blobs import Blobs

_FILES: dict[str, Code] = {"model": "invalid_model", "dataset": "invalid_dataset", "validation": "invalid_dataset"}


class JobForm(BaseModel):
    name: ModelName = Field(description="Versions are numbered per name.")
    model: bytes = Field(description="The model's file.")
    dataset: bytes = Field(description="The samples to calibrate on.")
    validation: bytes = Field(b"", description="The samples to measure on. Without them, a quarter is held out.")
    options: str = Field("{}", description="A JSON object.")


def store_submission(form: Mapping[str, Part], blobs: Blobs) -> Submission:
    """Everything that can be refused without loading the model is refused before anything is stored."""
    parts = {name: part for name, part in form.items() if part.size or part.filename}  # browsers send blanks
    if missing := [name for name, field in JobForm.model_fields.items() if field.is_required() and name not in parts]:
        raise OctavoError("invalid_request", f"The form lacks {listing(missing)}.", EXAMPLE)
    name = parts["name"].content().decode(errors="replace").strip()
    if not re.fullmatch(NAME_PATTERN, name):
        hint = "Use up to 100 letters, digits, dots, dashes and underscores, starting with a letter or digit."
        raise OctavoError("invalid_request", f"{name[:120]!r} cannot be a model's name.", hint)
    options = parse_options(parts["options"].content() if "options" in parts else "")
    files = {field: parts[field] for field in _FILES if field in parts}
    for field, part in files.items():
        if part.size == 0:
            raise OctavoError(_FILES[field], f"The {field} file {part.filename} is empty.", "Save it again.")
        if part.filename is None and part.size < 256 and part.content().decode(errors="replace").isprintable():
            hint = f"With curl, put @ before the path: -F {field}=@PATH."
            raise OctavoError("invalid_request", f"The field {field} holds a line of text, and not a file.", hint)
    uploads = {
        field: Upload(filename=part.filename or field, sha256=blobs.put(part.path, part.digest.hexdigest()))
        for field, part in files.items()
    }
    return Submission(name=name, options=options, **uploads)
