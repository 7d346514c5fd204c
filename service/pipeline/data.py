"""Opens a job's datasets and refuses data that cannot calibrate the model."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from service.datasets.dataset import Dataset
from service.datasets.formats import open_dataset
from service.datasets.survey import InputSummary, Survey
from service.errors import OctavoError
from service.pipeline.options import Mode
from service.pipeline.progress import Progress
from service.pipeline.workspace import InputFile, Request, Workspace
from service.tensors import TensorSpec

_FEW_SAMPLES = 32
# Pixels in 0..255 beside normalized ones differ by a factor of 50 or more.
_WHOLLY_DIFFERENT_SPREAD = 10
_SUSPECT_SPREAD = 1.7


def open_datasets(
    request: Request, inputs: Sequence[TensorSpec], workspace: Workspace
) -> tuple[Dataset, Dataset | None]:
    """The calibration data, and the validation data if there is any."""

    def open_one(file: InputFile) -> Dataset:
        return open_dataset(file.path, file.filename, inputs, workspace.scratch)

    dataset = open_one(request.dataset)
    with about_validation():
        return dataset, open_one(request.validation) if request.validation else None


@contextmanager
def about_validation() -> Iterator[None]:
    """Makes errors say which of the two datasets they mean."""
    try:
        yield
    except OctavoError as error:
        error.failure.message = f"In the validation data: {error.failure.message}"
        raise


def check_signal(found: Survey, progress: Progress) -> None:
    summaries = found.inputs.values()
    if all(summary.low == summary.high for summary in summaries):
        message = f"The dataset has no signal: every value is {next(iter(summaries)).low:g}."
        raise OctavoError("invalid_dataset", message, "Calibrate on real inputs, like those seen in use.")
    samples, distinct = len(found.digests), len(set(found.digests))
    if distinct < samples:
        progress.warn(f"{samples - distinct} of the {samples} samples are duplicates of others.")
    if distinct < _FEW_SAMPLES:
        progress.warn(f"Too few samples ({distinct}) for dependable ranges; a few hundred are usual.")


def check_validation(
    inputs: Sequence[TensorSpec], calibration: Survey, validation: Survey, mode: Mode, progress: Progress
) -> None:
    if shared := len(set(calibration.digests) & set(validation.digests)):
        progress.warn(f"{shared} validation samples are also calibration samples, which flatters the result.")
    for spec in inputs:
        ours, theirs = calibration.inputs[spec.name], validation.inputs[spec.name]
        if not (spec.dtype.startswith("float") or spec.dtype == "uint8"):
            continue  # ids and masks have no scale
        factor = _spread_factor(ours, theirs)
        is_shifted = abs(ours.mean - theirs.mean) > max(ours.deviation, theirs.deviation) > 0
        message = (
            f"The input {spec.name} spans {ours.low:.4g}..{ours.high:.4g} in the calibration data "
            f"but {theirs.low:.4g}..{theirs.high:.4g} in the validation data."
        )
        hint = "Preprocess both as the model's inputs will be in use."
        if factor >= _WHOLLY_DIFFERENT_SPREAD and mode not in ("report", "off"):
            raise OctavoError("data_scale_mismatch", message, hint)
        if factor >= _SUSPECT_SPREAD or is_shifted:
            progress.warn(f"{message} {hint}")


def _spread_factor(first: InputSummary, second: InputSummary) -> float:
    """How many times wider one is than the other, by both its extremes and its typical values."""
    factors = []
    for pair in ((first.deviation, second.deviation), (first.high - first.low, second.high - second.low)):
        factors.append(max(pair) / min(pair) if min(pair) > 0 else 1)
    return min(factors)
