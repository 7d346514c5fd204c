"""What a user should hear about an engine that was run."""

from collections.abc import Iterator, Sequence

from service.errors import OctavoError
from service.pipeline.manifest import Engine
from service.pipeline.options import Precision


def warnings(engine: Engine, precision: Precision) -> Iterator[str]:
    if (check := engine.check) is None or not check.passed:
        return
    title = f"The {engine.target} engine" + (f" of {engine.segment}" if engine.segment != "model" else "")
    if missed := [output.name for output in check.outputs if not output.passed]:
        samples = f"the {check.samples} golden samples"
        yield f"{title} misses the budget for {missed[0]} on {samples}, but is about as close there as the simulation."
    known = {name: count for name, count in check.precisions.items() if name != "unknown"}
    if precision == "int8" and known and "int8" not in known and engine.build.dla_core is None:
        yield f"{title} runs no layer in INT8 on the {check.machine.gpu}."
    if check.int8_worth_it is False:
        times = f"{check.timings.milliseconds:.3g} ms, against {check.timings.fp16_milliseconds:.3g} ms in FP16"
        yield f"INT8 is not worth it on the {check.machine.gpu}. {title} takes {times}."


def wrong_engine(
    engine: Engine, errors: Sequence[str], precision: Precision, is_fp32_right: bool | None
) -> OctavoError:
    assert engine.check is not None
    message = f"The {engine.target} engine is wrong on the {engine.check.machine.gpu}: {'; '.join(errors[:3])}."
    hint = "Try another build.optimization_level or another release of TensorRT, and report it to NVIDIA."
    if is_fp32_right:
        message += (
            f" An FP32 engine of the same graph is right, so the fault lies in how TensorRT computes {precision}."
        )
        hint = "Keep layers float with calibration.exclude, or use a higher precision."
        if len(engine.built_from) > 1:
            hint += " From a cache, TensorRT may make more tensors INT8 than the simulation did."
    elif is_fp32_right is not None:
        message += (
            " An FP32 engine of the same graph is wrong too, so the fault is the builder's, and not the quantization's."
        )
    elif precision != "fp32":
        message += " An FP32 engine, which would have shown whose fault it is, could not be built and run."
    return OctavoError("engine_mismatch", message, hint)
