"""Small compiled Keras models of every kind, each with a few batches of data."""

import dataclasses
from collections import OrderedDict

import keras
import numpy as np
import tensorflow as tf
from keras import layers

from tff_lite.learning import models

SIZES = (5, 5, 3)
ROWS = sum(SIZES)
RATE = 0.1
ZOO = {}


@dataclasses.dataclass
class Specimen:
    model: keras.Model
    data: tuple
    class_weight: dict | None = None

    @property
    def dataset(self):
        return tf.data.Dataset.from_tensor_slices(self.data).batch(SIZES[0])

    def wrap(self):
        spec = self.dataset.element_spec
        return models.from_keras_model(self.model, input_spec=spec, class_weight=self.class_weight)

    def fit(self):
        """Trains the Keras model itself for one epoch, and returns its weights."""
        self.model.fit(self.dataset, shuffle=False, class_weight=self.class_weight, verbose=0)
        return models.ModelWeights.from_model(self.model).convert_variables_to_arrays()


def specimen(build):
    def seeded():
        keras.utils.set_random_seed(0)
        return build()

    ZOO[build.__name__] = seeded
    return seeded


def floats(*shape, seed=0):
    return np.random.default_rng(seed).normal(size=(ROWS, *shape)).astype(np.float32)


def labels(*shape, classes=3):
    return np.random.default_rng(1).integers(classes, size=(ROWS, *shape)).astype(np.int32)


def tokens():
    """Sequences padded with zeros at either end, and in the middle."""
    ids = labels(6, classes=9) + 1
    ids[0, 4:] = ids[1, :2] = ids[2, 3] = ids[7, 1:] = 0
    return ids


def compiled(model, loss="sparse_categorical_crossentropy", **options):
    model.compile(keras.optimizers.SGD(RATE), loss, jit_compile=False, **options)
    return model


def classifier(*hidden, shape=(4,), dtype=None, **options):
    stack = [keras.Input(shape, dtype=dtype), *hidden, layers.Dense(3, "softmax")]
    return compiled(keras.Sequential(stack), **options)


@specimen
def sequential():
    return Specimen(classifier(layers.Dense(5, "relu"), metrics=["accuracy"]), (floats(4), labels()))


@specimen
def nested_batch_norm():
    block = keras.Sequential([layers.Conv2D(2, 2), layers.BatchNormalization(momentum=0.5)])
    return Specimen(classifier(block, layers.Flatten(), shape=(3, 3, 1)), (floats(3, 3, 1), labels()))


@specimen
def frozen_backbone():
    backbone = keras.Sequential([keras.Input((4,)), layers.Dense(5), layers.BatchNormalization()])
    backbone.trainable = False
    return Specimen(classifier(backbone), (floats(4), labels()))


@specimen
def two_heads():
    a, b = keras.Input((4,), name="a"), keras.Input((4,), name="b")
    shared = layers.Dense(5, "tanh")
    hidden = shared(a) * shared(b)
    heads = {
        "kind": layers.Dense(3, "softmax", name="kind")(hidden),
        "size": layers.Dense(1, name="size")(hidden),
    }
    model = compiled(
        keras.Model({"a": a, "b": b}, heads),
        {"kind": "sparse_categorical_crossentropy", "size": "mse"},
        loss_weights={"kind": 1.0, "size": 0.3},
        metrics={"kind": ["accuracy"], "size": ["mae"]},
    )
    return Specimen(
        model, (OrderedDict(b=floats(4, seed=2), a=floats(4)), {"kind": labels(), "size": floats()})
    )


@specimen
def sample_weights():
    return Specimen(classifier(weighted_metrics=["accuracy"]), (floats(4), labels(), np.abs(floats(seed=3))))


@specimen
def class_weights():
    return Specimen(classifier(), (floats(4), labels()), class_weight={0: 3.0, 1: 0.5})


@specimen
def regularised_and_constrained():
    penalties = {"kernel_regularizer": "l2", "activity_regularizer": keras.regularizers.L1(0.05)}
    dense = layers.Dense(5, kernel_constraint=keras.constraints.MaxNorm(0.5), **penalties)
    return Specimen(classifier(dense), (floats(4), labels()))


class Subclassed(keras.Model):
    def __init__(self):
        super().__init__()
        self.hidden, self.norm, self.head = layers.Dense(5), layers.BatchNormalization(), layers.Dense(2)
        self.unused = self.add_weight((2,), "ones")

    def call(self, x):
        hidden = self.norm(self.hidden(x))
        self.add_loss(0.1 * keras.ops.mean(hidden**4))
        return self.head(hidden)


@specimen
def subclassed_and_unbuilt():
    def cubic(y_true, y_pred):
        return keras.ops.mean(keras.ops.abs(y_true - y_pred) ** 3, axis=-1) / 10

    return Specimen(compiled(Subclassed(), cubic), (floats(4), floats(2, seed=4)))


