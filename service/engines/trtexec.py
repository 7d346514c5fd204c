"""The trtexec command that builds the same engine."""

import shlex
from collections.abc import Iterator

from service.engines.builder import Build


def trtexec_command(graph: str, plan: str, build: Build, *, strongly_typed: bool, cache: str | None = None) -> str:
    words = ["trtexec", f"--onnx={graph}", *_precision(build, strongly_typed, cache), f"--saveEngine={plan}"]
    for bound in ("min", "opt", "max") if build.profile else ():
        # trtexec splits at colons, except inside single quotes.
        shapes = (
            (f"'{name}'" if ":" in name else name) + ":" + "x".join(map(str, getattr(shapes, bound)))
            for name, shapes in build.profile.items()
        )
        words.append(f"--{bound}Shapes={','.join(shapes)}")
    words.append(f"--memPoolSize=workspace:{max(build.workspace >> 20, 1)}")
    return " ".join(map(_quoted, [*words, *_options(build)]))


def _precision(build: Build, strongly_typed: bool, cache: str | None) -> list[str]:
    if strongly_typed:
        return ["--stronglyTyped"]
    uses_fp16 = build.fp16 or build.options.dla_core is not None
    return ["--int8"] * build.int8 + ["--fp16"] * uses_fp16 + [f"--calib={cache}"] * bool(cache)


def _options(build: Build) -> Iterator[str]:
    options = build.options
    if options.optimization_level != type(options)().optimization_level:
        yield f"--builderOptimizationLevel={options.optimization_level}"
    if options.version_compatible:
        yield "--versionCompatible"
    if options.hardware_compatibility != "none":
        level = "ampere+" if options.hardware_compatibility == "ampere_plus" else "sameComputeCapability"
        yield f"--hardwareCompatibilityLevel={level}"
    if options.dla_core is not None:
        yield f"--useDLACore={options.dla_core}"
        yield from ["--allowGPUFallback"] * options.gpu_fallback


def _quoted(word: str) -> str:
    # shlex would spell each single quote with five characters.
    is_plain = shlex.quote(word.replace("'", "")) == word.replace("'", "")
    return f'"{word}"' if "'" in word and is_plain else shlex.quote(word)
