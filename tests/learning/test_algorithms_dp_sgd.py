"""DP-SGD: its gradients against a plain loop over the examples, its noise, its sampling and its accounts."""

import dp_accounting
import keras
import numpy as np
import pytest
import tensorflow as tf
from scipy import stats

import tff_lite as tff
from tests.learning import hand_written, zoo
from tests.learning import regression as r
from tff_lite.learning import algorithms, models
from tff_lite.learning.optimizers import build_sgdm
from tff_lite.learning.templates import LocalTraining
from tff_lite.learning.templates.per_example import clipped_sum
from tff_lite.simulation.datasets import ClientData


def dp_sgd(model, rate=1.0, **options):
    options = {"noise_multiplier": 0.0, "clip": 1.0, "batch_size": 100} | options
    return algorithms.build_dp_sgd(model, build_sgdm(rate), **options)


def clipped(gradients, clip):
    return gradients * clip / np.maximum(np.linalg.norm(gradients, axis=1, keepdims=True), clip)


def test_it_matches_numpy_when_every_record_is_in_every_batch():
    def local(w, client_id):
        x, y = r.ARRAYS[client_id]
        for _ in range(2):
            each = np.array([r.gradient(w, x[[i]], y[[i]]) for i in range(len(x))])
            w = w - 0.1 * (clipped(each, 3.0).mean(0) + np.array([*(2 * 0.2 * w[:2]), 0]))
        return w

    w = r.START
    for ids in r.COHORTS:
        w = r.mean([local(w, i) for i in ids], ids)
    process = dp_sgd(r.linear(kernel_regularizer=keras.regularizers.L2(0.2)), 0.1, clip=3.0, epochs=2)

    r.assert_close(r.trained(process, [[*ids, "empty"] for ids in r.COHORTS]), w)


def convolution():
    stack = keras.layers.Conv2D(2, 2), keras.layers.GroupNormalization(1), keras.layers.Flatten()
    return zoo.Specimen(zoo.classifier(*stack, shape=(3, 3, 2)), (zoo.floats(3, 3, 2), zoo.labels()))


def shared_dense_over_positions():
    shared = keras.layers.Dense(8, "tanh")
    x = keras.Input((3,), dtype="int32")
    y = keras.layers.Dense(3, "softmax")(
        keras.layers.Flatten()(shared(shared(keras.layers.Embedding(3, 8)(x))))
    )
    return zoo.Specimen(zoo.compiled(keras.Model(x, y)), (zoo.labels(3), zoo.labels()))


def mixing_examples():
    centred = keras.layers.Lambda(lambda x: x - 0.5 * keras.ops.mean(x, 0))
    return zoo.Specimen(zoo.classifier(keras.layers.Dense(5), centred), (zoo.floats(4), zoo.labels()))


KINDS = ["sample_weights", "two_heads", "masked_lstm", "attention", "float64"]


@pytest.mark.parametrize(
    "build", [convolution, shared_dense_over_positions, mixing_examples, *map(zoo.ZOO.get, KINDS)],
    ids=["convolution", "shared_dense", "mixing", *KINDS],
)  # fmt: skip
def test_any_layer_is_clipped_example_by_example(build):
    specimen = build()
    model = specimen.wrap()
    weights, seed = model.initial_weights.map(tf.constant), tf.zeros([2], tf.int64)
    alone = tf.function(
        lambda one: LocalTraining(model, build_sgdm()).gradients(weights, one, seed)[0], autograph=False
    )
    each = np.array([r.vector(map(tf.convert_to_tensor, alone(one))) for one in specimen.dataset.rebatch(1)])
    clip = float(np.median(np.linalg.norm(each, axis=1)))
    process = dp_sgd(model, clip=clip, allow_duplicates=True)

    data = ClientData.from_arrays({"a": specimen.data}).batch(5)
    state, _ = process.next(process.initialize(), [data["a"]])

    moved = r.vector(weights.trainable) - r.vector(state.global_model_weights.trainable)
    r.assert_close(moved, clipped(each, clip).mean(0))


def test_a_model_with_variables_of_its_own_is_clipped_too():
    class WithoutStatistics(hand_written.Regression):
        def forward_pass(self, batch_input, training=True):
            return super().forward_pass(batch_input, training=False)

    process, start = dp_sgd(WithoutStatistics), np.array([0.5, -1, 0.25])

    state, _ = process.next(process.initialize(), {"a": hand_written.BATCHES})

    each = np.array(
        [r.gradient(start, x[None], y[None]) for x, y in zip(hand_written.X, hand_written.Y, strict=True)]
    )
    r.assert_close(r.vector(state.global_model_weights.trainable), [0.5, -1, 0] - clipped(each, 1.0).mean(0))


def test_a_dense_kernels_gradient_is_never_formed_for_each_example():
    network = zoo.classifier(keras.layers.Dense(7, kernel_regularizer="l2"), shape=(11,))
    spec = tf.TensorSpec([5, 11]), tf.TensorSpec([5], tf.int32)
    model = models.from_keras_model(network, input_spec=spec)
    training, weights = LocalTraining(model, build_sgdm()), model.initial_weights.map(tf.constant)

    def gradients_of(trainable, *example):
        return training.gradients(weights._replace(trainable=trainable), *example)[0]

    @tf.function(autograph=False)
    def total(batch):
        return clipped_sum(
            gradients_of, weights.trainable, batch, tf.zeros([5, 2], tf.int64), tf.ones(5), 1.0
        )

    graph = total.get_concrete_function(spec).graph
    graphs = [graph, *(function.graph for function in graph._functions.values())]
    sizes = {t.shape.num_elements() for g in graphs for op in g.get_operations() for t in op.outputs}
    assert 11 * 7 in sizes
    assert 5 * 11 * 7 not in sizes


