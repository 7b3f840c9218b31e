import math

import numpy as np
import pytest
from numpy.testing import assert_allclose

from tests.aggregators.helpers import aggregate, create, results, run_rounds, vectors
from tff_lite import aggregators as agg

quantile = agg.PrivateQuantileEstimationProcess.no_noise


def test_clipping_uses_the_norm_of_the_whole_structure_and_precedes_weighting():
    values = [(np.float32([3, 0]), np.float64(4)), (np.float32([0.6, 0]), np.float64(0))]

    output = aggregate(agg.clipping_factory(1.0, agg.MeanFactory()), values, [1.0, 3.0])

    assert_allclose(output.result[0], [0.6, 0], 1e-6)
    assert output.result[1] == pytest.approx(0.2)
    assert (output.measurements["clipping_norm"], output.measurements["clipped_count"]) == (1, 1)


@pytest.mark.parametrize(("order", "norm"), [(1, 7.0), (2, 5.0), (math.inf, 4.0)])
def test_zeroing_is_strict_in_each_norm(order, norm):
    values = [np.float32([3, -4]), np.float32([3, -4.01])]

    output = aggregate(agg.zeroing_factory(norm, agg.UnweightedMeanFactory(), order), values)

    assert_allclose(output.result, [1.5, -2])
    assert output.measurements["zeroed_count"] == 1


def test_an_adaptive_clip_follows_the_geometric_rule():
    values = vectors(8, 4)
    norms, clip, expected = np.linalg.norm(values, axis=1), 0.5, []
    for _ in range(12):
        expected.append(np.minimum(1, clip / norms) @ values)
        clip *= np.exp(-0.5 * (np.mean(norms <= clip) - 0.7))

    outputs = aggregate(agg.clipping_factory(quantile(0.5, 0.7, 0.5), agg.SumFactory()), values, rounds=12)

    assert_allclose(results(outputs), expected, 1e-4, 1e-6)


@pytest.mark.parametrize("secure", [False, True])
def test_an_estimate_settles_on_the_quantile_and_ignores_an_empty_round(secure):
    process = quantile(1.0, 0.75, 0.5, multiplier=2.0, increment=1.0, secure_estimation=secure)
    state = process.initialize()
    for _ in range(40):
        state = process.next(state, np.arange(1.0, 21).tolist())

    assert 15 <= state <= 16
    assert process.report(state) == pytest.approx(2 * state + 1)
    assert process.next(state, []) == state


def test_an_adaptive_bound_stays_finite_however_long_the_clients_diverge():
    process = create(agg.zeroing_factory(quantile(1e29, 0.98, 30.0), agg.SumFactory()), 1.0)

    assert not results(run_rounds(process, 4, [math.inf])).any()


@pytest.mark.parametrize(
    "factory",
    [
        agg.clipping_factory(100.0, agg.SumFactory()),
        agg.zeroing_factory(100.0, agg.SumFactory()),
        agg.zeroing_factory(100.0, agg.SumFactory(), norm_order=1),
        agg.DifferentiallyPrivateFactory.gaussian_fixed(0.0, 1, 100.0),
        agg.MedianFactory(),
        agg.TrimmedMeanFactory(),
        agg.GeometricMedianFactory(),
        agg.KrumFactory(0),
        agg.BulyanFactory(0),
    ],
)
def test_nan_or_infinity_anywhere_never_reaches_the_result(factory):
    good = np.ones(37, np.float32)
    process = create(factory, (good, good))
    for poison in math.nan, math.inf, -math.inf:
        for position in 0, 17, 36:
            bad = good.copy()
            bad[position] = poison

            output = process.next(process.initialize(), [(good, bad), (good, good), (bad, good)])

            assert_allclose(output.result, [good, good], 1e-6)


def test_a_weight_that_is_not_finite_counts_as_zero():
    assert aggregate(agg.clipping_factory(9.0, agg.MeanFactory()), [1.0, 5.0], [2.0, math.nan]).result == 1


def test_half_precision_is_clipped_without_overflow():
    output = aggregate(agg.clipping_factory(5.0, agg.SumFactory()), [np.float16([300, 400])])

    assert_allclose(output.result, [3, 4], 2e-3)


@pytest.mark.parametrize(
    ("build", "error", "message"),
    [
        (lambda: agg.clipping_factory(0, agg.SumFactory()), ValueError, "`clipping_norm` must be above 0"),
        (lambda: agg.zeroing_factory(math.nan, agg.SumFactory()), ValueError, "`zeroing_norm`"),
        (lambda: agg.zeroing_factory(1, agg.SumFactory(), 3), ValueError, "`norm_order`"),
        (lambda: agg.clipping_factory(1, agg.SumFactory()).create(np.int32), TypeError, "clipping_factory"),
        (lambda: quantile(1.0, 80, 0.2), ValueError, "`target_quantile`"),
    ],
)
def test_bad_input_is_named(build, error, message):
    with pytest.raises(error, match=message):
        build()