class OwnLoss(keras.Sequential):
    def __init__(self, stack):
        super().__init__(stack)
        self.gap = keras.metrics.Mean(name="gap")

    def compute_loss(self, x, y, y_pred, sample_weight=None, training=True):
        gaps = keras.ops.mean((x - y_pred) ** 2, axis=-1)
        self.gap.update_state(gaps)
        return super().compute_loss(x, y, y_pred, sample_weight) + keras.ops.mean(gaps)


@specimen
def own_compute_loss():
    return Specimen(
        compiled(OwnLoss([keras.Input((4,)), layers.Dense(4)]), "mae"), (floats(4), floats(4, seed=4))
    )


@specimen
def masked_lstm():
    stack = (
        layers.Embedding(10, 4, mask_zero=True),
        layers.Bidirectional(layers.LSTM(3, return_sequences=True)),
    )
    return Specimen(
        classifier(*stack, shape=(6,), dtype="int32", metrics=["accuracy"]), (tokens(), labels(6))
    )


@specimen
def gru():
    return Specimen(classifier(layers.GRU(3), shape=(None, 2)), (floats(5, 2), labels()))


@specimen
def attention():
    ids = keras.Input((6,), dtype="int32")
    embedded = layers.Embedding(10, 4, mask_zero=True)(ids)
    mixed = layers.LayerNormalization()(embedded + layers.MultiHeadAttention(2, 2)(embedded, embedded))
    model = keras.Model(ids, layers.Dense(3, "softmax")(layers.GlobalAveragePooling1D()(mixed)))
    return Specimen(compiled(model), (tokens(), labels()))


@specimen
def text():
    words = np.array(["red", "green", "blue", "unheard"])
    lines = [" ".join(row) for row in words[labels(3, classes=4)]]
    vectorize = layers.TextVectorization(vocabulary=list(words[:3]), output_sequence_length=3)
    stack = vectorize, layers.Embedding(5, 2), layers.Flatten()
    return Specimen(classifier(*stack, shape=(), dtype="string"), (lines, labels()))


@specimen
def ragged_and_sparse():
    ids, counts = keras.Input((None,), dtype="int32", ragged=True), keras.Input((4,), sparse=True)
    bags = layers.Lambda(lambda rows: tf.reduce_sum(rows, 1), output_shape=(2,))(layers.Embedding(10, 2)(ids))
    model = keras.Model((ids, counts), layers.Dense(3, "softmax")(bags + layers.Dense(2)(counts)))
    x = tf.RaggedTensor.from_tensor(tokens(), padding=0), tf.sparse.from_dense(np.maximum(floats(4), 0))
    return Specimen(compiled(model), (x, labels()))


@specimen
def normalization():
    scale = layers.Normalization()
    scale.adapt(floats(4) * 3 + 1)
    return Specimen(classifier(scale), (floats(4), labels()))


@specimen
def float64():
    stack = [keras.Input((4,), dtype="float64"), layers.Dense(2, dtype="float64")]
    loss = keras.losses.MeanSquaredError(dtype="float64")
    return Specimen(
        compiled(keras.Sequential(stack), loss), (floats(4).astype(np.float64), floats(2, seed=4))
    )


@specimen
def mixed_bfloat16():
    return Specimen(classifier(layers.Dense(5, dtype="mixed_bfloat16")), (floats(4), labels()))


@specimen
def mixed_float16():
    model = classifier(layers.Dense(5, dtype="mixed_float16"))
    model.optimizer = keras.optimizers.LossScaleOptimizer(keras.optimizers.SGD(RATE))
    return Specimen(model, (floats(4), labels()))


def train_locally(model, optimizer, batches, seed=0):
    """One traced pass over `batches`, on the `Model` interface alone. Returns weights and metrics."""

    @tf.function(autograph=False)
    def step(weights, slots, metrics, batch, seed):
        with tf.GradientTape() as tape:
            tape.watch(weights.trainable)
            forward = model.forward(weights, batch, training=True, seed=seed)
        gradients = tape.gradient(forward.objective, weights.trainable)
        slots, trainable = optimizer.next(slots, weights.trainable, gradients)
        changed = dict(zip(model.statistics, forward.statistics, strict=True))
        others = tuple(changed.get(i, old) for i, old in enumerate(weights.non_trainable))
        weights = models.ModelWeights(model.constrain(trainable), others)
        return weights, slots, model.update_metrics(metrics, forward)

    def specs(values):
        return tf.nest.map_structure(lambda x: tf.TensorSpec(x.shape, x.dtype), values)

    weights = model.initial_weights
    state = weights, optimizer.initialize(specs(weights.trainable)), model.initial_metrics()
    traced = step.get_concrete_function(*specs(state), model.input_spec, tf.TensorSpec([2], tf.int64))
    state = tf.nest.map_structure(tf.constant, state)
    for i, batch in enumerate(batches):
        state = traced(*state, batch, tf.constant([seed, i], tf.int64))
    return state[0].convert_variables_to_arrays(), model.finalize_metrics(state[2])


def assert_close(actual, expected, tolerance=1e-5):
    for a, b in zip(tf.nest.flatten(actual), tf.nest.flatten(expected), strict=True):
        np.testing.assert_allclose(a, b, atol=tolerance, rtol=tolerance)
