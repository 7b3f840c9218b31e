import math
import secrets

import dp_accounting
import numpy as np
import pytest
import scipy.special
import scipy.stats
import tensorflow as tf
from numpy.testing import assert_allclose, assert_array_equal

from tests.aggregators.helpers import aggregate, create, results, run_rounds, vectors
from tff_lite import aggregators as agg
from tff_lite.aggregators.privacy.distributed import _EXTRA_VARIANCE
from tff_lite.learning.aggregator_recipes import ddp_secure_aggregator, dp_aggregator

Private = agg.DifferentiallyPrivateFactory
ZEROS = np.zeros(2**14, np.float32)
MECHANISMS = [
    lambda noise, seed: Private.gaussian_fixed(noise, 10, 3.0, seed=seed),
    lambda noise, seed: Private.distributed_skellam(noise, 10, 3.0, seed=seed),
    lambda noise, seed: Private.tree_aggregation(noise, 10, 3.0, noise_seed=seed),
]


def correlation(a, b):
    return abs(np.corrcoef(a, b)[0, 1])


@pytest.mark.parametrize("mechanism", MECHANISMS[:2])
@pytest.mark.parametrize("seed", [None, 0])
def test_noise_has_the_stated_deviation_for_any_cohort_and_is_independent(mechanism, seed):
    half = ZEROS[: 2**13]
    process = create(mechanism(2.0, seed), (half, half))
    for clients in 0, 1, 24:
        first, second = results(run_rounds(process, 2, [(half, half)] * clients))

        assert scipy.stats.kstest(first.ravel() / (2.0 * 3.0 / 10), "norm").pvalue > 1e-6
        assert first.std() == pytest.approx(0.6, 0.03)
        assert correlation(first.ravel(), second.ravel()) < 0.045
        assert correlation(*first) < 0.06
        assert correlation(first.ravel()[1:], first.ravel()[:-1]) < 0.045


@pytest.mark.parametrize("mechanism", MECHANISMS)
def test_one_client_moves_the_sum_by_at_most_the_clip(mechanism):
    others = vectors(5, 64)
    process = create(mechanism(1.0, 7), others[0])
    without = process.next(process.initialize(), others).result
    for scale in 0.1, 1.0, 1e6, 1e30:
        [extra] = vectors(1, 64, seed=1, scale=scale)

        moved = np.linalg.norm(10 * (process.next(process.initialize(), [*others, extra]).result - without))

        assert moved <= 3.0 * (1 + 1e-4)
        assert scale == 1e30 or moved == pytest.approx(min(3, np.linalg.norm(extra)), 1e-3)


@pytest.mark.parametrize("mechanism", MECHANISMS)
def test_unseeded_noise_is_new_on_every_call_even_with_a_global_seed(mechanism):
    tf.random.set_seed(0)
    try:
        process = create(mechanism(1.0, None), ZEROS)
        state = process.initialize()
        first = process.next(state, [ZEROS]).result
        tf.random.set_seed(0)
        assert correlation(first, process.next(state, [ZEROS]).result) < 0.045
    finally:
        tf.random.set_seed(None)


def test_unseeded_noise_comes_from_the_system_and_no_key_is_in_the_state(monkeypatch):
    process = create(dp_aggregator(1.0, 100), ZEROS)
    monkeypatch.setattr(secrets, "token_bytes", bytes)

    first, second = (process.next(process.initialize(), [ZEROS]).result for _ in range(2))

    assert_array_equal(first, second)
    assert "int64" not in str(process.state_type)


@pytest.mark.parametrize("efficient", [False, True])
def test_the_running_total_of_a_tree_has_one_node_for_each_set_bit(efficient):
    factory = Private.tree_aggregation(1.0, 1, 1.0, noise_seed=0, use_efficient=efficient)

    totals = results(aggregate(factory, [ZEROS], rounds=17)).cumsum(0)

    for rounds, total in enumerate(totals, 1):
        levels = [level for level in range(5) if rounds >> level & 1]
        expected = sum(1 / (2 - 2.0**-level) if efficient else 1 for level in levels)
        assert total.var() == pytest.approx(expected, 0.05)


