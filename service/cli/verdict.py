"""The few lines that say whether an engine is fit to ship."""

from collections.abc import Iterator, Sequence
from pathlib import Path

from calibrators.findings import Finding
from service.cli.display import printable, tell
from service.engines.checks import EngineCheck
from service.files import size_text
from service.pipeline.manifest import MANIFEST, Manifest
from service.pipeline.report import REPORT, Report
from service.pipeline.workspace import read_record

_DATA = {"validation": "validation", "held_out": "held-out", "calibration": "calibration"}
_MOST_OUTPUTS = 6


def show_folder(folder: Path, as_json: bool) -> None:
    show_verdict(read_record(folder / MANIFEST, Manifest), read_record(folder / REPORT, Report), str(folder), as_json)


def show_verdict(manifest: Manifest, report: Report | None, place: str, as_json: bool = False) -> None:
    for warning in manifest.verdict.warnings:
        tell(f"warning: {warning}")
    if as_json or report is None:
        return print(manifest.to_json(), end="")
    accuracy = report.accuracy
    title = manifest.name if manifest.version is None else f"{manifest.name} version {manifest.version}"
    if accuracy.data is None:
        lines = [f"{title}: accuracy was not measured."]
    else:
        result = "kept its accuracy budget" if accuracy.passed else "MISSED its accuracy budget"
        lines = [f"{title}: {result}, simulated on CPU with {accuracy.samples} {_DATA[accuracy.data]} samples."]
    lines += _output_lines(accuracy.outputs)
    precision = report.calibration.precision
    share = f"{manifest.verdict.int8_share:.1%} of the multiply-adds are INT8."
    lines.append(f"  {share}" if precision == "int8" else f"  The precision is {precision}.")
    for engine in manifest.engines:
        check = engine.check
        state = (
            f"run on the {check.machine.gpu}{'' if check.passed else ', and WRONG'}"
            if check
            else "built, not run on a GPU"
        )
        lines += [
            f"Engine: {place}/{engine.file} ({state})",
            *(check_lines(check) if check else ()),
            f"  {engine.loads_on}",
        ]
        if engine.runtime == "tensorrt-rtx":
            lines.append("  For those, run `octavo build` on that machine, or this beside the version's files:")
            lines.append(f"  {engine.build_elsewhere}")
    return print(printable("\n".join(lines)))


def check_lines(check: EngineCheck) -> Iterator[str]:
    yield f"  It ran {check.samples} golden samples, and its min, opt and max shapes."
    yield from _output_lines(check.outputs)
    counts = ", ".join(f"{count} {name}" for name, count in check.precisions.items()) or "none listed"
    yield f"  It loads in {check.timings.load_seconds:.2f} s, and holds {size_text(check.device_bytes)} of the GPU."
    yield f"  Its layers: {counts}."
    if (ours := check.timings.milliseconds) is not None:
        theirs, worth = check.timings.fp16_milliseconds, "worth it" if check.int8_worth_it else "not worth it"
        yield f"  It takes {ours:.3g} ms" + (
            f", against {theirs:.3g} ms in FP16: INT8 is {worth} here." if theirs else "."
        )


def _output_lines(outputs: Sequence[Finding]) -> Iterator[str]:
    for output in sorted(outputs, key=lambda output: output.passed)[:_MOST_OUTPUTS]:
        line = f"  {output.name} ({output.kind}): {output.summary}."
        if output.top1 is not None and output.top1_float is not None:
            line += f" Top-1 is {output.top1:.1%}, against {output.top1_float:.1%} in float."
        yield line
    if len(outputs) > _MOST_OUTPUTS:
        yield f"  {len(outputs) - _MOST_OUTPUTS} more outputs are in report.json."
