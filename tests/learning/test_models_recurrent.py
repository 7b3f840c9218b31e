"""Our time loop for LSTM and GRU layers, against Keras's own."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers

from tests.learning.zoo import assert_close, floats, tokens
from tff_lite import types
from tff_lite.learning import models
from tff_lite.learning.models.recurrent import fast_inner_loop

CASES = {
    "last output": {},
    "sequences without bias": {"return_sequences": True, "use_bias": False},
    "masked": {"masked": True},
    "masked sequences from a state": {"masked": True, "starts": True, "return_sequences": True},
    "backwards with states": {"masked": True, "go_backwards": True, "return_state": True, "starts": True},
    "both ways": {"masked": True, "both_ways": True, "return_sequences": True},
    "float64": {"dtype": "float64"},
}


def network(kind, masked=False, starts=False, both_ways=False, **options):
    inputs = x, mask, start = keras.Input((None, 2)), keras.Input((None,), dtype="bool"), keras.Input((3,))
    layer = kind(3, bias_initializer="random_normal", **options)
    assert fast_inner_loop(layer) is not None
    states = [layers.Dense(3)(start) for _ in range(2 if kind is layers.LSTM else 1)]
    layer = layers.Bidirectional(layer) if both_ways else layer
    outputs = layer(
        layers.Dense(2)(x), mask=mask if masked else None, initial_state=states if starts else None
    )
    flat = [keras.ops.ravel(keras.ops.cast(output, "float32")) for output in keras.tree.flatten(outputs)]
    others = keras.ops.ravel(start), keras.ops.ravel(keras.ops.cast(mask, "float32"))
    return keras.Model(inputs, keras.ops.concatenate([*flat, *others]))


def uneven_sum(_, outputs):
    return tf.reduce_sum(outputs * tf.sin(tf.range(tf.cast(tf.size(outputs), tf.float32))))


@pytest.mark.parametrize("kind", [layers.LSTM, layers.GRU])
@pytest.mark.parametrize("case", CASES)
def test_outputs_and_gradients_equal_keras(kind, case):
    reference = network(kind, **CASES[case])
    batch = tf.nest.map_structure(
        tf.constant, ((floats(6, 2), tokens() > 0, floats(3)), np.zeros(13, np.float32))
    )
    spec = tuple(tf.TensorSpec(x.shape, x.dtype) for x in reference.inputs), tf.TensorSpec([None])
    model = models.from_keras_model(reference, uneven_sum, types.to_type(spec))

    def ours(batch):
        weights = model.initial_weights.map(tf.constant)
        with tf.GradientTape() as tape:
            tape.watch(weights)
            forward = model.forward(weights, batch, training=True, seed=(0, 0))
        return forward.predictions, tape.gradient(forward.objective, weights.trainable)

    with tf.GradientTape() as tape:
        outputs = reference(batch[0])
        loss = uneven_sum(None, outputs)
    expected = outputs, tape.gradient(loss, reference.trainable_weights)

    assert_close(ours(batch), expected)
    assert_close(tf.function(ours, input_signature=[spec], autograph=False)(batch), expected)


@pytest.mark.parametrize(
    "layer",
    [
        lambda: layers.LSTM(2, activation="relu"),
        lambda: layers.GRU(2, reset_after=False),
        lambda: layers.LSTM(2, dtype="mixed_float16"),
        lambda: type("Custom", (layers.GRU,), {})(2),
    ],
)
def test_other_recurrences_keep_keras_loop(layer):
    assert fast_inner_loop(layer()) is None
