import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from tests.aggregators.helpers import create, results, run_rounds, vectors
from tff_lite import aggregators as agg
from tff_lite.backends.native import local_execution_context
from tff_lite.compiler import plan_of
from tff_lite.frontend import federated_among, federated_computation
from tff_lite.learning import aggregator_recipes as recipes
from tff_lite.types import at_clients

VALUES = vectors(9, 32, scale=0.01)
FIXED_DP = agg.DifferentiallyPrivateFactory.gaussian_fixed(0.0, 6, 1.0)
MEANS = {
    "robust": recipes.robust_aggregator(),
    "compressed": recipes.compression_aggregator(threshold=0, quantization_bits=12),
    "secure": recipes.secure_aggregator(),
    "secure unweighted": recipes.secure_aggregator(weighted=False),
    "private": recipes.dp_aggregator(0.0, 6),
    "distributed private": recipes.ddp_secure_aggregator(0.0, 6),
    "zeroed inside clipped, private": agg.clipping_factory(1.0, agg.zeroing_factory(1.0, FIXED_DP)),
    "clipped inside the mean, encoded": agg.MeanFactory(
        agg.clipping_factory(1.0, agg.zeroing_factory(1.0, agg.EncodedSumFactory(agg.encoders.top_k(1.0))))
    ),
    "rotated onto a secure grid": agg.UnweightedMeanFactory(
        agg.HadamardTransformFactory(agg.StochasticDiscretizationFactory(1e-6, agg.SecureSumFactory(10**6)))
    ),
}


@pytest.mark.parametrize("name", MEANS)
def test_a_nesting_is_one_pass_that_keeps_nothing_and_averages_the_clients_who_take_part(name):
    factory = MEANS[name]
    process = create(factory, VALUES[0])

    @federated_computation(at_clients(np.bool_), at_clients((np.float32, [32])), at_clients(np.float32))
    def mean_among(keep, value, weight):
        arguments = (value, weight) if factory.is_weighted else (value,)
        return federated_among(keep, process.next, process.initialize(), *arguments)

    [client_pass] = plan_of(mean_among).passes
    result = mean_among([True] * 6 + [False] * 3, VALUES, [2.0] * 9).result

    assert not client_pass.kept
    assert_allclose(result, np.mean(VALUES[:6], 0), atol=2e-5)
    assert factory.is_secure == ("secure" in name or "distributed" in name)
    assert factory.is_private == ("private" in name)


@pytest.mark.parametrize(
    "factory",
    [
        agg.EncodedSumFactory(agg.encoders.rotated_quantization(2, 0.5), error_feedback=True),
        recipes.dp_aggregator(1.0, 70, seed=1),
        recipes.ddp_secure_aggregator(1.0, 70, seed=1),
        agg.DifferentiallyPrivateFactory.tree_aggregation(1.0, 70, 1.0, noise_seed=1),
        agg.UnweightedReservoirSamplingFactory(5, seed=1),
    ],
)
def test_seeded_results_do_not_depend_on_workers_or_on_the_compiler(factory):
    process, values = create(factory, VALUES[0]), dict(enumerate(vectors(70, 32)))

    def run(**options):
        with local_execution_context(**options):
            return results(run_rounds(process, 2, values))

    expected = run(workers=1)

    assert_array_equal(run(workers=7), expected)
    assert_allclose(run(compile=False), expected, atol=1e-4)


def test_the_secure_recipe_has_no_plain_aggregation():
    text = create(recipes.secure_aggregator(), VALUES[0]).next.to_building_block().compact_representation()

    assert "federated_secure_sum" in text
    assert "federated_sum" not in text
    assert "federated_aggregate" not in text
