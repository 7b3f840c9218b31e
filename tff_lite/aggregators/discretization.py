"""Rounding floats to an int32 grid, so that an inner factory can sum integers."""

import math
from collections import OrderedDict
from collections.abc import Mapping
from typing import Any

import numpy as np
import tensorflow as tf

from tff_lite.aggregators.basic import checked_measuring_sum, checked_sum
from tff_lite.aggregators.checks import checked_number
from tff_lite.aggregators.factory import (
    AggregationFactory,
    Outputs,
    Steps,
    StepwiseFactory,
    UnweightedAggregationFactory,
    mapped,
    run,
)
from tff_lite.aggregators.randomness import Keys, client_keys, subkey
from tff_lite.aggregators.tensors import asserted, from_vector, size_of, to_vector
from tff_lite.frontend import Value, federated_broadcast, federated_value, federated_zip
from tff_lite.types import SERVER, TensorType, Type, map_tensor_types


def rounded_squared_norm_bound(norm: Any, size: int) -> Any:
    """Stochastic rounding stays within this at least 39% of the time (Kairouz et al. 2021)."""
    return norm**2 + size / 4 + norm + math.sqrt(size) / 2


def _rounded_at_random(vector: tf.Tensor, key: tf.Tensor) -> tf.Tensor:
    return tf.floor(vector + tf.cast(tf.random.stateless_uniform(vector.shape, key), vector.dtype))


class _Discretization(StepwiseFactory, UnweightedAggregationFactory):
    """`settings` become float32 fields of the state, beside the inner state and a seeded key."""

    _name: str

    def __init__(
        self,
        settings: dict[str, float],
        inner: AggregationFactory,
        distortion: AggregationFactory | None,
        stochastic: bool,
        seed: int | None,
    ) -> None:
        self._settings, self._stochastic = settings, stochastic
        self._keys = Keys(seed if stochastic else 0, "discretization")
        self._keeps_key = stochastic and seed is not None
        self._inner = checked_sum(inner, "inner_agg_factory")
        self._distortion = distortion and checked_measuring_sum(distortion, "distortion_aggregation_factory")

    def _scale(self, settings: Any) -> tf.Tensor:
        """Grid points for each unit."""
        return 1 / tf.cast(settings["step_size"], tf.float64)

    def _round(self, vector: tf.Tensor, settings: Any, key: tf.Tensor) -> tf.Tensor:
        return _rounded_at_random(vector, key) if self._stochastic else tf.round(vector)

    def _check_value_type(self, value_type: Type) -> None:
        self._require_floats(value_type)

    def _steps(self, value_type: Type, *_: Type) -> Steps:
        integer_type = map_tensor_types(lambda leaf: TensorType(np.int32, leaf.shape), value_type)
        inner = self._inner.create(integer_type)
        distortion = self._distortion.create(TensorType(np.float32)) if self._distortion else None

        def discretize(value: Any, settings: Any, key: tf.Tensor) -> tuple[Any, tf.Tensor]:
            scale = self._scale(settings)
            exact = tf.cast(to_vector(value), tf.float64) * scale
            largest = tf.reduce_max(tf.abs(exact))
            message = f"{self._title} got a value that is not finite, or too large for int32 on its grid:"
            exact = asserted(largest < tf.int32.max, [message, largest / scale], exact)
            points = self._round(exact, settings, key)
            error = 2 * tf.nn.l2_loss(points - exact) / (size_of(value_type) * scale**2)
            return from_vector(points, integer_type), tf.cast(error, tf.float32)

        def restore(total: Any, settings: Any) -> Any:
            return from_vector(tf.cast(to_vector(total), tf.float64) / self._scale(settings), value_type)

        def joined(settings: Mapping[str, Value], inner_state: Value, keys_state: Value) -> Any:
            key = {"key": keys_state} if self._keeps_key else {}
            return OrderedDict(settings, inner_agg_process=inner_state, **key)

        def initialize() -> Any:
            settings = {name: federated_value(np.float32(x), SERVER) for name, x in self._settings.items()}
            return joined(settings, inner.initialize(), self._keys.initialize())

        def step(state: Value, value: Value) -> Outputs:
            settings = {name: state[name] for name in self._settings}
            keys_state, key = self._keys.next(state["key"] if self._keeps_key else self._keys.initialize())
            grid = federated_zip(settings)
            points, error = mapped(discretize, value, federated_broadcast(grid), client_keys(key))
            inner_state, total, of_inner = run(inner, state["inner_agg_process"], points)
            measurements = OrderedDict({self._name: of_inner})
            if distortion is not None:
                measurements["distortion"] = run(distortion, distortion.initialize(), error)[1]
            return joined(settings, inner_state, keys_state), mapped(restore, total, grid), measurements

        return initialize, step


