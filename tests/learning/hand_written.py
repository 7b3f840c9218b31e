"""Linear regression in TFF's two hand-written styles, with data and the same training in NumPy."""

from collections import OrderedDict

import keras
import numpy as np
import tensorflow as tf

from tests.learning.zoo import floats
from tff_lite.learning import metrics, models

SPEC = OrderedDict(x=tf.TensorSpec([None, 2]), y=tf.TensorSpec([None, 1]))
X, Y = floats(2), floats(1, seed=5)
BATCHES = [OrderedDict(x=X[rows], y=Y[rows]) for rows in (slice(5), slice(5, 12), slice(12, 13))]


class Regression(models.VariableModel):
    input_spec = SPEC

    def __init__(self):
        self.a, self.b = tf.Variable([[0.5], [-1.0]], name="a"), tf.Variable(0.0, name="b")
        self.offset, self.last_mean = tf.Variable(0.25, trainable=False), tf.Variable(0.0, trainable=False)
        self.total, self.count = tf.Variable(0.0, trainable=False), tf.Variable(0.0, trainable=False)

    trainable_variables = property(lambda self: [self.a, self.b])
    non_trainable_variables = property(lambda self: [self.offset, self.last_mean])
    local_variables = property(lambda self: [self.total, self.count])

    def predict_on_batch(self, x, training=True):
        return x @ self.a + self.b + self.offset

    @tf.function
    def forward_pass(self, batch_input, training=True):
        predictions = self.predict_on_batch(batch_input["x"])
        errors = (predictions - batch_input["y"]) ** 2
        self.record(errors)
        if training:
            self.last_mean.assign(tf.reduce_mean(batch_input["x"]))
        return models.BatchOutput(tf.reduce_mean(errors), predictions, tf.shape(errors)[0])

    def record(self, errors):
        self.total.assign_add(tf.reduce_sum(errors))
        self.count.assign_add(tf.cast(tf.size(errors), tf.float32))

    def report_local_unfinalized_metrics(self):
        return OrderedDict(mse=[self.total, self.count])

    def metric_finalizers(self):
        return OrderedDict(mse=lambda sums: sums[0] / sums[1])


def functional_regression(**changes):
    def predict(weights, x, training):
        (a, b), (offset,) = weights
        return x @ a + b + offset

    options = {
        "initial_weights": ([np.float32([[0.5], [-1.0]]), np.float32(0)], [np.float32(0.25)]),
        "predict_on_batch_fn": predict,
        "loss_fn": lambda output, label, sample_weight: tf.reduce_mean((output - label) ** 2),
        "metrics_fns": metrics.create_functional_metric_fns({"mse": keras.metrics.MeanSquaredError}),
        "input_spec": SPEC,
    }
    return models.FunctionalModel(**options | changes)


def train_in_numpy(batches=BATCHES, rate=0.1):
    """Returns the trainable weights, and the mean squared error before each step."""
    a, b, squares = np.array([[0.5], [-1.0]]), 0.0, []
    for batch in batches:
        errors = batch["x"] @ a + b + 0.25 - batch["y"]
        squares.extend(errors**2)
        a, b = a - rate * 2 * batch["x"].T @ errors / len(errors), b - rate * 2 * errors.mean()
    return (a, b), np.mean(squares)