def wide(inputs):
    """The loss is linear in the kernel, so a record's gradient is its features."""
    network = keras.Sequential([keras.Input((inputs,)), keras.layers.Dense(1, None, False, "zeros")])
    spec = tf.TensorSpec([None, inputs]), tf.TensorSpec([None])
    return models.from_keras_model(network, lambda y, prediction: prediction[:, 0], spec)


def kernel_after(process, clients, state=None):
    state, _ = process.next(state or process.initialize(), clients)
    return state.global_model_weights.trainable[0][:, 0]


def test_the_noise_is_gaussian_of_the_stated_size_and_fresh_unless_it_has_its_own_seed():
    model, records = wide(20001), [(np.zeros([2, 20001], np.float32), np.float32([0, 1]))]
    options = {"noise_multiplier": 3.0, "clip": 0.5, "batch_size": 2, "epochs": 4, "seed": 0}
    fresh, seeded = dp_sgd(model, **options), dp_sgd(model, noise_seed=1, **options)

    noise = kernel_after(seeded, {"a": records})
    later = seeded.set_model_weights(
        seeded.next(seeded.initialize(), {"a": records}).state, model.initial_weights
    )
    others = [kernel_after(seeded, {"b": records}), kernel_after(seeded, {"a": records}, later)]
    others += [kernel_after(fresh, {"a": records}) for _ in range(2)]

    assert stats.kstest(noise / (3.0 * 0.5 / 2 * np.sqrt(4)), "norm").pvalue > 1e-3
    assert abs(np.corrcoef([noise, *others]) - np.eye(5)).max() < 0.05
    assert abs(np.corrcoef(noise[:10000] ** 2, noise[10001:] ** 2)[0, 1]) < 0.05
    np.testing.assert_array_equal(noise, kernel_after(seeded, {"a": records}))


def test_batches_are_poisson_samples_even_empty_ones():
    """Each record has a weight of its own, which counts the batches that it was in."""
    process = dp_sgd(wide(400), batch_size=1, epochs=3, noise_seed=0)

    times = -kernel_after(process, {"a": [(np.eye(400, dtype=np.float32), np.zeros(400, np.float32))]})

    r.assert_close(times, np.round(times))
    assert times.mean() == pytest.approx(3, abs=0.3)
    assert times.var() == pytest.approx(3, abs=0.7)  # Shuffling would give 0.


def test_one_wild_record_moves_the_update_by_at_most_the_clip():
    process = dp_sgd(wide(3), clip=0.5)
    for wild, moved in (1e6, 0.5 / 4), (1e30, 0), (np.inf, 0), (np.nan, 0):
        x = np.float32([[0, 0, 0], [0, 0, 0], [0, 0, 0], [wild, 1, 1]])
        kernel = kernel_after(process, {"a": [(x, np.arange(4, dtype=np.float32))]})
        r.assert_close(np.linalg.norm(kernel), moved)


def test_each_record_has_its_own_dropout_mask():
    stack = [keras.Input((2000,)), keras.layers.Dropout(0.5), keras.layers.Dense(1, None, False, "zeros")]
    spec = tf.TensorSpec([None, 2000]), tf.TensorSpec([None])
    model = models.from_keras_model(keras.Sequential(stack), lambda y, prediction: prediction[:, 0], spec)
    records = [(np.ones([2, 2000], np.float32), np.float32([0, 1]))]

    times_kept = -kernel_after(dp_sgd(model, clip=1e3, noise_seed=0), {"a": records})

    assert np.mean(times_kept == 1) == pytest.approx(0.5, abs=0.05)


def test_each_site_has_its_own_epsilon_and_no_loss_is_released():
    def expected(rate, steps):
        event = dp_accounting.PoissonSampledDpEvent(rate, dp_accounting.GaussianDpEvent(noise))
        return dp_accounting.rdp.RdpAccountant().compose(event, steps).get_epsilon(1e-5)

    noise = algorithms.dp_sgd_noise_multiplier(2.0, delta=1e-5, rounds=3, num_records=[9, 14], batch_size=4)
    process = dp_sgd(
        r.linear(),
        noise_multiplier=noise,
        batch_size=4,
        update_hook=lambda client, update, weight: (update, 0.0 if client == "c" else weight),
    )

    state, history = r.train(process, ["abc", "bc", ["b", "empty"]])

    spent = algorithms.dp_sgd_epsilons(state, 1e-5)
    wanted = {"a": expected(1, 1), "b": expected(4 / 9, 9), "c": expected(4 / 14, 8), "empty": 0}
    assert spent == pytest.approx(wanted)
    assert 1.99 < spent["b"] <= 2.0
    assert history[0]["client_work"]["train"] == {"num_examples": 12, "num_batches": 4}


def test_what_would_void_the_guarantee_is_refused():
    twice = ClientData.from_arrays(r.ARRAYS).repeat(2).batch(4)
    process = dp_sgd(r.linear())

    with pytest.raises(Exception, match="pass `epochs` in place of `repeat`") as error:
        process.next(process.initialize(), [twice["b"]])
    assert "'b'" in f"{error.value} {getattr(error.value, '__notes__', '')}"
    with pytest.raises(ValueError, match="moving_mean.*GroupNormalization"):
        dp_sgd(r.normalized())
    with pytest.raises(TypeError, match="dense and padded"):
        dp_sgd(zoo.ZOO["ragged_and_sparse"]().wrap())
    with pytest.raises(TypeError, match="build_dp_sgd"):
        algorithms.dp_sgd_epsilons(tff.learning.algorithms.build_fed_sgd(r.linear()).initialize())
