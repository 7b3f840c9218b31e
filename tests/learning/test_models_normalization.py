import keras
import numpy as np
import pytest
import tensorflow as tf

from tff_lite.learning.models.normalization import fused_call


@pytest.mark.parametrize("options", [{}, {"scale": False, "center": False}, {"epsilon": 1e-7}], ids=str)
@pytest.mark.parametrize(("shape", "offset"), [((5, 4, 3, 6), 0), ((5, 4, 3, 6), 100), ((1, 1, 1, 6), 0)])
def test_outputs_gradients_and_statistics_are_those_of_keras(shape, offset, options):
    rng = np.random.default_rng(0)
    x, upstream = tf.constant(rng.normal(offset, 2, shape), tf.float32), rng.normal(size=shape)
    results = []
    for make_call in fused_call, lambda layer: layer.call:
        layer = keras.layers.BatchNormalization(momentum=0.5, **options)
        layer.build(shape)
        layer.set_weights([np.linspace(0.5, 2, shape[-1])] * len(layer.weights))
        with tf.GradientTape() as tape:
            tape.watch(x)
            outputs = make_call(layer)(x, training=True)
            loss = tf.reduce_sum(outputs * upstream)
        gradients = tape.gradient(loss, [x, *layer.trainable_weights])
        results.append([outputs, *gradients, layer.moving_mean, layer.moving_variance])

    for ours, theirs in zip(*results, strict=True):
        np.testing.assert_allclose(ours, theirs, rtol=1e-4, atol=2e-4)
