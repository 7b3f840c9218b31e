"""Linear regression over uneven clients, as a Keras model and in NumPy."""

import keras
import numpy as np
import tensorflow as tf

from tff_lite.learning import models
from tff_lite.simulation.datasets import ClientData

START = np.array([0.5, -0.3, 0.2])  # Two coefficients, then the bias.
BATCH = 4
SPEC = tf.TensorSpec([None, 2]), tf.TensorSpec([None, 1])
COHORTS = ["abc", "ac", "bc"]


def examples(size, seed):
    rng = np.random.default_rng(seed)
    x = rng.normal(seed / 4, 1, (size, 2))
    return np.float32(x), np.float32(x @ rng.normal(size=(2, 1)) + seed / 2)


ARRAYS = {"a": examples(3, 1), "b": examples(9, 2), "c": examples(14, 3), "empty": examples(0, 4)}
ARRAYS["nan"] = ARRAYS["b"][0] * np.nan, ARRAYS["b"][1]
DATA = ClientData.from_arrays(ARRAYS).batch(BATCH)


def cohort(ids):
    return [DATA[client_id] for client_id in ids]


def linear(**options):
    network = keras.Sequential([keras.Input((2,)), keras.layers.Dense(1, name="line", **options)])
    network.set_weights([START[:2, None], START[2:]])
    return models.from_keras_model(network, "mse", SPEC, metrics=["mae"])


def normalized():
    """BatchNorm comes first, so its statistics do not depend on the training."""
    keras.utils.set_random_seed(0)
    stack = [keras.Input((2,)), keras.layers.BatchNormalization(momentum=0.5), keras.layers.Dense(1)]
    return models.from_keras_model(keras.Sequential(stack), "mse", SPEC)


def vector(tensors):
    return np.concatenate([np.ravel(tensor) for tensor in tensors])


def train(process, cohorts=COHORTS):
    """Returns the last state, and every round's metrics."""
    state, history = process.initialize(), []
    for ids in cohorts:
        state, metrics = process.next(state, cohort(ids))
        history.append(metrics)
    return state, history


def trained(process, cohorts=COHORTS):
    return vector(train(process, cohorts)[0].global_model_weights.trainable)


def batches(client_id):
    x, y = ARRAYS[client_id]
    return [(x[i : i + BATCH], y[i : i + BATCH]) for i in range(0, len(x), BATCH)]


def errors(w, x, y):
    return x @ w[:2] + w[2] - y[:, 0]


def gradient(w, x, y):
    return 2 * errors(w, x, y) @ np.c_[x, np.ones(len(x))] / len(x)


def descend(w, client_id, rate, direction=lambda w, g: g):
    for batch in batches(client_id):
        w = w - rate * direction(w, gradient(w, *batch))
    return w


def mean(values, ids):
    return np.average(values, 0, [len(ARRAYS[client_id][0]) for client_id in ids])


def pooled(ids):
    return tuple(np.concatenate(column) for column in zip(*(ARRAYS[i] for i in ids), strict=True))


def assert_close(actual, expected):
    np.testing.assert_allclose(actual, expected, rtol=1e-5, atol=1e-5)
