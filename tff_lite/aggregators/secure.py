"""Secure sums. They simulate the protocol's integer arithmetic, not its cryptography."""

import numbers
from collections import OrderedDict
from typing import Any

import numpy as np
import tensorflow as tf

from tff_lite.aggregators.checks import checked_integer, checked_number
from tff_lite.aggregators.factory import (
    Outputs,
    Steps,
    StepwiseFactory,
    UnweightedAggregationFactory,
    mapped,
    nothing,
)
from tff_lite.aggregators.quantile import FixedBound, checked_estimator
from tff_lite.aggregators.tensors import asserted, leaves, map_leaves, specs_of
from tff_lite.frontend import (
    Value,
    federated_broadcast,
    federated_secure_modular_sum,
    federated_secure_sum,
    federated_zip,
)
from tff_lite.templates import EstimationProcess
from tff_lite.types import (
    Type,
    is_structure_of_floats,
    is_structure_of_integers,
    is_sum_compatible,
    unflatten_as,
    without_placements,
)

_LEVELS = 2**32 - 1
_LARGEST_INTEGER_BOUND = 2**40  # Leaves int64 room for a million clients.


def secure_quantized_sum(client_value: Value, lower_bound: float, upper_bound: float) -> Value:
    """Clips each entry to the bounds and sums through `federated_secure_sum`: see `SecureSumFactory`."""
    process = SecureSumFactory(upper_bound, lower_bound).create(
        without_placements(client_value.type_signature)
    )
    return process.next(process.initialize(), client_value).result


class SecureSumFactory(StepwiseFactory, UnweightedAggregationFactory):
    """Clips each entry to a range and sums it as an integer. The cryptography is not simulated.

    Integers are summed exactly, and a total beyond their dtype is an error. Floats are rounded to
    2**32 levels across the range, and NaN is sent as 0 and counted as clipped.

    The lower bound defaults to minus the upper. For floats, an `EstimationProcess` may give the upper
    bound, from each client's largest magnitude; or two may give both, from its extremes.
    """

    def __init__(
        self,
        upper_bound_threshold: float | EstimationProcess,
        lower_bound_threshold: float | EstimationProcess | None = None,
    ) -> None:
        self._bounds = {"upper_bound_threshold": upper_bound_threshold}
        if lower_bound_threshold is not None:
            self._bounds["lower_bound_threshold"] = lower_bound_threshold
        self._fixed: tuple[Any, Any] | None = None
        if all(isinstance(bound, EstimationProcess) for bound in self._bounds.values()):
            for argument, bound in self._bounds.items():
                checked_estimator(bound, argument)  # type: ignore[arg-type]
            return
        for argument, bound in self._bounds.items():
            checked_number(bound, argument, -float(np.finfo(np.float32).max))
        upper: Any = upper_bound_threshold
        lower: Any = -upper if lower_bound_threshold is None else lower_bound_threshold
        if lower >= upper:
            raise ValueError(f"The lower bound must be below the upper, but got {lower} and {upper}.")
        self._fixed = upper, lower

    @property
    def is_secure(self) -> bool:
        return True

    def _check_value_type(self, value_type: Type) -> None:
        is_uniform = is_structure_of_floats(value_type) or is_structure_of_integers(value_type)
        holds = is_uniform and is_sum_compatible(value_type)
        self._require(holds, "tensors of known shape that are all floats or all integers", value_type)
        if is_structure_of_floats(value_type):
            return
        if self._fixed is None or not all(isinstance(bound, numbers.Integral) for bound in self._fixed):
            raise TypeError(f"The bounds must be integers to sum {value_type}, but got {self._bounds}.")
        if max(map(abs, self._fixed)) > _LARGEST_INTEGER_BOUND:
            raise ValueError(
                f"A secure sum with {self._bounds} could overflow. Keep the bounds within 2**40."
            )

    def _steps(self, value_type: Type, *_: Type) -> Steps:
        is_float = is_structure_of_floats(value_type)
        work = tf.float64 if is_float else tf.int64
        if self._fixed is None:
            estimators: list[Any] = list(self._bounds.values())
        else:
            is_single = is_float and all(spec.dtype != tf.float64 for spec in specs_of(value_type))
            estimators = [
                FixedBound((np.float32 if is_single else work.as_numpy_dtype)(x)) for x in self._fixed
            ]
        largest = _LEVELS if is_float or self._fixed is None else int(self._fixed[0]) - int(self._fixed[1])

        def quantize(value: Any, bounds: Any) -> tuple[Any, Any, Any]:
            upper, lower = (tf.cast(bound, work) for bound in bounds)
            wide = map_leaves(lambda leaf: tf.cast(leaf, work), value)
            high = tf.reduce_max([tf.constant(work.min, work), *map(tf.reduce_max, leaves(wide))])
            low = tf.reduce_min([tf.constant(work.max, work), *map(tf.reduce_min, leaves(wide))])

            def level(leaf: tf.Tensor) -> tf.Tensor:
                if not is_float:
                    return tf.clip_by_value(leaf, lower, upper) - lower
                leaf = tf.clip_by_value(
                    tf.where(tf.math.is_nan(leaf), tf.zeros([], work), leaf), lower, upper
                )
                per_unit = tf.math.divide_no_nan(tf.constant(_LEVELS, work), upper - lower)
                return tf.cast((leaf - lower) * per_unit + 0.5, tf.int64)

            # Not `~(high <= upper)`: TensorFlow rewrites that to `high > upper`, which misses NaN.
            above, below = (1 - tf.cast(holds, tf.int32) for holds in (high <= upper, low >= lower))
            counts = above, below, tf.constant(1)
            extremes = (high, low) if len(estimators) == 2 else (tf.maximum(high, -low),)
            return map_leaves(level, wide), counts, tuple(tf.cast(x, tf.float32) for x in extremes)

        def restore(levels: Any, count: tf.Tensor, bounds: Any) -> Any:
            upper, lower = (tf.cast(bound, work) for bound in bounds)
            step = (upper - lower) / _LEVELS if is_float else 1
            totals = (tf.cast(leaf, work) * step + tf.cast(count, work) * lower for leaf in leaves(levels))
            return unflatten_as(value_type, map(_narrowed, totals, specs_of(value_type)))

        def step(state: Value, value: Value) -> Outputs:
            states = [state] * len(estimators) if self._fixed else [state[i] for i in range(len(estimators))]
            upper, *others = (each.report(own) for each, own in zip(estimators, states, strict=True))
            lower = others[0] if others else mapped(lambda upper: -upper, upper)
            bounds = federated_zip((upper, lower))
            levels, counts, extremes = mapped(quantize, value, federated_broadcast(bounds))
            above, below, count = federated_secure_sum(counts, 1)
            result = mapped(restore, federated_secure_sum(levels, np.int64(largest)), count, bounds)
            measurements = OrderedDict(
                secure_upper_clipped_count=above,
                secure_lower_clipped_count=below,
                secure_upper_threshold=upper,
                secure_lower_threshold=lower,
            )
            if self._fixed:
                return state, result, measurements
            return (
                tuple(each.next(states[i], extremes[i]) for i, each in enumerate(estimators)),
                result,
                measurements,
            )

        return nothing if self._fixed else lambda: tuple(each.initialize() for each in estimators), step


