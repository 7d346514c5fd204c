"""A model repository for Triton Inference Server."""

from collections.abc import Iterator, Mapping, Sequence

from service.errors import OctavoError, listing
from service.layouts.layout import Layout
from service.pipeline.manifest import Engine, Manifest, Segment
from service.tensors import TensorSpec

_TYPES = {"float16": "FP16", "float32": "FP32", "float64": "FP64"}
_PLATFORMS = {
    "tensorrt": ("tensorrt_plan", "model.plan"),
    "onnxruntime": ("onnxruntime_onnx", "model.onnx"),
    "tensorflow": ("tensorflow_graphdef", "model.graphdef"),
}


def triton_layout(manifest: Manifest, target: str | None) -> Layout:
    """One model, or for several segments one each and an ensemble under the model's name."""
    engines = {engine.segment: engine for engine in _standard_engines(manifest, target)}
    layout, number, is_whole = Layout(), manifest.version or 1, len(manifest.segments) == 1
    edges = {segment.name: _edges(segment, engines.get(segment.name)) for segment in manifest.segments}
    for segment in manifest.segments:
        name, engine = manifest.name if is_whole else f"{manifest.name}_{segment.name}", engines.get(segment.name)
        platform, filename = _PLATFORMS[segment.runtime]
        batch = _largest_batch(manifest, engine) if is_whole and engine else 0
        lines = list(_header(name, platform, batch, *edges[segment.name]))
        if engine is None:
            lines.append("instance_group [ { kind: KIND_CPU } ]")
        layout.files[f"{name}/config.pbtxt"] = "\n".join([*lines, ""]).encode()
        layout.files[f"{name}/{number}/{filename}"] = engine.file if engine else segment.graph
        if segment.runtime == "tensorflow":
            layout.warnings.append(f"{name} needs Triton's TensorFlow backend, which recent images leave out.")
    if not is_whole:
        layout.files[f"{manifest.name}/config.pbtxt"] = "\n".join([*_ensemble(manifest, edges), ""]).encode()
        layout.files[f"{manifest.name}/{number}/.keep"] = b""  # even an ensemble needs a version's folder
    first = next(iter(engines.values()))
    layout.warnings.append(f"Triton must have the same TensorRT as the plan. {first.loads_on}")
    if first.build.version_compatible:
        layout.warnings.append("Start Triton with --backend-config=tensorrt,version-compatible=true.")
    return layout


def _standard_engines(manifest: Manifest, target: str | None) -> list[Engine]:
    candidates = [e for e in (manifest.engines_for(target) if target else manifest.engines) if e.runtime == "tensorrt"]
    if len(targets := list(dict.fromkeys(engine.target for engine in candidates))) > 1:
        raise OctavoError("ambiguous_engine", f"Triton could use {listing(targets)}.", "Name one as the target.")
    if not candidates:
        ref = f"{manifest.name}@{manifest.version}"
        hint = (
            "On Triton's GPU, with the TensorRT of its image, run: "
            f"octavo pull {ref} --out v && octavo build v --out built --target triton --publish"
        )
        raise OctavoError("unsupported_layout", "Triton cannot load a plan of TensorRT-RTX.", hint)
    return candidates


Edges = tuple[list[TensorSpec], list[TensorSpec]]


def _edges(segment: Segment, engine: Engine | None) -> Edges:
    """An engine's are as it binds them, which on TensorRT 8 is int32 for int64."""
    bound = {spec.name: spec for spec in engine.check.bindings} if engine and engine.check else {}
    inputs, outputs = ([bound.get(spec.name, spec) for spec in side] for side in (segment.inputs, segment.outputs))
    return inputs, outputs


def _largest_batch(manifest: Manifest, engine: Engine) -> int:
    """0 unless the first axis of every input and output was seen to count samples, from one up."""
    seen = {check.bound: check.shapes for check in engine.check.shapes} if engine.check else {}
    firsts = [{shape[0] if shape else 0 for shape in seen.get(bound, {}).values()} for bound in ("min", "max")]
    is_free = engine.check and all(spec.shape and spec.shape[0] is None for spec in engine.check.bindings)
    return firsts[1].pop() if is_free and not manifest.whole_feeds and firsts[0] == {1} and len(firsts[1]) == 1 else 0


def _header(
    name: str, platform: str, batch: int, inputs: Sequence[TensorSpec], outputs: Sequence[TensorSpec]
) -> Iterator[str]:
    yield from (f"name: {_quoted(name)}", f'platform: "{platform}"', f"max_batch_size: {batch}")
    for side, specs in (("input", inputs), ("output", outputs)):
        for spec in specs:
            if spec.shape is None:
                message = f"Triton needs the rank of {spec.name}, which is not known."
                raise OctavoError("unsupported_layout", message, "Give its shape in the option inputs.")
            dims = [-1 if length is None else length for length in spec.shape[1 if batch else 0 :]]
            shape = f"dims: {dims}" if dims else "dims: [1] reshape { shape: [] }"
            kind = _TYPES.get(spec.dtype, spec.dtype.upper())
            yield f"{side} {{ name: {_quoted(spec.name)} data_type: TYPE_{kind} {shape} }}"


def _ensemble(manifest: Manifest, edges: Mapping[str, Edges]) -> Iterator[str]:
    specs: dict[str, TensorSpec] = {}
    for spec in (spec for sides in edges.values() for side in sides for spec in side):
        if specs.setdefault(spec.name, spec).dtype != spec.dtype:
            message = f"{spec.name} is {specs[spec.name].dtype} in one segment and {spec.dtype} in another."
            raise OctavoError("unsupported_layout", message, "Build with TensorRT 10 or later, which has int64.")
    inputs, outputs = ([specs[s.name] for s in side if s.name in specs] for side in (manifest.inputs, manifest.outputs))
    yield from _header(manifest.name, "ensemble", 0, inputs, outputs)
    read = {spec.name for taken, _ in edges.values() for spec in taken} | {spec.name for spec in outputs}
    yield "ensemble_scheduling {"
    for segment, (taken, made) in edges.items():
        yield f"  step {{\n    model_name: {_quoted(f'{manifest.name}_{segment}')}\n    model_version: -1"
        for side, names in (("input", [s.name for s in taken]), ("output", [s.name for s in made if s.name in read])):
            yield from (f"    {side}_map {{ key: {_quoted(name)} value: {_quoted(name)} }}" for name in names)
        yield "  }"
    yield "}"


def _quoted(text: str) -> str:
    plain = (chr(byte) if 32 <= byte < 127 and byte not in b'"\\' else f"\\{byte:03o}" for byte in text.encode())
    return '"' + "".join(plain) + '"'
