"""Frozen TensorFlow graphs, and TensorFlow's own answers for them."""

from contextlib import contextmanager

import numpy as np
import tensorflow.compat.v1 as tf

from tests.support.models import noise, save


@contextmanager
def building(control_flow_v2=False):
    """Yields a GraphDef that is filled in when the block ends."""
    graph_def = tf.GraphDef()
    (tf.enable_control_flow_v2 if control_flow_v2 else tf.disable_control_flow_v2)()
    try:
        with tf.Graph().as_default() as graph:
            yield graph_def
    finally:
        tf.enable_control_flow_v2()
    graph_def.CopyFrom(graph.as_graph_def())


def conv(x, channels, name, stride=1):
    inputs = x.shape[-1]
    weights = noise(3, 3, inputs, channels, seed=sum(name.encode())) / np.float32(np.sqrt(9 * inputs))
    return tf.nn.conv2d(x, tf.identity(weights), stride, "SAME", name=name)


def dense(x, units, name):
    inputs = x.shape[-1]
    weights = noise(inputs, units, seed=sum(name.encode())) / np.float32(np.sqrt(inputs))
    return tf.nn.bias_add(tf.matmul(x, weights), noise(units) / 10, name=name)


def norm_parameters(channels):
    gamma, beta, mean, spread = noise(4, channels, seed=channels) / 4
    return gamma + 1, beta, mean, np.abs(spread) + 1


def answers(graph_def, feed, outputs):
    with tf.Graph().as_default(), tf.Session(config=tf.ConfigProto(allow_soft_placement=True)) as session:
        tf.import_graph_def(graph_def, name="")
        return session.run({name: name for name in outputs}, feed)


def with_a_tensorflow_start(folder):
    """The paths of a model whose first operation ONNX lacks, and of data for it."""
    with building() as graph:
        x = tf.math.lgamma(tf.abs(tf.placeholder(tf.float32, [None, 6, 6, 3], "x")) + 2)
        tf.nn.relu(conv(tf.nn.relu(conv(x, 4, "a")), 4, "b"), "y")
    return save(folder, graph, {"x": noise(48, 6, 6, 3)})