class DeterministicDiscretizationFactory(_Discretization):
    """Rounds each entry to the nearest multiple of `step_size`; the inner factory sums the multiples.

    `distortion_aggregation_factory`, if given, aggregates the clients' mean squared errors.
    """

    _name = "deterministic_discretization"

    def __init__(
        self,
        step_size: float,
        inner_agg_factory: AggregationFactory,
        distortion_aggregation_factory: AggregationFactory | None = None,
    ) -> None:
        settings = {"step_size": checked_number(step_size, "step_size")}
        super().__init__(settings, inner_agg_factory, distortion_aggregation_factory, False, None)


class StochasticDiscretizationFactory(_Discretization):
    """Like `DeterministicDiscretizationFactory`, but rounds up or down at random, without bias."""

    _name = "stochastic_discretization"

    def __init__(
        self,
        step_size: float,
        inner_agg_factory: AggregationFactory,
        distortion_aggregation_factory: AggregationFactory | None = None,
        *,
        seed: int | None = None,
    ) -> None:
        settings = {"step_size": checked_number(step_size, "step_size")}
        super().__init__(settings, inner_agg_factory, distortion_aggregation_factory, True, seed)


class DiscretizationFactory(_Discretization):
    """Multiplies by `scale_factor` and rounds; the inner factory sums the integers.

    With `prior_norm_bound`, values are clipped to that L2 norm, and stochastic rounding is tried again
    until the integers' norm has a bound too, as distributed differential privacy needs.
    """

    _name = "discretize"

    def __init__(
        self,
        inner_agg_factory: AggregationFactory,
        scale_factor: float,
        stochastic: bool = False,
        prior_norm_bound: float | None = None,
        distortion_aggregation_factory: AggregationFactory | None = None,
        *,
        seed: int | None = None,
    ) -> None:
        self._is_bounded = prior_norm_bound is not None
        settings = {
            "scale_factor": checked_number(scale_factor, "scale_factor"),
            "prior_norm_bound": checked_number(prior_norm_bound, "prior_norm_bound")
            if self._is_bounded
            else 0,
        }
        super().__init__(settings, inner_agg_factory, distortion_aggregation_factory, stochastic, seed)

    def _scale(self, settings: Any) -> tf.Tensor:
        return tf.cast(settings["scale_factor"], tf.float64)

    def _round(self, vector: tf.Tensor, settings: Any, key: tf.Tensor) -> tf.Tensor:
        if not self._is_bounded:
            return super()._round(vector, settings, key)
        norm = tf.cast(settings["prior_norm_bound"], tf.float64) * self._scale(settings)
        vector *= norm / tf.maximum(tf.sqrt(2 * tf.nn.l2_loss(vector)), norm)
        if not self._stochastic:
            return tf.round(vector)
        limit = rounded_squared_norm_bound(norm, vector.shape[0])
        points, _ = tf.while_loop(
            lambda points, _: 2 * tf.nn.l2_loss(points) > limit,
            lambda _, key: (_rounded_at_random(vector, key), subkey(key, "again")),
            (_rounded_at_random(vector, key), subkey(key, "again")),
        )
        return points
