"""Aggregators that withstand a minority of clients who send anything at all.

No running total can serve them: the server holds every client's value at once.
"""

import abc
import math
from collections import OrderedDict
from typing import Any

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
from tff_lite.aggregators.tensors import asserted, from_vector, global_norm, to_vector, widened
from tff_lite.frontend import Value, federated_stack
from tff_lite.types import Type


class _Robust(StepwiseFactory, UnweightedAggregationFactory):
    """Leaves out values that are not finite. Like a mean, it gives NaN if no client takes part."""

    @abc.abstractmethod
    def _estimate(self, rows: tf.Tensor, left_out: tf.Tensor) -> tf.Tensor:
        """One vector from a matrix with a finite row for each of one or more clients."""

    def _is_enough(self, count: tf.Tensor) -> tf.Tensor:
        return count > 0

    def _check_value_type(self, value_type: Type) -> None:
        self._require_floats(value_type)

    def _steps(self, value_type: Type, *_: Type) -> Steps:
        def flatten(value: Any) -> tuple[tf.Tensor, tf.Tensor]:
            vector = widened(to_vector(value))
            return vector, tf.math.is_finite(global_norm(vector))

        def combine(stacked: Any) -> tuple[Any, Any]:
            rows, is_finite = stacked
            is_enough = self._is_enough(tf.size(is_finite))
            left_out = tf.math.count_nonzero(~is_finite, dtype=tf.int32)
            vector = tf.cond(
                is_enough & tf.reduce_any(is_finite),
                lambda: self._estimate(tf.boolean_mask(rows, is_finite), left_out),
                lambda: tf.fill(rows.shape[1:], tf.cast(tf.where(is_enough, 0.0, math.nan), rows.dtype)),
            )
            measurements = OrderedDict(
                non_finite_count=left_out, too_few_clients=tf.cast(~is_enough, tf.int32)
            )
            return from_vector(vector, value_type), measurements

        def step(state: Value, value: Value) -> Outputs:
            result, measurements = mapped(combine, federated_stack(mapped(flatten, value)))
            return state, result, measurements

        return nothing, step


def _trimmed_mean(rows: tf.Tensor, trim: tf.Tensor) -> tf.Tensor:
    largest, _ = tf.math.top_k(tf.transpose(rows), tf.shape(rows)[0] - trim)
    return tf.reduce_mean(largest[:, trim:], 1)


