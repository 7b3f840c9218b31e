"""Sums and means, and the small adapters that reshape or observe another aggregator."""

from collections import OrderedDict
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import tensorflow as tf

from tff_lite.aggregators.factory import (
    AggregationFactory,
    Outputs,
    Steps,
    StepwiseFactory,
    UnweightedAggregationFactory,
    WeightedAggregationFactory,
    WrappingFactory,
    checked_factory,
    mapped,
    nothing,
    run,
)
from tff_lite.aggregators.tensors import from_vector, map_leaves, scaled, size_of, specs_of, to_vector
from tff_lite.frontend import Value, federated_sum, federated_value
from tff_lite.types import CLIENTS, StructType, TensorType, Type, is_sum_compatible, without_placements
from tff_lite.types.structure import name_list


class SumFactory(StepwiseFactory, UnweightedAggregationFactory):
    """Adds the clients' values."""

    def _steps(self, value_type: Type, *_: Type) -> Steps:
        return nothing, lambda state, value: (state, federated_sum(value), nothing())


def checked_sum(factory: AggregationFactory | None, argument: str) -> AggregationFactory:
    """Returns the factory that does a sum on behalf of another; a plain one by default."""
    if factory is None:
        return SumFactory()
    if checked_factory(factory, argument).is_weighted:
        raise TypeError(f"`{argument}` must be unweighted, such as SumFactory(), but it takes a weight.")
    return factory


def checked_measuring_sum(factory: AggregationFactory | None, argument: str) -> AggregationFactory:
    """The same for a sum that is only reported, whose noise would make a plain result pass for private."""
    factory = checked_sum(factory, argument)
    if factory.is_private:
        raise ValueError(f"`{argument}` gives only a measurement, so it cannot be private.")
    return factory


class _Mean(StepwiseFactory):
    def __init__(self, values: AggregationFactory, divisor: AggregationFactory) -> None:
        self._values, self._divisor = values, divisor
        if values.is_private or divisor.is_private:
            raise ValueError(
                f"{type(self).__name__} would let the clients' weights or their exact number steer a private "
                "result. Use the private aggregator alone: it already divides by `clients_per_round`."
            )

    def _check_value_type(self, value_type: Type) -> None:
        self._require_floats(value_type)


class MeanFactory(_Mean, WeightedAggregationFactory):
    """The weighted mean: one sum of value times weight, over another of the weights.

    A total weight of 0 gives NaN, or zeros with `no_nan_division`.
    """

    def __init__(
        self,
        value_sum_factory: AggregationFactory | None = None,
        weight_sum_factory: AggregationFactory | None = None,
        no_nan_division: bool = False,
    ) -> None:
        super().__init__(
            checked_sum(value_sum_factory, "value_sum_factory"),
            checked_sum(weight_sum_factory, "weight_sum_factory"),
        )
        self._divide = tf.math.divide_no_nan if no_nan_division else tf.divide

    def _steps(self, value_type: Type, *weight_type: Type) -> Steps:
        values, weights = self._values.create(value_type), self._divisor.create(*weight_type)

        def initialize() -> Any:
            return OrderedDict(value_sum_process=values.initialize(), weight_sum_process=weights.initialize())

        def step(state: Value, value: Value, weight: Value) -> Outputs:
            value_state, total, of_values = run(values, state[0], mapped(scaled, value, weight))
            weight_state, divisor, of_weights = run(weights, state[1], weight)
            return (
                OrderedDict(value_sum_process=value_state, weight_sum_process=weight_state),
                _quotient(total, divisor, self._divide),
                OrderedDict(mean_value=of_values, mean_weight=of_weights),
            )

        return initialize, step


class UnweightedMeanFactory(_Mean, UnweightedAggregationFactory):
    """The mean in which every client counts alike; NaN if there is none."""

    def __init__(
        self,
        value_sum_factory: AggregationFactory | None = None,
        count_sum_factory: AggregationFactory | None = None,
    ) -> None:
        super().__init__(
            checked_sum(value_sum_factory, "value_sum_factory"),
            checked_sum(count_sum_factory, "count_sum_factory"),
        )

    def _steps(self, value_type: Type, *_: Type) -> Steps:
        values, counts = self._values.create(value_type), self._divisor.create(TensorType(np.int32))

        def step(state: Value, value: Value) -> Outputs:
            value_state, total, of_values = run(values, state[0], value)
            count_state, count, of_counts = run(counts, state[1], federated_value(1, CLIENTS))
            measurements = OrderedDict(mean_value=of_values, mean_count=of_counts)
            return (value_state, count_state), _quotient(total, count, tf.divide), measurements

        return lambda: (values.initialize(), counts.initialize()), step


