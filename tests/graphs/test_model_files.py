import io
import pickle

import numpy as np
import onnx
import pytest

from tests.support.jobs import convert, refusal
from tests.support.models import classifier, graph, noise, pictures


def npz_bytes():
    buffer = io.BytesIO()
    np.savez(buffer, x=np.zeros(3))
    return buffer.getvalue()


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"", "empty"),
        (b"just some words", "not in a format"),
        (classifier().SerializeToString()[:900], "cut short"),
        (b"version https://git-lfs.github.com/spec/v1\n", "Git LFS"),
        (b"\n<!DOCTYPE html><html>", "web page"),
        (b"\x1c\0\0\0TFL3" + bytes(20), "TensorFlow Lite"),
        (pickle.dumps({"weights": 1}), "pickle"),
        (npz_bytes(), "NumPy"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_file_that_is_no_model_is_called_what_it_is(tmp_path, content, cause):
    failure = refusal(convert, tmp_path, content, {"x": pictures(4)})
    assert failure.code == "invalid_model"
    assert cause in failure.message


def test_an_old_opset_is_raised_and_weights_listed_as_inputs_are_not_inputs(tmp_path):
    model = graph(
        "(float[1,4,6,6] x, float[4,4,1,1] w) => (float[1,4,6,6] y) { a = Conv(x, w) y = Clip<min=0.0, max=6.0>(a) }",
        opset=8,
        w=(4, 4, 1, 1),
    )
    model.ir_version = 3
    version = convert(tmp_path, model, {"x": noise(20, 4, 6, 6)})
    assert [spec["name"] for spec in version.manifest["inputs"]] == ["x"]
    assert [(entry.domain, entry.version) for entry in version.graph().opset_import] == [("", 17)]
    onnx.checker.check_model(version.graph(), full_check=True)


def test_an_inner_onnx_tensor_can_be_the_output(tmp_path):
    version = convert(tmp_path, classifier(), {"x": pictures(20)}, outputs=["flat:0"])
    assert version.manifest["outputs"] == [{"name": "flat", "dtype": "float32", "shape": [None, 8]}]
