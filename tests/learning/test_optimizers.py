import keras
import numpy as np
import pytest
import tensorflow as tf

from tests.learning.zoo import assert_close, floats
from tff_lite.learning import optimizers

START = {"kernel": floats(3)[:4], "bias": floats()[:3]}
SPECS = {name: tf.TensorSpec(value.shape) for name, value in START.items()}
STEPS = 4


def gradient(weight, step):
    return weight * weight - 0.1 * step


def descend(optimizer):
    state, weights = optimizer.initialize(SPECS), tf.nest.map_structure(tf.constant, START)
    step = tf.function(optimizer.next, autograph=False)
    for t in range(1, STEPS + 1):
        state, weights = step(state, weights, {name: gradient(w, t) for name, w in weights.items()})
    assert step.experimental_get_tracing_count() == 1
    return weights


def adam_step(m, v, t, epsilon):
    return np.sqrt(1 - 0.999**t) / (1 - 0.9**t) * m / (np.sqrt(v) + epsilon)


def sgd(w, g, m, v, t):
    return g, m, v


def momentum_and_decay(w, g, m, v, t):
    m = 0.9 * m + g + 0.01 * w
    return m, m, v


def adam(w, g, m, v, t):
    m, v = 0.9 * m + 0.1 * g, 0.999 * v + 0.001 * g**2
    return adam_step(m, v, t, 1e-7), m, v


def adamw(w, g, m, v, t):
    direction, m, v = adam(w, g, m, v, t)
    return direction + 0.004 * w, m, v


def yogi(w, g, m, v, t):
    m, v = 0.9 * m + 0.1 * g, v - 0.001 * np.sign(v - g**2) * g**2
    return adam_step(m, v, t, 1e-3), m, v


def adagrad(w, g, m, v, t):
    return g / np.sqrt(v + g**2 + 1e-7), m, v + g**2


def rmsprop(w, g, m, v, t):
    v = 0.9 * v + 0.1 * g**2
    return g / (np.sqrt(v) + 1e-7), m, v


@pytest.mark.parametrize(
    ("optimizer", "rule", "first_v"),
    [
        (optimizers.build_sgdm(0.1), sgd, 0),
        (optimizers.build_sgdm(0.1, 0.9, weight_decay=0.01), momentum_and_decay, 0),
        (optimizers.build_adam(0.1), adam, 0),
        (optimizers.build_adamw(0.1), adamw, 0),
        (optimizers.build_yogi(0.1), yogi, 1e-6),
        (optimizers.build_adagrad(0.1), adagrad, 0.1),
        (optimizers.build_rmsprop(0.1), rmsprop, 0),
    ],
)
def test_rules_match_numpy(optimizer, rule, first_v):
    expected = {}
    for name, start in START.items():
        w, m, v = start.astype(np.float64), 0, first_v
        for t in range(1, STEPS + 1):
            direction, m, v = rule(w, gradient(w, t), m, v, t)
            w = w - 0.1 * direction
        expected[name] = w

    assert_close(descend(optimizer), expected)


def undecayed_bias():
    optimizer = keras.optimizers.AdamW(0.1, weight_decay=0.5)
    optimizer.exclude_from_weight_decay(var_names=["bias"])
    return optimizer


@pytest.mark.parametrize(
    "build",
    [
        lambda: keras.optimizers.SGD(0.1, 0.9, nesterov=True, clipnorm=0.5, weight_decay=0.1),
        lambda: keras.optimizers.SGD(keras.optimizers.schedules.ExponentialDecay(0.1, 1, 0.5)),
        lambda: keras.optimizers.Adam(0.1, amsgrad=True, global_clipnorm=1.0),
        lambda: keras.optimizers.RMSprop(0.1, momentum=0.5, centered=True, clipvalue=0.3),
        undecayed_bias,
        *(getattr(keras.optimizers, name) for name in ["Adadelta", "Adafactor", "Adagrad", "Adamax", "Ftrl"]),
        *(getattr(keras.optimizers, name) for name in ["Lamb", "Lion", "Muon", "Nadam"]),
    ],
)
def test_keras_optimizers_take_the_steps_that_they_take_in_keras(build):
    original = build()
    ours = descend(optimizers.as_optimizer(original, weight_paths=["bias", "kernel"]))
    assert not original.built

    variables = {name: keras.Variable(value, name=name) for name, value in START.items()}
    for t in range(1, STEPS + 1):
        original.apply_gradients((gradient(variable.value, t), variable) for variable in variables.values())

    assert_close(ours, {name: variable.numpy() for name, variable in variables.items()})