def _quotient(total: Value, divisor: Value, divide: Callable[..., tf.Tensor]) -> Value:
    def quotient(total: Any, divisor: tf.Tensor) -> Any:
        return map_leaves(lambda leaf: divide(leaf, tf.cast(divisor, leaf.dtype)), total)

    return mapped(quotient, total, divisor)


class _Concat(WrappingFactory):
    def _check_value_type(self, value_type: Type) -> None:
        holds = is_sum_compatible(value_type) and len({spec.dtype for spec in specs_of(value_type)}) == 1
        self._require(holds, "numeric tensors of one dtype and of known shape", value_type)

    def _steps(self, value_type: Type, *weight_type: Type) -> Steps:
        vector_type = TensorType(specs_of(value_type)[0].dtype, [size_of(value_type)])
        inner = self._inner.create(vector_type, *weight_type)

        def step(state: Value, value: Value, *weight: Value) -> Outputs:
            state, vector, measurements = run(inner, state, mapped(to_vector, value), *weight)
            return state, mapped(lambda vector: from_vector(vector, value_type), vector), measurements

        return inner.initialize, step


def concat_factory(inner_agg_factory: AggregationFactory) -> AggregationFactory:
    """Hands a structure of tensors to the inner factory as one vector."""
    return _Concat(inner_agg_factory)


class _IgnoreWeight(StepwiseFactory, WeightedAggregationFactory):
    def __init__(self, inner: AggregationFactory) -> None:
        self._inner = inner

    def _steps(self, value_type: Type, *_: Type) -> Steps:
        inner = self._inner.create(value_type)
        return inner.initialize, lambda state, value, weight: run(inner, state, value)


def as_weighted_aggregator(unweighted_factory: AggregationFactory) -> AggregationFactory:
    """Makes a factory accept a weight, which it then ignores. Private factories are refused."""
    if checked_sum(unweighted_factory, "unweighted_factory").is_private:
        raise ValueError(
            "A private aggregator counts every client alike, and refuses weights so that none is dropped "
            "unnoticed. Use it as it is, with an unweighted algorithm such as build_unweighted_fed_avg."
        )
    return _IgnoreWeight(unweighted_factory)


Measure = Callable[..., Mapping[str, Value] | Value]


class _Measured(WrappingFactory):
    def __init__(
        self, inner: AggregationFactory, of_clients: Measure | None, of_result: Measure | None
    ) -> None:
        super().__init__(inner)
        self._of_clients, self._of_result = of_clients, of_result

    def _check_value_type(self, value_type: Type) -> None:
        """Whatever suits the inner factory will do."""

    def _steps(self, value_type: Type, *weight_type: Type) -> Steps:
        inner = self._inner.create(value_type, *weight_type)

        def step(state: Value, value: Value, *weight: Value) -> Outputs:
            state, result, measurements = run(inner, state, value, *weight)
            merged = _by_name(measurements)
            for measure, arguments in (self._of_clients, (value, *weight)), (self._of_result, (result,)):
                added = _by_name(measure(*arguments)) if measure else {}
                if taken := merged.keys() & added.keys():
                    raise ValueError(f"There are measurements named {sorted(taken)} already. Rename yours.")
                merged.update(added)
            return state, result, merged

        return inner.initialize, step


def _by_name(measurements: Any) -> OrderedDict[str, Value]:
    if isinstance(measurements, Mapping):
        return OrderedDict(measurements)
    found = without_placements(measurements.type_signature)
    if not isinstance(found, StructType) or len(name_list(found)) != len(found):
        raise TypeError(f"Measurements can only be merged if each has a name, but got {found}.")
    return OrderedDict((name, measurements[name]) for name in name_list(found))


def add_measurements(
    inner_agg_factory: AggregationFactory,
    *,
    client_measurement_fn: Measure | None = None,
    server_measurement_fn: Measure | None = None,
) -> AggregationFactory:
    """Adds to a factory's measurements.

    `client_measurement_fn(value[, weight])` sees the values at the clients and
    `server_measurement_fn(result)` the result. Each returns a dictionary of values at the server.
    """
    if client_measurement_fn is None and server_measurement_fn is None:
        raise ValueError("Give `client_measurement_fn`, `server_measurement_fn` or both.")
    return _Measured(inner_agg_factory, client_measurement_fn, server_measurement_fn)
