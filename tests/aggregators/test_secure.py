import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from tests.aggregators.helpers import aggregate, vectors
from tff_lite import aggregators as agg
from tff_lite.frontend import federated_computation
from tff_lite.types import at_clients

quantile = agg.PrivateQuantileEstimationProcess.no_noise


def test_floats_match_the_clipped_sum_within_the_quantization_bound():
    values = np.array(vectors(20, 50), np.float64)

    output = aggregate(agg.SecureSumFactory(2.1, -2.5), list(values))

    half_step = 4.6 / (2**32 - 1) / 2
    assert_allclose(output.result, values.clip(-2.5, 2.1).sum(0), rtol=0, atol=20 * half_step)
    assert output.measurements["secure_upper_clipped_count"] == np.sum(values.max(1) > 2.1)
    assert output.measurements["secure_lower_clipped_count"] == np.sum(values.min(1) < -2.5)


def test_integers_are_exact():
    values = [np.int32([-9, 2, 2**30]), np.int32([-1, 3, 4])]

    assert_array_equal(
        aggregate(agg.SecureSumFactory(7, -5), values).result, np.int32([-6, 5, 11]), strict=True
    )


def test_nan_is_sent_as_zero_and_counted():
    output = aggregate(agg.SecureSumFactory(4.0), [np.float32([np.nan, np.inf]), np.float32([1, 1])])

    assert_allclose(output.result, [1, 5], 1e-6)
    assert output.measurements["secure_upper_clipped_count"] == 1


def test_an_adaptive_bound_follows_the_largest_magnitude():
    first, second = aggregate(agg.SecureSumFactory(quantile(1.0, 1.0, np.log(4))), [-3.0], rounds=2)

    assert (first.result, second.result) == pytest.approx((-1, -3))
    assert second.measurements["secure_lower_threshold"] == pytest.approx(-4)


def test_two_estimators_follow_the_two_extremes():
    factory = agg.SecureSumFactory(quantile(8.0, 0.0, np.log(2)), quantile(1.0, 1.0, np.log(2)))

    last = aggregate(factory, [np.float32([1.5, 7])], rounds=2)[-1]

    assert_allclose(last.result, [2, 4], 1e-6)


def test_secure_quantized_sum():
    total = federated_computation(lambda x: agg.secure_quantized_sum(x, -1.0, 1.0), at_clients(np.float32))

    assert total([0.25, 3.0, -0.5]) == pytest.approx(0.75)


@pytest.mark.parametrize(("symmetric", "expected"), [(False, [3, 1, 0]), (True, [-1, -4, 1])])
def test_a_modular_sum_wraps_around(symmetric, expected):
    values = [np.int32([4, -3, 100]), np.int32([4, -1, 0])]

    assert aggregate(agg.SecureModularSumFactory(5, symmetric), values).result.tolist() == expected


def test_overflow_is_an_error_and_not_a_wrong_sum():
    with pytest.raises(Exception, match="overflows int32"):
        aggregate(agg.SecureSumFactory(2**30, 0), [2**30, 2**30])


@pytest.mark.parametrize(
    ("build", "error", "message"),
    [
        (lambda: agg.SecureSumFactory(1.0, 2.0), ValueError, "below the upper"),
        (lambda: agg.SecureSumFactory(np.inf), ValueError, "finite"),
        (lambda: agg.SecureSumFactory(1.5).create(np.int32), TypeError, "must be integers"),
        (lambda: agg.SecureSumFactory(2**61).create(np.int64), ValueError, "could overflow"),
        (
            lambda: agg.SecureSumFactory(1).create([np.int32, np.float32]),
            TypeError,
            "all floats or all integers",
        ),
        (lambda: agg.SecureModularSumFactory(2**33).create(np.int32), ValueError, "could overflow int32"),
    ],
)
def test_bad_input_is_named(build, error, message):
    with pytest.raises(error, match=message):
        build()
