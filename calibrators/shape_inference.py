"""ONNX's shape inference, without sending it the weights."""

import math

import onnx

# Only small constants, such as a Reshape's target, decide shapes.
_MOST_VALUES_READ = 1 << 12


def infer_shapes(model: onnx.ModelProto, *, data_prop: bool = False) -> onnx.ModelProto:
    """A copy with the types and shapes of its tensors. Serializing the weights would take most of the time."""
    graph, light = model.graph, onnx.ModelProto()
    _copy_fields(model, light, but="graph")
    _copy_fields(graph, light.graph, but="initializer")
    heavy = {at for at, tensor in enumerate(graph.initializer) if _is_weight(tensor)}
    light.graph.initializer.extend(
        onnx.TensorProto(name=tensor.name, data_type=tensor.data_type, dims=tensor.dims) if at in heavy else tensor
        for at, tensor in enumerate(graph.initializer)
    )
    inferred = onnx.shape_inference.infer_shapes(light, data_prop=data_prop)
    for at in heavy:
        inferred.graph.initializer[at].CopyFrom(graph.initializer[at])
    return inferred


def _is_weight(tensor: onnx.TensorProto) -> bool:
    return tensor.data_type == onnx.TensorProto.FLOAT and math.prod(tensor.dims) > _MOST_VALUES_READ


def _copy_fields(source: onnx.ModelProto | onnx.GraphProto, copy: onnx.ModelProto | onnx.GraphProto, but: str) -> None:
    for field, value in source.ListFields():
        if field.name == but:
            continue
        if hasattr(value, "extend"):
            getattr(copy, field.name).extend(value)
        else:
            setattr(copy, field.name, value)
