"""The few lines that say whether an engine is fit to ship."""

from calibrators.findings import Finding
from service.cli.display import printable, tell
from service.pipeline.manifest import Manifest
from service.pipeline.report import Report

_DATA = {"validation": "validation", "held_out": "held-out", "calibration": "calibration"}
_MOST_OUTPUTS = 6


def show_verdict(manifest: Manifest, report: Report, place: str) -> None:
    for warning in manifest.verdict.warnings:
        tell(f"warning: {warning}")
    accuracy = report.accuracy
    title = manifest.name if manifest.version is None else f"{manifest.name} version {manifest.version}"
    if accuracy.data is None:
        lines = [f"{title}: accuracy was not measured."]
    else:
        result = "kept its accuracy budget" if accuracy.passed else "MISSED its accuracy budget"
        lines = [f"{title}: {result}, simulated on CPU with {accuracy.samples} {_DATA[accuracy.data]} samples."]
    outputs = sorted(accuracy.outputs, key=lambda output: output.passed)
    lines += map(_output_line, outputs[:_MOST_OUTPUTS])
    if len(outputs) > _MOST_OUTPUTS:
        lines.append(f"  {len(outputs) - _MOST_OUTPUTS} more outputs are in report.json.")
    precision = report.calibration.precision
    share = f"{manifest.verdict.int8_share:.1%} of the multiply-adds are INT8."
    lines.append(f"  {share}" if precision == "int8" else f"  The precision is {precision}.")
    for engine in manifest.engines:
        state = "run on a GPU" if engine.executed else "built, not run on a GPU"
        lines += [f"Engine: {place}/{engine.file} ({state})", f"  {engine.loads_on}"]
        lines.append(f"  For those, run this beside the version's files, on that machine:\n  {engine.build_elsewhere}")
    print(printable("\n".join(lines)))


def _output_line(output: Finding) -> str:
    line = f"  {output.name} ({output.kind}): {output.summary}."
    if output.top1 is not None and output.top1_float is not None:
        line += f" Top-1 is {output.top1:.1%}, against {output.top1_float:.1%} in float."
    return line
