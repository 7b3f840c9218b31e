"""Clipping and zeroing: limits on how far one client can move the result."""

import math
from collections import OrderedDict
from typing import Any

import numpy as np
import tensorflow as tf

from tff_lite.aggregators.basic import checked_measuring_sum
from tff_lite.aggregators.checks import checked_number
from tff_lite.aggregators.factory import AggregationFactory, Outputs, Steps, WrappingFactory, mapped, run
from tff_lite.aggregators.quantile import LARGEST_BOUND, FixedBound, checked_estimator
from tff_lite.aggregators.tensors import finite_or_zero, global_norm, scaled
from tff_lite.frontend import Value, federated_broadcast
from tff_lite.templates import EstimationProcess
from tff_lite.types import TensorType, Type


class _Bounding(WrappingFactory):
    """Shrinks or zeroes each value whose norm is above a bound, and zeroes any that is not finite."""

    def __init__(
        self,
        bound: float | EstimationProcess,
        inner: AggregationFactory,
        counter: AggregationFactory | None,
        norm_order: float,
        shrinks: bool,
    ) -> None:
        super().__init__(inner)
        self._name, self._count = ("clipping", "clipped_count") if shrinks else ("zeroing", "zeroed_count")
        self._counter = checked_measuring_sum(counter, f"{self._count}_sum_factory")
        self._norm_order, self._shrinks = norm_order, shrinks
        argument = f"{self._name}_norm"
        if not isinstance(bound, EstimationProcess):
            self._bound: Any = FixedBound(np.float32(checked_number(bound, argument, high=LARGEST_BOUND)))
        elif inner.is_private:
            raise ValueError(
                f"An adaptive `{argument}` would let a statistic with no noise steer a private result. "
                "Give a fixed number; the adaptive private aggregator adapts its own clip, with noise."
            )
        else:
            self._bound = checked_estimator(bound, argument)

    @property
    def _title(self) -> str:
        return f"{self._name}_factory"

    def _check_value_type(self, value_type: Type) -> None:
        self._require_floats(value_type)

    def _limit(self, value: Any, bound: tf.Tensor) -> tuple[Any, tf.Tensor, tf.Tensor]:
        norm = global_norm(value, self._norm_order)
        is_within = norm <= bound  # False for NaN.
        factor = tf.where(is_within, 1.0, finite_or_zero(bound / norm) if self._shrinks else 0.0)
        return scaled(value, factor), norm, 1 - tf.cast(is_within, tf.int32)

    def _steps(self, value_type: Type, *weight_type: Type) -> Steps:
        inner = self._inner.create(value_type, *weight_type)
        counter = self._counter.create(TensorType(np.int32))

        def named(*states: Value) -> OrderedDict[str, Value]:
            return OrderedDict(
                zip((f"{self._name}_norm", "inner_agg", f"{self._count}_agg"), states, strict=True)
            )

        def step(state: Value, value: Value, *weight: Value) -> Outputs:
            bound = self._bound.report(state[0])
            limited, norm, was_limited = mapped(self._limit, value, federated_broadcast(bound))
            finite_weight = (mapped(finite_or_zero, each) for each in weight)
            inner_state, result, of_inner = run(inner, state[1], limited, *finite_weight)
            counter_state, count, _ = run(counter, state[2], was_limited)
            measurements = OrderedDict(
                {self._name: of_inner, f"{self._name}_norm": bound, self._count: count}
            )
            return named(self._bound.next(state[0], norm), inner_state, counter_state), result, measurements

        return lambda: named(self._bound.initialize(), inner.initialize(), counter.initialize()), step


def clipping_factory(
    clipping_norm: float | EstimationProcess,
    inner_agg_factory: AggregationFactory,
    clipped_count_sum_factory: AggregationFactory | None = None,
) -> AggregationFactory:
    """Shrinks each client's value to an L2 norm of at most `clipping_norm`, then applies the inner factory.

    A value that is not finite, or whose squares overflow, is zeroed and counted as clipped.
    """
    return _Bounding(clipping_norm, inner_agg_factory, clipped_count_sum_factory, 2, shrinks=True)


def zeroing_factory(
    zeroing_norm: float | EstimationProcess,
    inner_agg_factory: AggregationFactory,
    norm_order: float = math.inf,
    zeroed_count_sum_factory: AggregationFactory | None = None,
) -> AggregationFactory:
    """Zeroes a value whose norm is above `zeroing_norm` or not finite. The client keeps its weight."""
    if norm_order not in (1, 2, math.inf):
        raise ValueError(f"`norm_order` must be 1, 2 or math.inf, but got {norm_order!r}.")
    return _Bounding(zeroing_norm, inner_agg_factory, zeroed_count_sum_factory, norm_order, shrinks=False)