def _narrowed(total: tf.Tensor, spec: tf.TensorSpec) -> tf.Tensor:
    narrow = tf.cast(total, spec.dtype)
    if spec.dtype.is_floating:
        return narrow
    message = f"The secure sum overflows {spec.dtype.name}. Use int64 values, or tighter bounds."
    return asserted(tf.reduce_all(tf.cast(narrow, total.dtype) == total), [message], narrow)


class SecureModularSumFactory(StepwiseFactory, UnweightedAggregationFactory):
    """Sums integers with wrap-around, as a secure protocol does. The cryptography is not simulated.

    Values and result lie in [0, modulus - 1], or in [1 - modulus, modulus - 1] with `symmetric_range`.
    """

    def __init__(self, modulus: int, symmetric_range: bool = False) -> None:
        self._highest = checked_integer(modulus, "modulus", 1, _LARGEST_INTEGER_BOUND) - 1
        self._lowest = -self._highest if symmetric_range else 0

    @property
    def is_secure(self) -> bool:
        return True

    def _check_value_type(self, value_type: Type) -> None:
        holds = is_structure_of_integers(value_type) and is_sum_compatible(value_type)
        self._require(holds, "integer tensors of known shape", value_type)
        for spec in specs_of(value_type):
            if self._lowest < spec.dtype.min or self._highest > spec.dtype.max:
                raise ValueError(
                    f"A sum in [{self._lowest}, {self._highest}] could overflow {spec.dtype.name}. "
                    "Use int64 values, or a smaller modulus."
                )

    def _steps(self, value_type: Type, *_: Type) -> Steps:
        size = self._highest - self._lowest + 1

        def residues(value: Any) -> Any:
            return map_leaves(lambda leaf: tf.cast(leaf, tf.int64) % size, value)

        def restore(total: Any) -> Any:
            tensors = (wrapped(leaf, self._lowest, size) for leaf in leaves(total))
            dtypes = (spec.dtype for spec in specs_of(value_type))
            return unflatten_as(value_type, map(tf.cast, tensors, dtypes))

        def step(state: Value, value: Value) -> Outputs:
            total = federated_secure_modular_sum(mapped(residues, value), np.int64(size))
            return state, mapped(restore, total), nothing()

        return nothing, step


def wrapped(tensor: tf.Tensor, lowest: int, size: int) -> tf.Tensor:
    """The congruent numbers among the `size` integers from `lowest` up."""
    return (tensor - lowest) % size + lowest
