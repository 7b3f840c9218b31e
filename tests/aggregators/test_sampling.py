import numpy as np
import pytest
import scipy.stats
from numpy.testing import assert_array_equal

from tests.aggregators.helpers import aggregate, results
from tff_lite import aggregators as agg
from tff_lite.aggregators.sampling import empty_reservoir
from tff_lite.frontend import federated_computation
from tff_lite.types import SequenceType, TensorType, at_clients, infer_type

CLIENTS = list(range(40))


def assert_uniform(samples):
    assert all(len(set(sample)) == 8 for sample in samples)
    assert scipy.stats.chisquare(np.bincount(np.ravel(samples), minlength=40)).pvalue > 1e-6


def test_federated_sample_is_uniform():
    sample = federated_computation(lambda x: agg.federated_sample(x, 8), at_clients(np.int32))

    assert_uniform([sample(CLIENTS) for _ in range(150)])


@pytest.mark.parametrize("seed", [None, 1])
def test_a_reservoir_is_uniform(seed):
    assert_uniform(
        results(aggregate(agg.UnweightedReservoirSamplingFactory(8, seed=seed), CLIENTS, rounds=150))
    )


def test_only_a_seeded_reservoir_repeats():
    def draw(seed):
        return aggregate(agg.UnweightedReservoirSamplingFactory(8, seed=seed), CLIENTS).result.tolist()

    assert draw(5) == draw(5) != draw(6)
    assert draw(None) != draw(None)


def test_a_small_cohort_is_kept_whole_with_its_rows_aligned():
    values = [{"name": str(index), "x": np.float32([index, np.nan])} for index in range(3)]

    output = aggregate(agg.UnweightedReservoirSamplingFactory(8), values)

    assert sorted(output.result["name"]) == [b"0", b"1", b"2"]
    assert_array_equal(output.result["x"][:, 0], [int(name) for name in output.result["name"]])
    assert output.measurements == {"name": 0, "x": 3}


def test_a_reservoir_starts_empty_and_unseeded():
    reservoir = empty_reservoir(TensorType(np.float32, [3]))

    assert str(infer_type(reservoir)) == "<random_seed=int64[2],random_values=int32[0],samples=float32[0,3]>"
    assert reservoir["random_seed"].tolist() == [-1, -1]
    with pytest.raises(TypeError, match="tensors of known shape"):
        agg.UnweightedReservoirSamplingFactory(1).create(SequenceType(np.int32))
