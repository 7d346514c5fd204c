"""Quantizes a case with another tool, in that tool's environment.

python benchmarks/peers.py modelopt|onnxruntime METHOD CASE OUT.onnx
"""

import sys
from pathlib import Path

import numpy as np
import onnx


def arrays(case):
    data = np.load(case / "calibration.npz")
    inputs = onnx.load(case / "model.onnx").graph.input
    batch = inputs[0].type.tensor_type.shape.dim[0].dim_value
    return {value.name: data[value.name.removesuffix(":0")] for value in inputs}, batch or 8


def modelopt(method, case, out):
    from modelopt.onnx.quantization import quantize

    options = {"calibration_method": method, "calibration_eps": ["cpu"], "high_precision_dtype": "fp32"}
    quantize(str(case / "model.onnx"), "int8", calibration_data=arrays(case)[0], output_path=str(out), **options)


def onnxruntime(method, case, out):
    from onnxruntime import quantization

    data, batch = arrays(case)
    count = len(next(iter(data.values())))
    feeds = ({name: values[at : at + batch] for name, values in data.items()} for at in range(0, count, batch))

    class Reader(quantization.CalibrationDataReader):
        def get_next(self):
            return next(feeds, None)

    quantization.quantize_static(
        case / "model.onnx",
        out,
        Reader(),
        per_channel=True,
        op_types_to_quantize=["Conv", "Gemm", "MatMul"],
        calibrate_method=quantization.CalibrationMethod[method],
        # What TensorRT needs: symmetric INT8, float biases, and pairs on inputs only.
        extra_options={
            "ActivationSymmetric": True,
            "QuantizeBias": False,
            "AddQDQPairToWeight": True,
            "OpTypesToExcludeOutputQuantization": ["Conv", "Gemm", "MatMul"],
        },
    )


if __name__ == "__main__":
    {"modelopt": modelopt, "onnxruntime": onnxruntime}[sys.argv[1]](sys.argv[2], Path(sys.argv[3]), Path(sys.argv[4]))
