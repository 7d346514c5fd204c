import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import pytest

from calibrators import Budget, quantize
from tests.support.models import classifier, graph, noise, pictures

FEEDS = [{"x": pictures(4, seed=at)} for at in range(20)]


def test_the_documented_example_runs_without_the_service(tmp_path):
    page = (Path(__file__).parents[2] / "docs/calibrators.md").read_text()
    onnx.save(classifier(), tmp_path / "model.onnx")
    np.save(tmp_path / "pictures.npy", pictures(128))
    code = re.search(r"```python\n(.*?)```", page, re.DOTALL)[1].replace('"input"', '"x"')
    code += "import sys; assert not any(name.startswith('service') for name in sys.modules)"
    printed = subprocess.run(
        [sys.executable, "-c", code], cwd=tmp_path, capture_output=True, text=True, check=True
    ).stdout
    assert printed.startswith(("True 1.0", "True 0.99"))
    assert "QuantizeLinear" in {node.op_type for node in onnx.load(tmp_path / "model.int8.onnx").graph.node}


def test_a_budget_that_cannot_be_kept_is_reported():
    result = quantize(classifier(), FEEDS, budget=Budget("tensor", min_sqnr_db=150), repair=False, exclude="stem")
    assert (result.passed, list(result.float_layers), result.cache[:4]) == (False, ["stem"], b"TRT-")


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ({"feeds": []}, "no feeds"),
        ({"feeds": [{"x": np.ones((1, 3, 8, 8))}]}, "float32 array"),
        ({"feeds": [FEEDS[0], {"x": FEEDS[0]["x"] * np.float32("nan")}]}, "feed 1 has a NaN"),
        ({"feeds": FEEDS, "method": "kl"}, "entropy"),
        ({"feeds": FEEDS, "budget": {"y": Budget()}}, "probabilities"),
    ],
)
def test_bad_arguments(arguments, words):
    with pytest.raises(ValueError, match=words):
        quantize(classifier(), **arguments)


def test_weights_in_constant_nodes_give_the_same_result():
    model = classifier()
    nodes = [onnx.helper.make_node("Constant", [], [f"{t.name}_0"], value=t) for t in model.graph.initializer]
    nodes += [onnx.helper.make_node("Identity", [f"{t.name}_0"], [t.name]) for t in model.graph.initializer]
    del model.graph.initializer[:]
    for node in reversed(nodes):
        model.graph.node.insert(0, node)
    assert quantize(model, FEEDS).findings == quantize(classifier(), FEEDS).findings


def test_a_resize_whose_sizes_were_worked_out_before_a_layer_can_be_refitted_and_repaired():
    model = graph(
        """(float[N,4,8,8] x) => (float[N,4,8,8] y) {
            sizes = Shape(x) small = Conv<strides=[2,2]>(x, w1) active = Relu(small) inner = Conv(active, w2)
            large = Resize(inner, "", "", sizes) y = Conv(large, w3)
        }""",
        **dict.fromkeys(("w1", "w2", "w3"), (4, 4, 1, 1)),
    )
    feeds = [{"x": noise(4, 4, 8, 8, seed=seed)} for seed in range(8)]
    result = quantize(model, feeds, budget=Budget(min_sqnr_db=38))
    assert (result.passed, len(result.float_layers) > 0) == (True, True)
