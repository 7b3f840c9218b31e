import dataclasses
from collections import OrderedDict

import numpy as np
import pytest
import tensorflow as tf
from numpy.testing import assert_allclose

from tests.aggregators.helpers import aggregate, create, vectors
from tff_lite import aggregators as agg
from tff_lite.frontend import (
    federated_computation,
    federated_map,
    federated_max,
    federated_zip,
    tf_computation,
)
from tff_lite.templates import AggregationProcess, MeasuredProcessOutput
from tff_lite.types import SequenceType, TensorType, at_clients, to_type

FLOAT = TensorType(np.float32)
PAIR = to_type([TensorType(np.float32, [2]), FLOAT])
PRIVATE = agg.DifferentiallyPrivateFactory.gaussian_fixed(1.0, 10, 1.0)


@pytest.mark.parametrize(
    ("factory", "state", "measurements"),
    [
        (agg.SumFactory(), "<>", "<>"),
        (agg.MeanFactory(), "<value_sum_process=<>,weight_sum_process=<>>", "<mean_value=<>,mean_weight=<>>"),
        (agg.UnweightedMeanFactory(), "<<>,<>>", "<mean_value=<>,mean_count=<>>"),
        (agg.concat_factory(agg.SumFactory()), "<>", "<>"),
        (
            agg.concat_factory(agg.MeanFactory()),
            "<value_sum_process=<>,weight_sum_process=<>>",
            "<mean_value=<>,mean_weight=<>>",
        ),
        (agg.HadamardTransformFactory(), "<<>,int64[2]>", "<hd=<>>"),
        (agg.DiscreteFourierTransformFactory(), "<<>,int64[2]>", "<dft=<>>"),
        (
            agg.DiscretizationFactory(agg.SumFactory(), 10.0),
            "<scale_factor=float32,prior_norm_bound=float32,inner_agg_process=<>>",
            "<discretize=<>>",
        ),
        (
            agg.StochasticDiscretizationFactory(0.1, agg.SumFactory(), agg.UnweightedMeanFactory()),
            "<step_size=float32,inner_agg_process=<>>",
            "<stochastic_discretization=<>,distortion=float32>",
        ),
    ],
)
def test_signatures_are_those_of_tff(factory, state, measurements):
    process = create(factory, PAIR)

    weight = ",weight={float32}@CLIENTS" if factory.is_weighted else ""
    assert str(process.initialize.type_signature) == f"( -> {state}@SERVER)"
    assert str(process.next.type_signature) == (
        f"(<state={state}@SERVER,value={{{PAIR}}}@CLIENTS{weight}> -> "
        f"<state={state}@SERVER,result={PAIR}@SERVER,measurements={measurements}@SERVER>)"
    )


def test_sum_and_means_match_numpy():
    values, weights = vectors(5, 3), [1.0, 2.0, 0.0, 4.0, 0.5]

    assert_allclose(aggregate(agg.SumFactory(), values).result, np.sum(values, 0), 1e-5)
    assert_allclose(aggregate(agg.UnweightedMeanFactory(), values).result, np.mean(values, 0), 1e-5)
    assert_allclose(
        aggregate(agg.MeanFactory(), values, weights).result, np.average(values, 0, weights), 1e-5
    )


def test_a_total_weight_of_zero_gives_nan_unless_asked_for_zero():
    assert np.isnan(aggregate(agg.MeanFactory(), [1.0], [0.0]).result)
    assert aggregate(agg.MeanFactory(no_nan_division=True), [1.0], [0.0]).result == 0


@dataclasses.dataclass
class Update:
    kernel: np.ndarray
    bias: np.ndarray


def test_concat_keeps_containers_and_shapes():
    value = Update(np.arange(6.0).reshape(2, 3), np.float64(7))

    result = aggregate(agg.concat_factory(agg.SumFactory()), [value, value]).result

    assert_allclose(result.kernel, 2 * value.kernel)
    assert result.bias == 14


def test_as_weighted_ignores_the_weight():
    assert aggregate(agg.as_weighted_aggregator(agg.SumFactory()), [1.0, 2.0], [5.0, 7.0]).result == 3


def test_added_measurements_join_the_inner_ones():
    factory = agg.add_measurements(
        agg.MeanFactory(),
        client_measurement_fn=lambda value, weight: {"heaviest": federated_max(weight)},
        server_measurement_fn=lambda result: federated_zip({"result": result}),
    )

    measurements = aggregate(factory, [1.0, 5.0], [3.0, 1.0]).measurements

    assert measurements == OrderedDict(mean_value=(), mean_weight=(), heaviest=3, result=2)


class Doubling(agg.UnweightedAggregationFactory):
    """A user's wrapper, written as in TFF's tutorial."""

    def __init__(self, inner):
        self._inner = inner

    def create(self, value_type):
        inner = self._inner.create(value_type)
        double = tf_computation(lambda value: tf.nest.map_structure(lambda x: 2 * x, value))

        @federated_computation(inner.initialize.type_signature.result, at_clients(value_type))
        def next_fn(state, value):
            output = inner.next(state, federated_map(double, value))
            return MeasuredProcessOutput(output.state, output.result, output.measurements)

        return AggregationProcess(inner.initialize, next_fn)


def test_a_users_factory_nests_inside_and_around_ours():
    factory = agg.clipping_factory(2.0, agg.MeanFactory(Doubling(agg.SecureSumFactory(100.0))))

    assert aggregate(factory, [1.0, 9.0], [3.0, 1.0]).result == pytest.approx(2 * (3 + 2) / 4)
    assert (factory.is_weighted, factory.is_secure, factory.is_private) == (True, True, False)


def test_privacy_is_seen_and_changed_through_any_nesting():
    factory = agg.zeroing_factory(5.0, Doubling(PRIVATE))

    assert factory.with_noise_multiplier(3.0).privacy == agg.PrivacyAccounting(3.0, 10)
    assert factory.privacy == agg.PrivacyAccounting(1.0, 10)
    assert agg.clipping_factory(1.0, agg.KrumFactory(2)).min_clients == 7


@pytest.mark.parametrize(
    ("build", "error", "message"),
    [
        (lambda: agg.MeanFactory().create(FLOAT), TypeError, "is weighted"),
        (lambda: agg.MeanFactory().create(FLOAT, PAIR), TypeError, "scalar number"),
        (lambda: agg.MeanFactory().create(TensorType(np.int32), FLOAT), TypeError, "floating-point"),
        (lambda: agg.MeanFactory(agg.MeanFactory()), TypeError, "`value_sum_factory` must be unweighted"),
        (lambda: agg.SumFactory().create(FLOAT, FLOAT), TypeError, "takes no `weight_type`"),
        (lambda: agg.SumFactory().create(SequenceType(FLOAT)), TypeError, "numeric tensors"),
        (lambda: agg.concat_factory(agg.SumFactory), TypeError, "must be an aggregation factory"),
        (lambda: agg.concat_factory(agg.SumFactory()).create([np.int32, np.float32]), TypeError, "one dtype"),
        (lambda: agg.SumFactory().with_noise_multiplier(1.0), ValueError, "adds no noise"),
        (lambda: Doubling([PRIVATE, PRIVATE]).privacy, ValueError, "2 private aggregators"),
    ],
)
def test_bad_input_is_named(build, error, message):
    with pytest.raises(error, match=message):
        build()
