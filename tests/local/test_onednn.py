import os
import pathlib
import runpy
import subprocess
import sys

import numpy as np
import pytest
import tensorflow as tf

import tff_lite
from tff_lite.local import onednn
from tff_lite.local.runners import SessionRunner

pytestmark = pytest.mark.skipif(not onednn.is_available(), reason="oneDNN is absent or switched off")
nn, PADDING = tf.nn, [[0, 0], [1, 2], [0, 1], [0, 0]]
batch_norm = tf.compat.v1.nn.fused_batch_norm

# Each has the shapes of one example and of the weights, and how many of its ops become oneDNN's.
LAYERS = {
    "convolution": (lambda x, w: nn.conv2d(x, w, 1, "SAME"), (6, 7, 3), (3, 2, 3, 4), 3),
    "strided": (lambda x, w: nn.conv2d(x, w, [2, 3], "VALID"), (8, 9, 3), (3, 2, 3, 4), 3),
    "one pixel": (lambda x, w: nn.conv2d(x, w, 1, "SAME"), (1, 1, 1), (1, 1, 1, 1), 3),
    "twice": (lambda x, w: nn.conv2d(nn.conv2d(x, w, 2, "SAME"), w, 1, "SAME"), (6, 7, 3), (2, 2, 3, 3), 6),
    "dilated": (lambda x, w: nn.convolution(x, w, dilations=2), (9, 9, 3), (3, 3, 3, 4), 3),
    "padded": (lambda x, w: nn.conv2d(x, w, 1, PADDING), (6, 7, 3), (3, 2, 3, 4), 0),
    "3-D": (lambda x, w: nn.conv3d(x, w, [1, 2, 1, 1, 1], "SAME"), (4, 5, 6, 3), (2, 2, 2, 3, 4), 3),
    "depthwise": (lambda x, w: nn.depthwise_conv2d(x, w, [1] * 4, "SAME"), (6, 7, 3), (3, 3, 3, 2), 3),
    "maxima": (lambda x, w: nn.max_pool2d(x * w, 3, 2, "SAME"), (6, 7, 3), (3,), 2),
    "ties": (lambda x, w: nn.max_pool2d(x - tf.stop_gradient(x) + w, 2, 2, "VALID"), (4, 4, 3), (3,), 2),
    "maxima, 3-D": (lambda x, w: nn.max_pool3d(x * w, 2, 2, "VALID"), (4, 5, 6, 3), (3,), 2),
    "means": (lambda x, w: nn.avg_pool2d(x * w, 3, 2, "SAME"), (6, 7, 3), (3,), 2),
    "means, 3-D": (lambda x, w: nn.avg_pool3d(x * w, 2, 2, "SAME"), (4, 5, 6, 3), (3,), 2),
    "batch norm": (lambda x, w: batch_norm(x, w, -w)[0], (4, 5, 3), (3,), 2),
    "fixed norm": (lambda x, w: batch_norm(x, w, w, w, w * w, is_training=False)[0], (4, 5, 3), (3,), 2),
    "einsum": (lambda x, w: tf.einsum("bij,jkl->bkil", x, w), (4, 5), (5, 2, 3), 3),
    "batched product": (lambda x, w: tf.matmul(x, w, transpose_b=True), (2, 4, 5), (2, 3, 5), 3),
    "transpose": (lambda x, w: tf.transpose(x * w, [0, 3, 1, 2]), (2, 4, 5), (5,), 2),
}  # fmt: skip


def check_against_eager(fn, example, weights):
    """Returns how many ops became oneDNN's."""
    specs = tf.TensorSpec([None, *example]), tf.TensorSpec(weights)
    inner, rng = tf.function(fn), np.random.default_rng(0)
    runner = SessionRunner(tf.function(lambda *tensors: inner(*tensors)).get_concrete_function(*specs), 1)
    for batch in (3, 1, 2, 1):  # With new weights each time, which a kernel must not cache.
        arrays = [rng.normal(size=shape).astype(np.float32) for shape in ((batch, *example), weights)]
        for actual, expected in zip(runner(arrays), fn(*map(tf.constant, arrays)), strict=True):
            np.testing.assert_allclose(actual, expected.numpy(), rtol=1e-4, atol=1e-4, strict=True)
    functions = runner._session.graph.as_graph_def().library.function
    return sum(node.op.startswith("_Mkl") for function in functions for node in function.node_def)


@pytest.mark.parametrize("name", LAYERS)
def test_values_and_gradients_equal_tensorflows(name):
    layer, example, weights, named = LAYERS[name]

    def with_gradients(x, w):
        with tf.GradientTape() as tape:
            tape.watch([x, w])
            y = layer(x, w)
        return y, *tape.gradient(y, [x, w], tf.cos(y))

    assert check_against_eager(with_gradients, example, weights) == named


def test_groups_and_pools_over_channels_keep_their_kernels():
    def layers(x, w):
        return nn.conv2d(x, w, 1, "SAME"), nn.max_pool2d(x, [1, 1, 1, 2], [1, 1, 1, 2], "VALID")

    assert check_against_eager(layers, (5, 5, 4), (3, 3, 2, 6)) == 0


def test_what_xla_compiles_keeps_its_kernels():
    product = tf.function(lambda x, w: x @ w)
    compiled = tf.function(lambda x, w: product(x, w) + x @ w, jit_compile=True)
    assert check_against_eager(lambda x, w: [compiled(x, w), x @ w], (4,), (4, 5)) == 1


def test_a_single_image_avoids_the_reference_kernel():
    program = """
import numpy, tensorflow as tf
from tff_lite.local.runners import SessionRunner
inner = tf.function(lambda x: tf.nn.conv2d(x, tf.ones([3, 3, 8, 8]), 1, "SAME"))
function = tf.function(lambda x: inner(x)).get_concrete_function(tf.TensorSpec([None, 6, 6, 8]))
SessionRunner(function, 1)([numpy.ones([1, 6, 6, 8], "float32")])
"""
    env = os.environ | {"ONEDNN_VERBOSE": "1", "ONEDNN_MAX_CPU_ISA": "AVX2"}
    log = subprocess.check_output([sys.executable, "-c", program], env=env, text=True)
    [call] = [line for line in log.splitlines() if ",exec,cpu,convolution," in line]
    assert ",ref:" not in call


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux is asked for its processors")
@pytest.mark.parametrize(("flags", "setting"), [("avx avx2", None), ("avx2 avx512f avx512bw", "1")])
def test_the_users_own_work_gets_onednn_only_with_avx512(flags, setting, monkeypatch):
    monkeypatch.setattr(os, "environ", {})
    monkeypatch.setattr(pathlib.Path, "read_text", lambda _: f"flags : {flags}")
    runpy.run_path(tff_lite.__file__, run_name="another")
    assert os.environ.get("TF_ENABLE_ONEDNN_OPTS") == setting
