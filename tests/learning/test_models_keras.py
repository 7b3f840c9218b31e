"""`from_keras_model`, on the `Model` interface alone."""

import collections

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers

from tests.learning.zoo import (
    RATE,
    ZOO,
    Specimen,
    assert_close,
    classifier,
    compiled,
    floats,
    labels,
    train_locally,
)
from tff_lite import types
from tff_lite.learning import models
from tff_lite.learning.optimizers import build_sgdm

X, Y = tf.TensorSpec([None, 4]), tf.TensorSpec([None], tf.int32)


def forward(model, batch, seed=(1, 2), training=True):
    return model.forward(model.initial_weights, batch, training=training, seed=tf.constant(seed, tf.int64))


def test_the_users_model_and_metrics_stay_as_they_were():
    score = keras.metrics.R2Score()
    network = compiled(
        keras.Sequential([keras.Input((5, 2)), layers.LSTM(2), layers.BatchNormalization()]), "mae"
    )
    specimen = Specimen(network, (floats(5, 2), floats(2)))
    before = network.get_weights(), network._compile_loss, set(vars(network.layers[0]))

    model = models.from_keras_model(network, "mse", specimen.dataset.element_spec, metrics=[score])
    train_locally(model, build_sgdm(RATE), specimen.dataset)
    forward(model, specimen.data)

    assert_close(network.get_weights(), before[0], tolerance=0)
    assert (network._compile_loss, set(vars(network.layers[0]))) == before[1:]
    assert not network._compile_loss.built
    assert [variable.numpy() for variable in score.variables] == [0]


@pytest.mark.parametrize(
    "pack",
    [
        lambda x, y: [x, y],
        lambda x, y: {"y": y, "x": x},
        collections.namedtuple("Pair", "x y"),
        lambda x, y: types.Struct.named(y=y, x=x),
    ],
)
def test_batches_may_be_pairs_or_have_named_fields(pack):
    network, batch = classifier(), pack(floats(4), labels())

    model = models.from_keras_model(network, input_spec=types.infer_type(batch))

    assert all(isinstance(leaf, tf.TensorSpec) for leaf in tf.nest.flatten(model.input_spec))
    assert_close(forward(model, batch).objective, network.evaluate(floats(4), labels(), verbose=0))


def test_a_model_may_learn_from_its_added_losses_alone():
    class Autoencoder(keras.Model):
        def build(self, shape):
            self.scale = self.add_weight((), "zeros")

        def call(self, x):
            self.add_loss(keras.ops.mean((x * self.scale - x) ** 2))
            return x * self.scale

    model = models.from_keras_model(Autoencoder(), input_spec=X)

    weights, metrics = train_locally(model, build_sgdm(0.25), [tf.ones([2, 4])])

    assert (weights.trainable[0], metrics["loss"]) == (0.5, 1.0)


def test_regularisers_are_in_the_objective_but_not_in_the_reported_loss():
    network = classifier(layers.Dense(2, kernel_regularizer=keras.regularizers.L2(0.5)))
    model = models.from_keras_model(network, input_spec=(X, Y))

    result = forward(model, (floats(4), labels()))

    penalty = 0.5 * np.sum(network.get_weights()[0] ** 2)
    assert_close(result.objective - model.finalize_metrics(result.metrics)["loss"], penalty)


def test_class_weights_do_not_weight_evaluation():
    specimen = ZOO["class_weights"]()
    result = forward(specimen.wrap(), specimen.data, training=False)
    assert_close(result.objective, specimen.model.evaluate(*specimen.data, verbose=0))


class Noise(layers.Layer):
    def call(self, x):
        return x * keras.random.normal(keras.ops.shape(x))  # Keras's global generator.


@pytest.mark.parametrize(
    "layer",
    [
        lambda: layers.Dropout(0.5),
        lambda: layers.Dropout(0.5, seed=3),
        lambda: layers.RandomRotation(0.4),
        lambda: keras.Sequential([layers.Reshape((8, 8)), layers.LSTM(2, dropout=0.5)]),
        lambda: keras.Sequential([layers.Reshape((8, 8)), layers.GRU(2, recurrent_dropout=0.5)]),
        Noise,
    ],
)
def test_random_layers_follow_the_seed_and_have_no_weights(layer):
    x = floats(8, 8, 1)
    network = keras.Sequential([keras.Input((8, 8, 1)), layer(), layers.Flatten()])
    model = models.from_keras_model(
        network, lambda y, p: p, (tf.TensorSpec([None, 8, 8, 1]), tf.TensorSpec([None, 1]))
    )
    draw = tf.function(
        lambda seed: model.forward(model.initial_weights, (x, x[:, 0, 0]), training=True, seed=seed)
    )

    first, again, *others = (draw(np.array(seed)).predictions for seed in [(1, 2), (1, 2), (1, 3), (2, 2)])

    assert (model.initial_weights.non_trainable, model.statistics) == ((), ())
    assert np.array_equal(first, again)
    assert not any(np.allclose(first, other) for other in others)


