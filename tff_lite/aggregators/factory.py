"""The aggregator interface, and the scaffold on which the built-in factories are written."""

import abc
import copy
from collections.abc import Callable
from typing import Any, Self

import tensorflow as tf

from tff_lite.aggregators.privacy.accounting import PrivacyAccounting
from tff_lite.frontend import (
    Value,
    federated_computation,
    federated_map,
    federated_value,
    federated_zip,
    tf_computation,
)
from tff_lite.templates import AggregationProcess, MeasuredProcessOutput
from tff_lite.types import (
    SERVER,
    Type,
    at_clients,
    is_structure_of_floats,
    is_sum_compatible,
    is_valid_weight,
    to_type,
)

Outputs = tuple[Any, Any, Any]  # State, result and measurements: server values, or containers of them.
Steps = tuple[Callable[[], Any], Callable[..., Outputs]]


class AggregationFactory(abc.ABC):
    """Makes the `AggregationProcess` that combines the clients' values of a given type.

    The properties look through every factory held in an attribute, so a wrapper of your own is
    private or secure whenever the factory inside it is.
    """

    @abc.abstractmethod
    def create(self, value_type: Type, weight_type: Type | None = None) -> AggregationProcess:
        """Builds the process. Give `weight_type` if, and only if, the factory `is_weighted`."""

    @property
    def is_weighted(self) -> bool:
        return False

    @property
    def is_secure(self) -> bool:
        """Whether values go through a (simulated) secure sum, so that the server sees no single one."""
        return any(inner.is_secure for inner in self._inner_factories())

    @property
    def is_private(self) -> bool:
        """Whether the result is differentially private for each client."""
        return self.privacy is not None or any(inner.is_private for inner in self._inner_factories())

    @property
    def privacy(self) -> PrivacyAccounting | None:
        """The sampling that the guarantee assumes and what it spends; None if there is no guarantee."""
        found = [inner.privacy for inner in self._inner_factories() if inner.is_private]
        if len(found) > 1:
            raise ValueError(
                f"{type(self).__name__} holds {len(found)} private aggregators, whose joint privacy cost "
                "is not accounted for. Send all values through one, as a structure."
            )
        return found[0] if found else None

    @property
    def min_clients(self) -> int:
        """The smallest cohort that can be aggregated, which is above 0 for the likes of Krum."""
        return max((inner.min_clients for inner in self._inner_factories()), default=0)

    def with_noise_multiplier(self, noise_multiplier: float) -> Self:
        """Returns a copy of a private factory, however deeply nested, with other noise."""
        if not self.is_private:
            raise ValueError(f"{type(self).__name__} adds no noise. Use tff.learning.dp_aggregator.")

        def replace(part: Any) -> Any:
            is_private = isinstance(part, AggregationFactory) and part.is_private
            return part.with_noise_multiplier(noise_multiplier) if is_private else part

        clone = copy.copy(self)
        vars(clone).update(tf.nest.map_structure(replace, vars(self)))
        return clone

    def _inner_factories(self) -> list["AggregationFactory"]:
        return [part for part in tf.nest.flatten(vars(self)) if isinstance(part, AggregationFactory)]


class UnweightedAggregationFactory(AggregationFactory):
    """Subclass it with `create(value_type)`, for a process whose `next` takes (state, value)."""


class WeightedAggregationFactory(AggregationFactory):
    """Subclass it with `create(value_type, weight_type)`; `next` takes (state, value, weight)."""

    @property
    def is_weighted(self) -> bool:
        return True


class StepwiseFactory(AggregationFactory):
    """Builds its process from two plain functions, and checks the types for all built-in factories."""

    @abc.abstractmethod
    def _steps(self, value_type: Type, *weight_type: Type) -> Steps:
        """Returns `initialize()` and `step(state, value, *weight)`, written on federated values."""

    @property
    def _title(self) -> str:
        return type(self).__name__.removeprefix("_")

    def _check_value_type(self, value_type: Type) -> None:
        self._require(is_sum_compatible(value_type), "numeric tensors of known shape", value_type)

    def _require_floats(self, value_type: Type) -> None:
        holds = is_sum_compatible(value_type) and is_structure_of_floats(value_type)
        self._require(holds, "floating-point tensors of known shape", value_type)

    def _require(self, holds: bool, wanted: str, value_type: Type) -> None:
        if not holds:
            raise TypeError(f"{self._title} aggregates {wanted}, but `value_type` is {value_type}.")

    def create(self, value_type: Type, weight_type: Type | None = None) -> AggregationProcess:
        value_type = to_type(value_type)
        self._check_value_type(value_type)
        weight_types = self._checked_weight_types(weight_type)
        initialize, step = self._steps(value_type, *weight_types)
        initialize_fn = federated_computation(lambda: federated_zip(initialize()))

        def weighted(state: Value, value: Value, weight: Value) -> MeasuredProcessOutput:
            return MeasuredProcessOutput(*map(federated_zip, step(state, value, weight)))

        def unweighted(state: Value, value: Value) -> MeasuredProcessOutput:
            return MeasuredProcessOutput(*map(federated_zip, step(state, value)))

        client_types = map(at_clients, (value_type, *weight_types))
        next_fn = federated_computation(
            weighted if weight_types else unweighted, initialize_fn.type_signature.result, *client_types
        )
        process = AggregationProcess(initialize_fn, next_fn)
        process.is_private, process.is_secure = self.is_private, self.is_secure
        return process

    def _checked_weight_types(self, weight_type: Type | None) -> tuple[Type, ...]:
        if not self.is_weighted:
            if weight_type is None:
                return ()
            reason = "weights would void its privacy guarantee" if self.is_private else "it is unweighted"
            raise TypeError(
                f"{self._title} takes no `weight_type`, as {reason}. Leave it out, or use an unweighted "
                "algorithm, such as build_unweighted_fed_avg."
            )
        if weight_type is None or not is_valid_weight(to_type(weight_type)):
            raise TypeError(
                f"{self._title} is weighted: `weight_type` must be a scalar number, but got {weight_type}."
            )
        return (to_type(weight_type),)


class WrappingFactory(StepwiseFactory):
    """Works around an inner factory, and takes a weight if that one does."""

    def __init__(self, inner_agg_factory: AggregationFactory) -> None:
        self._inner = checked_factory(inner_agg_factory, "inner_agg_factory")

    @property
    def is_weighted(self) -> bool:
        return self._inner.is_weighted


def checked_factory(factory: Any, argument: str) -> AggregationFactory:
    if not isinstance(factory, AggregationFactory):
        raise TypeError(
            f"`{argument}` must be an aggregation factory, such as SumFactory(), but got {factory!r}."
        )
    return factory


def mapped(fn: Callable[..., Any], *values: Value) -> Value:
    """Applies TensorFlow code to values that share a placement."""
    return federated_map(tf_computation(fn), values if len(values) > 1 else values[0])


def nothing() -> Value:
    """An empty state, or empty measurements."""
    return federated_value((), SERVER)


def run(process: AggregationProcess, *arguments: Value) -> Outputs:
    output = process.next(*arguments)
    return output.state, output.result, output.measurements