def _median(rows: tf.Tensor) -> tf.Tensor:
    columns, count = tf.transpose(rows), tf.shape(rows)[0]
    upper = tf.raw_ops.NthElement(input=columns, n=count // 2)
    return tf.cond(
        count % 2 == 1,
        lambda: upper,
        lambda: (tf.raw_ops.NthElement(input=columns, n=count // 2 - 1) + upper) / 2,
    )


class MedianFactory(_Robust):
    """The median of each coordinate (Yin et al. 2018)."""

    def _estimate(self, rows: tf.Tensor, left_out: tf.Tensor) -> tf.Tensor:
        return _median(rows)


class TrimmedMeanFactory(_Robust):
    """The mean of each coordinate without its `trim_fraction` largest and as many smallest values.

    The number cut from each end is rounded down (Yin et al. 2018).
    """

    def __init__(self, trim_fraction: float = 0.2) -> None:
        self._fraction = checked_number(trim_fraction, "trim_fraction", high=0.5, low_allowed=True)

    def _estimate(self, rows: tf.Tensor, left_out: tf.Tensor) -> tf.Tensor:
        count = tf.shape(rows)[0]
        trim = tf.cast(self._fraction * tf.cast(count, tf.float64) + 1e-9, tf.int32)  # 0.29 * 100 is 28.99...
        return _trimmed_mean(rows, tf.minimum(trim, (count - 1) // 2))


class GeometricMedianFactory(_Robust):
    """The point with the least total distance to the values (Pillutla et al. 2022).

    Weiszfeld's iteration starts from the coordinate median, and stops when a step is under `tolerance`
    times the harmonic mean of the distances.
    """

    def __init__(self, max_iterations: int = 100, tolerance: float = 1e-5) -> None:
        self._iterations = checked_integer(max_iterations, "max_iterations", 1)
        self._tolerance = checked_number(tolerance, "tolerance", low_allowed=True)

    def _estimate(self, rows: tf.Tensor, left_out: tf.Tensor) -> tf.Tensor:
        divide = tf.math.divide_no_nan

        def improve(point: tf.Tensor, _: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
            offsets = rows - point
            distances = tf.sqrt(tf.einsum("nd,nd->n", offsets, offsets))
            closeness = divide(tf.ones_like(distances), distances)
            pull = tf.linalg.matvec(offsets, closeness, transpose_a=True)
            # Vardi and Zhang's correction: each value that the point sits on holds it with a force of 1.
            net = tf.maximum(tf.norm(pull) - tf.math.count_nonzero(distances == 0, dtype=rows.dtype), 0)
            move = pull * divide(net, tf.norm(pull) * tf.reduce_sum(closeness))
            return point + move, net > self._tolerance * tf.cast(tf.size(distances), rows.dtype)

        start = tf.ensure_shape(_median(rows), rows.shape[1:]), tf.constant(True)
        return tf.while_loop(lambda _, goes_on: goes_on, improve, start, maximum_iterations=self._iterations)[
            0
        ]


class _KrumFamily(_Robust):
    def __init__(self, num_byzantine: int, *, clients_per_round: int | None = None) -> None:
        self._byzantine = checked_integer(num_byzantine, "num_byzantine", 0)
        self._skips_short_rounds = clients_per_round is not None
        if clients_per_round is not None and clients_per_round < self.min_clients:
            raise ValueError(f"{self._requirement}, but `clients_per_round` is {clients_per_round}.")

    @property
    def min_clients(self) -> int:
        return 2 * self._byzantine + 3

    @property
    def _requirement(self) -> str:
        return f"{self._title} needs at least {self.min_clients} clients to withstand {self._byzantine}"

    def _is_enough(self, count: tf.Tensor) -> tf.Tensor:
        is_enough = count >= self.min_clients
        if self._skips_short_rounds:
            return is_enough
        advice = (
            "Use more clients or a lower `num_byzantine`; or give the factory `clients_per_round`, "
            "and rounds that dropouts leave short are skipped."
        )
        message = [f"{self._requirement}, but this round has", count, advice]
        return asserted(is_enough | (count == 0), message, is_enough)

    def _suspects(self, left_out: tf.Tensor) -> tf.Tensor:
        """A client that sent NaN has shown itself to be one of the faulty."""
        return tf.maximum(self._byzantine - left_out, 0)


def _squared_distances(rows: tf.Tensor) -> tf.Tensor:
    wide = tf.cast(rows, tf.float64)  # The subtraction below would cancel most of float32's digits.
    products = tf.matmul(wide, wide, transpose_b=True)
    squares = tf.linalg.diag_part(products)
    return tf.expand_dims(squares, 1) + squares - (products + tf.transpose(products))


def _krum_scores(distances: tf.Tensor, suspects: tf.Tensor) -> tf.Tensor:
    """Each client's total squared distance to its n - f - 2 nearest others."""
    neighbours = tf.maximum(tf.shape(distances)[0] - suspects - 2, 1)
    return tf.reduce_sum(tf.sort(distances)[:, : neighbours + 1], 1)  # The nearest of all is itself, at 0.


class MultiKrumFactory(_KrumFamily):
    """The mean of the `num_selected` values that lie closest to their neighbours (Blanchard et al. 2017).

    By default all but `num_byzantine` are selected. Needs `2 * num_byzantine + 3` clients. With fewer,
    a round fails; or, if you state `clients_per_round`, gives NaN, so that the model stays as it was.
    """

    def __init__(
        self, num_byzantine: int, num_selected: int | None = None, *, clients_per_round: int | None = None
    ) -> None:
        self._selected = None if num_selected is None else checked_integer(num_selected, "num_selected", 1)
        super().__init__(num_byzantine, clients_per_round=clients_per_round)

    @property
    def min_clients(self) -> int:
        return max(super().min_clients, self._byzantine + (self._selected or 0))

    def _estimate(self, rows: tf.Tensor, left_out: tf.Tensor) -> tf.Tensor:
        suspects = self._suspects(left_out)
        ranking = tf.argsort(_krum_scores(_squared_distances(rows), suspects), stable=True)
        selected = tf.shape(rows)[0] - suspects if self._selected is None else self._selected
        return tf.reduce_mean(tf.gather(rows, ranking[:selected]), 0)


class KrumFactory(MultiKrumFactory):
    """`MultiKrumFactory` that selects a single client's value."""

    def __init__(self, num_byzantine: int, *, clients_per_round: int | None = None) -> None:
        super().__init__(num_byzantine, 1, clients_per_round=clients_per_round)


class BulyanFactory(_KrumFamily):
    """Picks n - 2f values by repeated Krum, then averages the n - 4f nearest each coordinate's median.

    From El Mhamdi et al. 2018, with f for `num_byzantine`. Needs 4f + 3 clients; short rounds go as
    in `MultiKrumFactory`.
    """

    @property
    def min_clients(self) -> int:
        return 4 * self._byzantine + 3

    def _estimate(self, rows: tf.Tensor, left_out: tf.Tensor) -> tf.Tensor:
        suspects, distances, count = self._suspects(left_out), _squared_distances(rows), tf.shape(rows)[0]

        def pick(is_picked: tf.Tensor) -> list[tf.Tensor]:
            rest = tf.where(~is_picked)[:, 0]
            scores = _krum_scores(tf.gather(tf.gather(distances, rest), rest, axis=1), suspects)
            return [is_picked | (tf.range(count) == tf.cast(rest[tf.argmin(scores)], tf.int32))]

        [is_picked] = tf.while_loop(
            lambda _: True, pick, [tf.zeros([count], tf.bool)], maximum_iterations=count - 2 * suspects
        )
        picked = tf.boolean_mask(rows, is_picked)
        gaps = tf.transpose(tf.abs(picked - _median(picked)))
        _, nearest = tf.math.top_k(-gaps, count - 4 * suspects)
        return tf.reduce_mean(tf.gather(tf.transpose(picked), nearest, batch_dims=1), 1)