def test_each_draw_is_fresh_unless_layers_share_a_seed():
    x, reused = keras.Input((64,)), layers.Dropout(0.5)
    outputs = [
        reused(x),
        reused(x),
        layers.Dropout(0.5)(x),
        *(layers.Dropout(0.5, seed=7)(x) for _ in range(2)),
    ]
    batch = (np.ones((1, 64), np.float32),) * 2
    model = models.from_keras_model(
        keras.Model(x, layers.Concatenate(0)(outputs)), lambda y, p: p, types.infer_type(batch)
    )

    masks = forward(model, batch).predictions.numpy()

    assert len(np.unique(masks, axis=0)) == 4
    assert np.array_equal(masks[3], masks[4])


def test_call_runs_eagerly_outside_a_graph():
    seen = []
    spy = layers.Lambda(lambda x: (seen.append(tf.executing_eagerly()), x)[1], output_shape=(4,))
    model = models.from_keras_model(classifier(spy), input_spec=(X, Y))

    forward(model, (floats(4), labels()))

    assert seen[-1] is True


def test_a_call_that_is_a_tf_function_sees_the_current_weights():
    class Decorated(layers.Dense):
        @tf.function
        def call(self, x):
            if tf.reduce_sum(x) > 0:
                x = -x
            return x @ self.kernel

    specimen = Specimen(classifier(Decorated(2, use_bias=False)), (floats(4), labels()))
    specimen.model(floats(4))

    assert_close(train_locally(specimen.wrap(), build_sgdm(RATE), specimen.dataset)[0], specimen.fit())


def test_a_loss_may_use_another_keras_model():
    features = keras.Sequential([keras.Input((2,)), layers.Dense(3)])
    network = keras.Sequential([keras.Input((4,)), layers.Dense(2)])
    compiled(network, lambda y, p: keras.ops.mean((features(y) - features(p)) ** 2, axis=-1))
    specimen = Specimen(network, (floats(4), floats(2)))

    assert_close(train_locally(specimen.wrap(), build_sgdm(RATE), specimen.dataset)[0], specimen.fit())


@pytest.mark.parametrize("size", [1e-8, 1e3], ids=["would vanish", "would overflow"])
def test_float16_gradients_are_scaled_to_fit(size):
    dense = layers.Dense(1, use_bias=False, kernel_initializer="ones", dtype="mixed_float16")
    batch = (tf.ones([1, 1]),) * 2
    model = models.from_keras_model(keras.Sequential([dense]), lambda y, p: p * size, types.infer_type(batch))

    weights, _ = train_locally(model, build_sgdm(1 / size), [batch])

    assert_close(weights.trainable[0], [[0.0]], tolerance=1e-3)


def test_an_embeddings_gradient_is_sparse():
    specimen = ZOO["attention"]()
    model = specimen.wrap()
    weights = model.initial_weights.map(tf.constant)

    with tf.GradientTape() as tape:
        tape.watch(weights)
        objective = model.forward(weights, specimen.data, training=True, seed=(0, 0)).objective

    assert isinstance(tape.gradient(objective, weights.trainable[0]), tf.IndexedSlices)


def test_weights_are_selected_by_layer_name_class_or_path():
    norm = layers.BatchNormalization()
    model = models.from_keras_model(classifier(layers.Dense(2, name="body"), norm), input_spec=(X, Y))

    assert model.select_weights([norm]) == model.select_weights(type(norm)) == ((2, 3), (0, 1))
    assert model.select_weights("body") == ((0, 1), ())
    assert model.select_weights(["body/bias", norm.moving_variance]) == ((1,), (1,))
    with pytest.raises(ValueError, match="'bod' has none of the model's weights.*body/kernel"):
        model.select_weights(["bod"])


