import numpy as np
import pytest
import tensorflow.compat.v1 as tf

from tests.support import models, tf_graphs
from tests.support.jobs import convert, refusal, sqnr
from tests.support.models import noise, op_types

DATA = {"image": noise(40, 8, 8, 3)}


@pytest.fixture(scope="module")
def messy():
    """Two outputs, behind everything that a training script leaves in a graph."""
    with tf_graphs.building() as graph_def:
        x = tf.identity(tf.placeholder(tf.float32, [None, 8, 8, 3], "image"))
        tf.placeholder(tf.int32, [None], "unused")
        with tf.device("/gpu:3"):
            x = tf_graphs.conv(x, 8, "stem")
        x = tf.nn.fused_batch_norm(x, *tf_graphs.norm_parameters(8), is_training=False)[0]
        x = tf.check_numerics(tf.nn.relu(x, "stem_relu"), "bad")
        x = tf.nn.depthwise_conv2d(x, noise(3, 3, 8, 1) / 3, [1] * 4, "SAME")
        gamma, beta, mean, variance = map(tf.constant, tf_graphs.norm_parameters(8))
        x = tf.nn.relu6(tf.nn.batch_normalization(x, mean, variance, beta, gamma, 1e-3, "norm"))
        with tf.control_dependencies([tf.assert_less(tf.reduce_max(x), 7.0)]):
            pooled = tf.reduce_mean(x, [1, 2])
        tf.identity(tf.nn.softmax(tf_graphs.dense(pooled, 5, "logits")), "scores")
        tf.identity(tf_graphs.dense(pooled, 4, "embed"), "embedding")
        tf.add(tf.constant(1.0), 2.0, "dead")
        tf.no_op("init")
    return graph_def


def test_a_messy_graph_comes_out_clean_with_tensorflows_answers(tmp_path, messy):
    version = convert(tmp_path, messy, DATA)
    assert version.manifest["inputs"] == [{"name": "image:0", "dtype": "float32", "shape": [None, 8, 8, 3]}]
    assert [(o["name"], o["shape"]) for o in version.manifest["outputs"]] == [
        ("scores:0", [None, 5]),
        ("embedding:0", [None, 4]),
    ]
    model = version.graph("model.float.onnx")
    assert not {"Identity", "BatchNormalization", "Mul", "Sub", "Constant"} & set(op_types(model))
    assert {"stem_relu:0", "norm/add_1:0"} <= {name for node in model.graph.node for name in node.output}
    feed = {"image:0": noise(5, 8, 8, 3, seed=9)}
    for name, expected in tf_graphs.answers(messy, feed, ["scores:0", "embedding:0"]).items():
        assert sqnr(expected, version.run(feed, "model.float.onnx")[name]) > 100
        assert sqnr(expected, version.run(feed)[name]) > 20
    assert {"tensorflow", "tf2onnx", "onnxruntime", "tensorrt-rtx"} <= set(version.manifest["software"])


def test_an_inner_tensor_can_be_the_output(tmp_path, messy):
    version = convert(tmp_path, messy, DATA, outputs=["stem_relu"])
    assert version.manifest["outputs"] == [{"name": "stem_relu:0", "dtype": "float32", "shape": [None, 8, 8, 8]}]


def test_a_wrong_name_gets_the_likely_one(tmp_path, messy):
    failure = refusal(convert, tmp_path, messy, DATA, outputs=["score"])
    assert failure.code == "invalid_options"
    assert "scores:0" in failure.hint


def test_variables_that_were_never_frozen_are_named(tmp_path):
    with tf_graphs.building() as graph_def:
        tf.matmul(tf.placeholder(tf.float32, [None, 4], "x"), tf.Variable(noise(4, 4), name="kernel"))
    failure = refusal(convert, tmp_path, graph_def, {"x": noise(8, 4)})
    assert failure.code == "invalid_model"
    assert "kernel" in failure.message


def test_a_conversion_that_changes_the_answers_is_worked_around_or_fails_the_job(tmp_path, messy, monkeypatch):
    monkeypatch.setattr("service.graphs.fold_affine._scaled_weight", lambda layer, weight, scale: weight)
    version = convert(tmp_path, messy, DATA, precision="fp32", minimum_segment_size=1)
    assert "tensorflow" in version.runtimes
    assert all(output["sqnr_db"] > 100 for output in version.report["accuracy"]["outputs"])

    scaled = models.graph("(float[N,4] x) => (float[N,4] y) { m = MatMul(x, w) y = Mul(m, s) }", w=(4, 4), s=noise(4))
    failure = refusal(convert, tmp_path, scaled, {"x": noise(8, 4)})
    assert (failure.code, "y is off" in failure.message) == ("graph_mismatch", True)


def test_a_model_that_answers_nan_is_refused(tmp_path):
    with tf_graphs.building() as graph_def:
        tf.matmul(tf.placeholder(tf.float32, [None, 4], "x"), np.full((4, 4), np.nan, np.float32))
    assert "NaN" in refusal(convert, tmp_path, graph_def, {"x": noise(8, 4)}).message
