"""TFF's ways to combine metric states, for a builder's `metrics_aggregator`.

Without one, builders merge each state in its own way and finalize once, which suits every metric.
"""

from collections import OrderedDict
from collections.abc import Mapping
from typing import Any

import tensorflow as tf

from tff_lite.aggregators.basic import SumFactory
from tff_lite.aggregators.factory import AggregationFactory, checked_factory, mapped, run
from tff_lite.aggregators.sampling import federated_sample
from tff_lite.aggregators.secure import SecureSumFactory
from tff_lite.aggregators.tensors import cast_to
from tff_lite.frontend import (
    Value,
    federated_computation,
    federated_sum,
    federated_value,
    federated_zip,
    tf_computation,
)
from tff_lite.learning.metrics.functional import extremes, finalize
from tff_lite.templates import AggregationProcess, MeasuredProcessOutput
from tff_lite.types import SERVER, at_clients, structure, structure_from_tensor_type_tree, to_type

# The secure sum's 2**32 levels then lie 2**-11 apart, so zeros and counts stay exact.
_DEFAULT_RANGE = (-(2.0**20), 2.0**20 - 2.0**-11)


def sum_then_finalize(metric_finalizers: Any, local_unfinalized_metrics_type: Any = None) -> Any:
    """Returns a federated computation that adds the clients' metric states and finalizes the sum."""
    _require_sums(metric_finalizers)
    return _aggregator(
        lambda states: _finalized(metric_finalizers, federated_sum(states)), local_unfinalized_metrics_type
    )


def secure_sum_then_finalize(
    metric_finalizers: Any,
    local_unfinalized_metrics_type: Any = None,
    metric_value_ranges: Mapping[str, tuple[float, float] | None] | None = None,
) -> Any:
    """Like `sum_then_finalize`, through the simulated secure sum.

    Each client's state is clipped to its metric's (lower, upper) range, by default about a million
    either way, and rounded to 2**32 levels. The result's `secure_sum_measurements` count the clipping.
    """
    _require_sums(metric_finalizers)
    ranges = metric_value_ranges or {}

    def aggregate(states: Any) -> Value:
        state_type = states.type_signature.member
        names = structure.name_list(state_type)
        if unknown := set(ranges) - set(names):
            raise ValueError(f"`metric_value_ranges` names {sorted(unknown)}, but the metrics are {names}.")
        wide: Any = mapped(
            lambda state: structure.map_structure(lambda x: tf.cast(x, tf.float64), state), states
        )
        sums, measurements = OrderedDict(), OrderedDict()
        for name in names:
            lower, upper = ranges.get(name) or _DEFAULT_RANGE
            process = SecureSumFactory(float(upper), float(lower)).create(wide[name].type_signature.member)
            _, sums[name], measurements[name] = run(process, process.initialize(), wide[name])

        def report(sums: Any, measurements: Any) -> OrderedDict[str, Any]:
            specs = structure_from_tensor_type_tree(lambda leaf: leaf.spec, state_type)
            state = structure.map_structure(lambda spec, total: cast_to(total, spec.dtype), specs, sums)
            return OrderedDict(finalize(metric_finalizers, state), secure_sum_measurements=measurements)

        return mapped(report, federated_zip(sums), federated_zip(measurements))

    return _aggregator(aggregate, local_unfinalized_metrics_type)


def finalize_then_sample(
    metric_finalizers: Any, local_unfinalized_metrics_type: Any = None, sample_size: int = 100
) -> Any:
    """Returns a federated computation that gives up to `sample_size` clients' own metrics, as rows."""
    return _aggregator(
        lambda states: federated_sample(_finalized(metric_finalizers, states), sample_size),
        local_unfinalized_metrics_type,
    )


class SumThenFinalizeFactory:
    """Makes a `metrics_aggregation_process` for `build_fed_eval` that sums with a factory of your choice."""

    def __init__(self, inner_summation_factory: AggregationFactory | None = None) -> None:
        self._inner = checked_factory(inner_summation_factory or SumFactory(), "inner_summation_factory")

    def create(
        self,
        metric_finalizers: Any,
        local_unfinalized_metrics_type: Any,
        initial_unfinalized_metrics: Any = None,
    ) -> AggregationProcess:
        """The process's result is a pair: this round's metrics, and those of all rounds so far."""
        _require_sums(metric_finalizers)
        state_type = to_type(local_unfinalized_metrics_type)
        inner = self._inner.create(state_type)
        start = (
            initial_unfinalized_metrics
            or tf_computation(
                lambda: structure_from_tensor_type_tree(
                    lambda leaf: tf.zeros(leaf.shape, leaf.dtype), state_type
                )
            )()
        )
        initialize = federated_computation(
            lambda: federated_zip((inner.initialize(), federated_value(start, SERVER)))
        )

        @federated_computation(initialize.type_signature.result, at_clients(state_type))
        def next_fn(state: Value, unfinalized_metrics: Value) -> MeasuredProcessOutput:
            inner_state, current, measurements = run(inner, state[0], unfinalized_metrics)
            total = mapped(lambda a, b: structure.map_structure(tf.add, a, b), state[1], current)
            results = tuple(_finalized(metric_finalizers, sums) for sums in (current, total))
            return MeasuredProcessOutput(
                federated_zip((inner_state, total)), federated_zip(results), measurements
            )

        return AggregationProcess(initialize, next_fn)


def _aggregator(aggregate: Any, state_type: Any) -> Any:
    return federated_computation(aggregate, None if state_type is None else at_clients(to_type(state_type)))


def _finalized(finalizers: Any, states: Value) -> Value:
    return mapped(lambda state: finalize(finalizers, state), states)


def _require_sums(finalizers: Any) -> None:
    if not callable(finalizers) and not isinstance(finalizers, Mapping):
        raise TypeError(
            f"`metric_finalizers` must be a function or a dictionary of them, but got {finalizers!r}."
        )
    if others := extremes(finalizers):
        raise ValueError(
            f"The metrics {others} keep a maximum or a minimum, which a sum would spoil. "
            "Leave out `metrics_aggregator`."
        )