def test_an_adaptive_clip_shares_the_noise_between_sum_and_count():
    factory = Private.gaussian_adaptive(1.0, 20, 1.0, learning_rate=0.2, seed=0)
    values = [0.0] * 10 + [1e9] * 10  # Half are always clipped, so only noise moves the clip.

    outputs = aggregate(factory, values, rounds=400)

    clips, stddevs = np.array(
        [list(output.measurements["dp_query_metrics"].values()) for output in outputs]
    ).T
    assert_allclose(stddevs / clips, (1 - 1 / 4) ** -0.5, 1e-5)
    sum_noise, count_noise = 20 * results(outputs) / clips - 10, np.diff(np.log(clips)) * 20 / 0.2
    assert sum_noise.std() == pytest.approx((1 - 1 / 4) ** -0.5, 0.12)
    assert count_noise.std() == pytest.approx(1, 0.12)
    assert correlation(sum_noise[:-1], count_noise) < 0.17


@pytest.mark.parametrize(
    "factory",
    [
        dp_aggregator(0.0, 8),
        ddp_secure_aggregator(0.0, 8),
        ddp_secure_aggregator(0.0, 8, rotation_type="dft"),
    ],
)
def test_without_noise_the_recipes_give_the_clipped_mean(factory):
    values = vectors(6, 99, scale=0.01)
    norms = np.linalg.norm(values, axis=1)

    first, second = aggregate(factory, [*values, np.full(99, 22, np.float32)], rounds=2)

    clip = 0.1 * np.exp(-0.2 * (np.sum(norms <= 0.1) + 1 - 3.5) / 8)
    assert_allclose(first.result, np.minimum(1, 0.1 / norms) @ values / 8, atol=1e-6)
    assert_allclose(second.result, np.minimum(1, clip / norms) @ values / 8, atol=1e-6)
    assert (first.measurements["zeroing_norm"], second.measurements["zeroing_norm"]) == (21, 21)
    assert factory.privacy.epsilon(rounds=1, population=100, delta=1e-5) == math.inf


def library_epsilon(event, **options):
    return dp_accounting.rdp.RdpAccountant(**options).compose(event).get_epsilon(1e-5)


def test_epsilon_is_the_librarys_for_poisson_sampling():
    privacy = dp_aggregator(1.1, 100).privacy
    one_round = dp_accounting.PoissonSampledDpEvent(0.02, dp_accounting.GaussianDpEvent(1.1))

    epsilon = privacy.epsilon(rounds=300, population=5000, delta=1e-5)

    assert epsilon == pytest.approx(library_epsilon(dp_accounting.SelfComposedDpEvent(one_round, 300)))
    assert (privacy.sampling, privacy.epsilon(rounds=0, population=5000, delta=1e-5)) == ("poisson", 0)


@pytest.mark.parametrize("rounds", [1, 7, 8, 50])
def test_one_epoch_of_a_tree_costs_what_the_library_says(rounds):
    event = dp_accounting.SingleEpochTreeAggregationDpEvent(3.0, rounds)
    expected = library_epsilon(event, neighboring_relation=dp_accounting.NeighboringRelation.REPLACE_SPECIAL)

    privacy = Private.tree_aggregation(3.0, 10, 1.0).privacy

    assert privacy.epsilon(rounds=rounds, population=500, delta=1e-5) == pytest.approx(expected)