KINDS = {
    "sgd": lambda: optimizers.build_sgdm(0.1),
    "adamw": lambda: optimizers.build_adamw(0.1),
    "keras sgd": lambda: keras.optimizers.SGD(0.1),
    "keras adamw": lambda: keras.optimizers.AdamW(0.1),
}


@pytest.mark.parametrize("kind", KINDS)
def test_sparse_gradients_equal_dense_ones_and_none_changes_nothing(kind):
    optimizer = optimizers.as_optimizer(KINDS[kind])
    sparse = tf.IndexedSlices(tf.constant(floats(3)[:3]), tf.constant([2, 0, 2]), tf.constant([4, 3]))
    state = optimizer.initialize(SPECS)

    weights = {name: tf.constant(value) * 1.0 for name, value in START.items()}

    def step(gradient):
        return optimizer.next(state, weights, {"kernel": gradient, "bias": None})[1]

    assert_close(step(sparse), step(tf.convert_to_tensor(sparse)))
    assert np.array_equal(step(sparse)["bias"], START["bias"])
    assert_close(weights, START, tolerance=0)
    operations = {op.type for op in tf.function(step).get_concrete_function(sparse).graph.get_operations()}
    assert ("UnsortedSegmentSum" in operations) == ("adamw" in kind)


@pytest.mark.parametrize("kind", KINDS)
def test_hyperparameters_live_in_the_state(kind):
    optimizer = optimizers.as_optimizer(KINDS[kind])
    state = optimizer.initialize(SPECS)

    stopped = optimizer.set_hparams(state, {"learning_rate": 0})

    assert_close(optimizer.next(stopped, START, START)[1], START, tolerance=0)
    assert optimizer.get_hparams(state)["learning_rate"] == np.float32(0.1)
    with pytest.raises(ValueError, match="are \\['learning_rate'.*got \\['rate'\\]"):
        optimizer.set_hparams(state, {"rate": 1})


def test_a_schedule_starts_at_zero_and_can_be_split_off():
    scheduled = optimizers.schedule_learning_rate(optimizers.build_sgdm(9.0), lambda n: 1 / (n + 1))
    state, weight, weights = scheduled.initialize(tf.TensorSpec([])), 0.0, []
    for _ in range(3):
        state, weight = scheduled.next(state, weight, -1.0)
        weights.append(weight)

    plain, schedule = optimizers.split_schedule(scheduled)

    assert_close(weights, [1, 1.5, 1.5 + 1 / 3])
    assert (scheduled.get_hparams(state)["learning_rate"], schedule(3)) == (0.25, 0.25)
    assert optimizers.split_schedule(plain) == (plain, None)


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: optimizers.build_sgdm(-1.0), "`learning_rate` must be finite and not negative"),
        (lambda: optimizers.build_sgdm(float("nan")), "`learning_rate` must be finite"),
        (lambda: optimizers.build_sgdm(lambda n: 0.1), "schedule_learning_rate"),
        (lambda: optimizers.build_adam(0.1, beta_2=1.5), "`beta_2` must be between 0 and 1"),
        (lambda: optimizers.build_sgdm().next({}, [1.0, 2.0], [1.0]), "different structures"),
        (lambda: optimizers.build_sgdm().next({}, tf.ones(2), tf.ones(1)), r"shape \(2,\), but .* \(1,\)"),
        (lambda: optimizers.as_optimizer(0.1), "build_sgdm"),
        (lambda: optimizers.as_optimizer(keras.optimizers.SGD(use_ema=True)), "`use_ema` is not supported"),
        (lambda: optimizers.as_optimizer(undecayed_bias), "needs `weight_paths`"),
    ],
)
def test_bad_settings_are_named(build, message):
    with pytest.raises((TypeError, ValueError), match=message):
        build()
