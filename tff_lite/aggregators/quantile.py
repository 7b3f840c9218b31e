"""Tracking a quantile of the clients' norms, for adaptive bounds (Andrew et al. 2021)."""

import dataclasses
from typing import Any

import numpy as np
import tensorflow as tf

from tff_lite.aggregators.checks import checked_number
from tff_lite.aggregators.factory import mapped
from tff_lite.frontend import (
    Value,
    federated_broadcast,
    federated_computation,
    federated_secure_sum,
    federated_sum,
    federated_value,
)
from tff_lite.templates import EstimationProcess
from tff_lite.types import SERVER, at_clients, at_server

# An estimate of 0 or infinity would never move again, and float32 cannot square much smaller norms.
SMALLEST_BOUND, LARGEST_BOUND = 1e-12, 1e30


@dataclasses.dataclass(frozen=True)
class QuantileRule:
    """Moves an estimate geometrically towards the point that `target_quantile` of the norms lie under."""

    initial_estimate: float
    target_quantile: float
    learning_rate: float

    def __post_init__(self) -> None:
        checked_number(self.initial_estimate, "initial_estimate", SMALLEST_BOUND, LARGEST_BOUND)
        checked_number(self.target_quantile, "target_quantile", high=1, low_allowed=True)
        checked_number(self.learning_rate, "learning_rate")

    def updated(self, estimate: tf.Tensor, fraction_below: tf.Tensor) -> tf.Tensor:
        factor = tf.exp(-self.learning_rate * (fraction_below - self.target_quantile))
        return tf.clip_by_value(estimate * factor, SMALLEST_BOUND, LARGEST_BOUND)


def count_below(norm: Value, estimate: Value, secure: bool) -> Value:
    """How many clients' norms are at most the server's estimate, and how many clients there are."""

    def vote(norm: tf.Tensor, estimate: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        return tf.cast(norm <= estimate, tf.int32), tf.constant(1)

    votes = mapped(vote, norm, federated_broadcast(estimate))
    return federated_secure_sum(votes, 1) if secure else federated_sum(votes)


class PrivateQuantileEstimationProcess(EstimationProcess):
    """Estimates a quantile of one float32 from each client. Build it with `no_noise`.

    The noised estimate is part of `DifferentiallyPrivateFactory.gaussian_adaptive`, which accounts for it.
    """

    @classmethod
    def no_noise(
        cls,
        initial_estimate: float,
        target_quantile: float,
        learning_rate: float,
        multiplier: float = 1.0,
        increment: float = 0.0,
        secure_estimation: bool = False,
    ) -> EstimationProcess:
        """A process that reports `multiplier * estimate + increment`. An empty round leaves it as it was."""
        rule = QuantileRule(initial_estimate, target_quantile, learning_rate)
        multiplier = checked_number(multiplier, "multiplier")
        increment = checked_number(increment, "increment", low_allowed=True)

        def update(estimate: tf.Tensor, counts: Any) -> tf.Tensor:
            below, total = (tf.cast(count, tf.float32) for count in counts)
            return tf.where(total > 0, rule.updated(estimate, below / total), estimate)

        @federated_computation(at_server(np.float32), at_clients(np.float32))
        def next_fn(state: Value, value: Value) -> Value:
            return mapped(update, state, count_below(value, state, secure_estimation))

        @federated_computation(at_server(np.float32))
        def report(state: Value) -> Value:
            return mapped(lambda estimate: multiplier * estimate + increment, state)

        initialize = federated_computation(lambda: federated_value(np.float32(initial_estimate), SERVER))
        return cls(initialize, next_fn, report)


class FixedBound:
    """A number that stands where an `EstimationProcess` could."""

    def __init__(self, value: np.generic) -> None:
        self._value = value

    def initialize(self) -> Value:
        return federated_value((), SERVER)

    def next(self, state: Value, _: Value) -> Value:
        return state

    def report(self, _: Value) -> Value:
        return federated_value(self._value, SERVER)


def checked_estimator(process: EstimationProcess, argument: str) -> EstimationProcess:
    parameter, estimate = process.next.type_signature.parameter, process.report.type_signature.result
    if len(parameter) != 2 or parameter[1] != at_clients(np.float32) or estimate != at_server(np.float32):
        raise TypeError(
            f"`{argument}` must take one float32 from each client and report a float32 at the server, but "
            f"its `next` takes {parameter} and it reports {estimate}."
        )
    return process