@pytest.mark.parametrize(("rounds", "period"), [(16, 1), (16, 4), (23, 3), (40, 7)])
def test_several_epochs_of_a_tree_are_charged_at_least_the_worst_client(rounds, period):
    def squared_sensitivity(first):
        turns = np.arange(first, rounds, period)
        return sum(np.sum(np.bincount(turns >> j)[: rounds >> j] ** 2) for j in range(rounds.bit_length()))

    worst = max(map(squared_sensitivity, range(period)))
    exact = library_epsilon(dp_accounting.GaussianDpEvent(20 / worst**0.5))

    epsilon = agg.PrivacyAccounting(20, 10, "cyclic").epsilon(
        rounds=rounds, population=10 * period, delta=1e-5
    )

    assert exact - 1e-9 <= epsilon < 1.5 * exact


@pytest.mark.parametrize(("variance", "shift"), [(1.0, 1), (9.0, 1), (9.0, 3), (100.0, 5)])
def test_skellam_noise_diverges_no_more_than_the_gaussian_that_is_accounted(variance, shift):
    rate = (variance + _EXTRA_VARIANCE) / 2
    points = np.arange(-150, 151)
    shifted, centred = (np.log(scipy.special.ive(abs(points - mean), 2 * rate)) for mean in (shift, 0))
    for order in 2, 3, 8:
        divergence = scipy.special.logsumexp(order * shifted + (1 - order) * centred) / (order - 1)
        assert 0 < divergence <= order * shift**2 / (2 * variance)


def test_the_noise_for_a_target_is_just_enough(caplog):
    run = {"rounds": 20, "population": 2000, "delta": 1e-5}

    noise = agg.noise_multiplier_for(2.0, clients_per_round=100, **run)

    assert 1.98 < dp_aggregator(noise, 100).privacy.epsilon(**run) <= 2.0
    assert not caplog.records


FIXED = Private.gaussian_fixed(1.0, 10, 1.0)
ADAPTIVE_BOUND = agg.PrivateQuantileEstimationProcess.no_noise


@pytest.mark.parametrize(
    ("build", "error", "message"),
    [
        (lambda: FIXED.create(np.float32, np.float32), TypeError, "weights would void"),
        (lambda: dp_aggregator(1.0, 100).create(np.float32, np.float32), TypeError, "weights would void"),
        (lambda: agg.as_weighted_aggregator(FIXED), ValueError, "refuses weights"),
        (lambda: agg.MeanFactory(FIXED), ValueError, "steer a private"),
        (lambda: agg.UnweightedMeanFactory(agg.concat_factory(FIXED)), ValueError, "steer a private"),
        (
            lambda: agg.zeroing_factory(ADAPTIVE_BOUND(1, 0.5, 1), FIXED),
            ValueError,
            "adaptive `zeroing_norm`",
        ),
        (lambda: agg.clipping_factory(1.0, agg.SumFactory(), FIXED), ValueError, "cannot be private"),
        (lambda: dp_aggregator(1.0, 10), ValueError, "more clients or a fixed clip"),
        (
            lambda: dp_aggregator(1.0, 100).with_noise_multiplier(10),
            ValueError,
            "more clients or a fixed clip",
        ),
        (lambda: dp_aggregator(-1.0, 100), ValueError, "`noise_multiplier` must be at least 0"),
        (lambda: dp_aggregator(1.0, 0), ValueError, "`clients_per_round` must be above 0"),
        (lambda: Private.gaussian_fixed(1.0, 10, math.inf), ValueError, "`clip`"),
        (lambda: create(ddp_secure_aggregator(1.0, 100, bits=8), ZEROS), ValueError, "Raise `bits`"),
        (lambda: ddp_secure_aggregator(1.0, 100, rotation_type="x"), ValueError, "`rotation_type`"),
        (lambda: FIXED.privacy.epsilon(rounds=1, population=9, delta=1e-5), ValueError, "`population`"),
        (
            lambda: FIXED.privacy.calibrated(1e-4, rounds=99, population=10, delta=1e-9),
            ValueError,
            "No noise",
        ),
    ],
)
def test_what_would_break_the_guarantee_is_refused(build, error, message):
    with pytest.raises(error, match=message):
        build()