def test_weights_that_misfit_leave_the_model_untouched():
    network = classifier(layers.Dense(4))
    before = network.get_weights()
    zeros = models.ModelWeights.from_model(network).map(lambda weight: np.zeros(weight.shape))

    with pytest.raises(ValueError, match=r"trainable weights have shapes .*\(3,\)\], but .*\(4,\)\]"):
        zeros._replace(trainable=(*zeros.trainable[:3], np.zeros(4))).assign_weights_to(network)
    assert_close(network.get_weights(), before, tolerance=0)
    zeros.assign_weights_to(network)
    assert not any(weight.any() for weight in network.get_weights())


@pytest.mark.parametrize(
    ("spec", "loss", "message"),
    [
        ((tf.TensorSpec([None, 5]), Y), None, r"`x` has shape \(None, 5\), .* expects \(None, 4\)"),
        ((tf.TensorSpec([4]), tf.TensorSpec([])), None, "Batch the data first"),
        ((X, tf.TensorSpec([None, 3])), None, r"`y` has shape \(None, 3\), .* expects \(None,\). One-hot"),
        ((X, Y), "categorical_crossentropy", r"`y` has shape \(None,\), .* expects \(None, 3\). Integer"),
        ((X, tf.TensorSpec([None, 1])), "mse", r"`y` has shape \(None, 1\), .* expects \(None, 3\)"),
        (((X, X), Y), None, "has 1 inputs, but the data's `x` has 2"),
        ({"pixels": X, "label": Y}, None, "fields must be x, y .*'pixels'"),
        ((X, Y, Y, Y), None, "has 4 parts"),
        (X, None, "batches have no `y`"),
        ((X, Y), keras.losses.SparseCategoricalCrossentropy(reduction=None), "must be a scalar"),
    ],
)
def test_data_that_does_not_fit_is_named(spec, loss, message):
    with pytest.raises(ValueError, match=message):
        models.from_keras_model(classifier(), loss, spec)


def test_a_misfit_among_several_inputs_or_outputs_is_named():
    specimen = ZOO["two_heads"]()
    x, y = specimen.dataset.element_spec
    wide = tf.TensorSpec([None, 2])

    with pytest.raises(ValueError, match=r"`x\['b'\]` has shape \(None, 2\)"):
        models.from_keras_model(specimen.model, input_spec=(x | {"b": wide}, y))
    with pytest.raises(ValueError, match=r"output 'size' of shape \(None, 1\)"):
        models.from_keras_model(specimen.model, input_spec=(x, y | {"size": wide}))


class OwnStep(keras.Sequential):
    def train_step(self, data):
        return {}


class Untracked(layers.Layer):
    def __init__(self):
        super().__init__()
        self.scale = tf.Variable(2.0, name="stray")

    def call(self, x):
        return x * self.scale


class CountsInALoop(layers.Identity):
    def build(self, shape):
        self.count = self.add_weight((), "zeros", trainable=False, name="count")

    def call(self, x):
        return tf.map_fn(lambda row: row * self.count.assign_add(1.0), x)


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: compiled(OwnStep([layers.Dense(3)])), "OwnStep overrides `train_step`"),
        (
            lambda: compiled(keras.Sequential([layers.Reshape((2, 2)), layers.GRU(3, stateful=True)])),
            "is stateful",
        ),
        (lambda: classifier(CountsInALoop()), "count is assigned inside a conditional, a loop"),
        (
            lambda: classifier(layers.SpectralNormalization(layers.Dense(2))),
            "assigns to its trainable weights",
        ),
        (lambda: classifier(Untracked()), "does not track.*stray"),
        (lambda: keras.Sequential([layers.Dense(3)]), "Pass `loss`"),
    ],
)
def test_models_that_would_mistrain_are_refused(build, message):
    with pytest.raises(ValueError, match=message):
        models.from_keras_model(build(), input_spec=(X, Y))


def test_freezing_a_layer_after_wrapping_is_not_ignored():
    network = classifier()
    model = models.from_keras_model(network, input_spec=(X, Y))
    network.layers[0].trainable = False

    with pytest.raises(ValueError, match="Call it again"):
        forward(model, (floats(4), labels()))


def test_other_things_than_wrapped_keras_3_models_are_refused():
    legacy = type("Model", (), {"__module__": "tf_keras.src.engine.training"})

    with pytest.raises(TypeError, match="Keras 2 model"):
        models.from_keras_model(legacy(), "mse", (X, Y))
    with pytest.raises(TypeError, match="`element_spec`"):
        models.from_keras_model(classifier())
    for bare in classifier(), classifier:
        with pytest.raises(TypeError, match="from_keras_model"):
            models.as_model(bare)
