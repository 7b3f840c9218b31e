import numpy as np
import pytest
import scipy.optimize
import scipy.stats
from numpy.testing import assert_allclose

from tests.aggregators.helpers import aggregate, create, vectors
from tff_lite import aggregators as agg
from tff_lite.compiler import plan_of


def krum_ranking(rows, faulty):
    distances = ((rows[:, None] - rows) ** 2).sum(-1)
    return np.argsort(np.sort(distances)[:, 1 : len(rows) - faulty - 1].sum(1), kind="stable")


def bulyan(rows, faulty):
    rest, picked = list(rows), []
    while len(rest) > 2 * faulty:
        picked.append(rest.pop(krum_ranking(np.array(rest), faulty)[0]))
    nearest = np.argsort(np.abs(picked - np.median(picked, 0)), 0)[: len(rows) - 4 * faulty]
    return np.take_along_axis(np.array(picked), nearest, 0).mean(0)


def geometric_median(rows):
    def gradient(point):
        return ((point - rows) / np.linalg.norm(point - rows, axis=1, keepdims=True)).sum(0)

    return scipy.optimize.root(gradient, np.median(rows, 0)).x


@pytest.mark.parametrize(
    ("factory", "reference"),
    [
        (agg.MedianFactory(), lambda rows: np.median(rows, 0)),
        (agg.TrimmedMeanFactory(0.25), lambda rows: scipy.stats.trim_mean(rows, 0.25)),
        (agg.GeometricMedianFactory(), geometric_median),
        (agg.KrumFactory(3), lambda rows: rows[krum_ranking(rows, 3)[0]]),
        (agg.MultiKrumFactory(3), lambda rows: rows[krum_ranking(rows, 3)[:-3]].mean(0)),
        (agg.MultiKrumFactory(3, 4), lambda rows: rows[krum_ranking(rows, 3)[:4]].mean(0)),
        (agg.BulyanFactory(3), lambda rows: bulyan(rows, 3)),
    ],
)
def test_each_matches_numpy_and_shrugs_off_attackers(factory, reference):
    process = create(factory, np.zeros(9, np.float32))
    for clients in 15, 16:
        rows = np.array(vectors(clients, 9, seed=clients))
        rows[[2, 5]] = [[1e15], [-40]]

        result = process.next(process.initialize(), list(rows)).result

        assert_allclose(result, reference(rows.astype(np.float64)), atol=1e-4)
        assert np.abs(result).max() < 3


def test_the_geometric_median_can_rest_on_a_value_or_leave_one():
    process = create(agg.GeometricMedianFactory(), np.zeros(2, np.float32))

    def median(*points):
        return process.next(process.initialize(), list(np.float32(points))).result

    assert_allclose(median([1, 1], [1, 1], [9, 0]), [1, 1])
    assert_allclose(median([0, 0], [1, 0], [0, 1]), [(3 - 3**0.5) / 6] * 2, atol=1e-4)  # The Fermat point.


def test_explain_shows_that_the_values_are_kept():
    [client_pass] = plan_of(create(agg.MedianFactory(), 1.0).next).passes

    assert client_pass.kept


def test_too_few_clients_for_krum_is_an_error():
    with pytest.raises(ValueError, match="at least 7 clients to withstand 2, but `clients_per_round` is 6"):
        agg.KrumFactory(2, clients_per_round=6)
    with pytest.raises(Exception, match="BulyanFactory needs at least 7 clients"):
        aggregate(agg.BulyanFactory(1), vectors(6, 2))


def test_a_round_left_short_by_dropouts_is_skipped():
    output = aggregate(agg.KrumFactory(2, clients_per_round=10), vectors(6, 2))

    assert np.isnan(output.result).all()
    assert output.measurements["too_few_clients"] == 1


def test_rounds_with_no_client_or_no_finite_one():
    process = create(agg.KrumFactory(0), 1.0)

    assert np.isnan(process.next(process.initialize(), []).result)
    output = process.next(process.initialize(), [np.nan] * 3)
    assert (output.result, output.measurements["non_finite_count"]) == (0, 3)
