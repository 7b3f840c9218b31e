"""Rotations and discretization."""

import numpy as np
import pytest
import scipy.linalg
import tensorflow as tf
from numpy.testing import assert_allclose, assert_array_equal

from tests.aggregators.helpers import aggregate, results, vectors
from tff_lite import aggregators as agg
from tff_lite.aggregators.discretization import rounded_squared_norm_bound
from tff_lite.aggregators.rotation import hadamard

SHOWING_SUM = agg.add_measurements(agg.SumFactory(), server_measurement_fn=lambda total: {"sum": total})


@pytest.mark.parametrize("block", [1, 2, 64, 128, 1024])
def test_hadamard_matches_scipy_in_each_block(block):
    rows = np.array(vectors(3, block))

    found = hadamard(tf.reshape(rows, [-1]), block)

    assert_allclose(found, (rows @ scipy.linalg.hadamard(block)).ravel() / block**0.5, atol=1e-5)


@pytest.mark.parametrize(
    ("kind", "name", "size"),
    [(agg.HadamardTransformFactory, "hd", 8192), (agg.DiscreteFourierTransformFactory, "dft", 5002)],
)
def test_a_rotation_spreads_a_spike_anew_each_round_and_is_undone(kind, name, size):
    spike = np.zeros(5001, np.float32)
    spike[7] = 1
    value = (spike, np.int32([[3, -4, 5]]), np.float64(2), np.zeros(0, np.float32))

    outputs = aggregate(kind(SHOWING_SUM, num_repeats=2), [value, value], rounds=2)

    first, second = (output.measurements[name]["sum"][0] for output in outputs)
    assert first.shape == (size,)
    assert np.linalg.norm(first) == pytest.approx(2, 1e-5)
    assert np.abs(first).max() < 0.2
    assert abs(first @ second) < 0.4
    for found, sent in zip(outputs[1].result, value, strict=True):
        assert found.dtype == sent.dtype
        assert_allclose(found, 2 * sent, atol=1e-5)


def test_deterministic_discretization_rounds_to_the_nearest_step():
    factory = agg.DeterministicDiscretizationFactory(0.5, SHOWING_SUM, agg.UnweightedMeanFactory())

    output = aggregate(factory, [np.float32([0.2, -0.8]), np.float32([1.3, 1.0])])

    assert_array_equal(
        output.measurements["deterministic_discretization"]["sum"], np.int32([3, 0]), strict=True
    )
    assert_allclose(output.result, [1.5, 0])
    assert output.measurements["distortion"] == pytest.approx(0.03, 1e-5)


@pytest.mark.parametrize("seed", [None, 3])
def test_stochastic_discretization_is_unbiased_and_independent(seed):
    factory = agg.StochasticDiscretizationFactory(1.0, agg.SumFactory(), seed=seed)

    first, second = results(aggregate(factory, [np.full(20_000, -0.3, np.float32)] * 10, rounds=2))

    assert first.mean() == pytest.approx(-3, abs=0.06)
    assert first.var() == pytest.approx(10 * 0.3 * 0.7, 0.06)
    assert abs(np.corrcoef(first, second)[0, 1]) < 0.04


def test_rounding_is_retried_until_the_norm_is_bounded():
    factory = agg.DiscretizationFactory(SHOWING_SUM, 10.0, stochastic=True, prior_norm_bound=1.0, seed=0)

    outputs = aggregate(factory, [np.full(400, 7, np.float32)], rounds=200)

    # Each entry is 0.5 on the grid, so one plain rounding in 40 would break the bound.
    squares = [np.sum(output.measurements["discretize"]["sum"] ** 2) for output in outputs]
    assert 180 < np.mean(squares) < max(squares) <= rounded_squared_norm_bound(10, 400)


@pytest.mark.parametrize("value", [1e9, np.nan])
def test_a_value_off_the_grid_is_an_error(value):
    with pytest.raises(Exception, match="too large for int32"):
        aggregate(agg.DeterministicDiscretizationFactory(0.1, agg.SumFactory()), [value])
