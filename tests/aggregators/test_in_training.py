"""Aggregators inside FedAvg, on a linear regression whose true weights are known."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from numpy.testing import assert_allclose, assert_array_equal

from tff_lite import aggregators as agg
from tff_lite import learning

TRUTH = np.linspace(-1, 1, 8, dtype=np.float32)[:, None]


def clients(count=10, hostile=0):
    inputs = np.random.default_rng(0).normal(size=(count, 40, 8)).astype(np.float32)
    return {index: [(x, x @ TRUTH * (-30 if index < hostile else 1))] for index, x in enumerate(inputs)}


def fed_avg(aggregator, recipe=None):
    network = keras.Sequential(
        [keras.Input((8,)), keras.layers.Dense(1, use_bias=False, kernel_initializer="zeros")]
    )
    spec = tf.TensorSpec([None, 8]), tf.TensorSpec([None, 1])
    model = learning.models.from_keras_model(network, keras.losses.MeanSquaredError(), spec)
    algorithms = learning.algorithms
    build = (
        algorithms.build_weighted_fed_avg if aggregator.is_weighted else algorithms.build_unweighted_fed_avg
    )
    distributor = recipe and learning.build_encoded_broadcast_process_from_model(model, recipe)
    return build(
        model, learning.optimizers.build_sgdm(0.1), model_aggregator=aggregator, model_distributor=distributor
    )


def train(process, data, rounds):
    state = process.initialize()
    for _ in range(rounds):
        state, metrics = process.next(state, data)
    return process.get_model_weights(state).trainable[0], metrics


@pytest.mark.parametrize("aggregator", [agg.MedianFactory(), agg.TrimmedMeanFactory(0.2), agg.KrumFactory(2)])
def test_robust_aggregators_learn_with_two_hostile_clients_in_ten(aggregator):
    weights, _ = train(fed_avg(aggregator), clients(hostile=2), 80)

    assert_allclose(weights, TRUTH, atol=0.01)


def test_the_mean_does_not():
    weights, _ = train(fed_avg(agg.UnweightedMeanFactory()), clients(hostile=2), 80)

    assert np.abs(weights - TRUTH).max() > 1


def test_a_round_too_short_for_krum_leaves_the_model_as_it_was():
    weights, metrics = train(fed_avg(agg.KrumFactory(2, clients_per_round=10)), clients(6), 1)

    assert_array_equal(weights, np.zeros_like(TRUTH))
    assert metrics["aggregator"]["too_few_clients"] == 1


def test_training_with_compression_both_ways_converges_and_reports_its_bytes():
    upload = agg.MeanFactory(agg.EncodedSumFactory(agg.encoders.top_k(0.5), error_feedback=True))

    weights, metrics = train(fed_avg(upload, agg.encoders.uniform_quantization(12)), clients(), 80)

    assert_allclose(weights, TRUTH, atol=0.01)
    assert metrics["bytes"] == {"broadcast": 10 * (12 + 8), "upload": 10 * (4 * 4 + 2)}


def test_a_private_round_adds_noise_even_with_no_clients():
    weights, _ = train(fed_avg(learning.dp_aggregator(1.0, 100)), [], 1)

    assert np.all((weights != 0) & (np.abs(weights) < 0.01))
