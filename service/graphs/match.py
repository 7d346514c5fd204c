"""Proves that a converted graph still gives the original's answers."""

from collections.abc import Callable, Sequence

import numpy as np

from calibrators.arrays import Array, Feed
from calibrators.distance import Distance
from service.errors import OctavoError, brief

# Reordered float32 arithmetic stays far above this, and INT8 never comes near it.
_LEAST_SQNR_DB = 60.0
_NEGLIGIBLE_ERROR = 1e-6
# An ArgMax may break a near tie the other way.
_MOST_UNEQUAL_INTEGERS = 1e-3

Runner = Callable[[Feed], dict[str, Array]]
Answers = list[dict[str, Array]]


def original_answers(original: Runner, feeds: Sequence[Feed]) -> Answers:
    try:
        answers = [original(feed) for feed in feeds]
    except Exception as error:
        message = f"The original model fails on the dataset's samples: {brief(error)}"
        hint = "Give samples that the model can run, with the shapes and value ranges that it expects."
        raise OctavoError("invalid_dataset", message, hint) from error
    for name in answers[0]:
        values = [answer[name] for answer in answers]
        if all(v.dtype.kind == "f" and v.size and np.isnan(v).all() for v in values):
            hint = "Check its weights for NaN, and that the samples are scaled as in training."
            raise OctavoError("invalid_model", f"The original model answers only NaN for {name}.", hint)
    return answers


def check_match(converted: Runner, feeds: Sequence[Feed], expected: Answers) -> dict[str, Distance]:
    distances = {name: Distance() for name in expected[0]}
    for feed, answer in zip(feeds, expected, strict=True):
        try:
            result = converted(feed)
        except Exception as error:
            raise mismatch(f"it fails where the original runs: {brief(error)}") from error
        for name, distance in distances.items():
            distance.add(answer[name], result[name])
    faults = [
        f"{name} {fault}" for name, distance in distances.items() if (fault := _fault(distance, expected[0][name]))
    ]
    if faults:
        raise mismatch("; ".join(faults))
    return distances


def mismatch(cause: str) -> OctavoError:
    hint = (
        "If the model has random operations, such as dropout, export it for inference. "
        "Otherwise name earlier tensors in the option outputs to find the operation that converts wrongly."
    )
    return OctavoError("graph_mismatch", f"The converted graph does not match the original: {cause}.", hint)


def _fault(distance: Distance, example: Array) -> str | None:
    if distance.fault:
        return distance.fault
    if example.dtype.kind != "f":
        is_close = distance.unequal_share <= _MOST_UNEQUAL_INTEGERS
        return None if is_close else f"differs in {distance.unequal_share:.1%} of its values"
    if distance.sqnr_db >= _LEAST_SQNR_DB or distance.largest_error <= _NEGLIGIBLE_ERROR:
        return None
    return f"is off by up to {distance.largest_error:.3g} ({distance.sqnr_db:.1f} dB, under {_LEAST_SQNR_DB:.0f})"
