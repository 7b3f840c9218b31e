"""Means, variances and vocabularies of a population, from each client's summary of its own rows."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from tff_lite.frontend import federated_aggregate, federated_computation, sequence_reduce, tf_computation
from tff_lite.simulation.datasets.client_data import ClientData
from tff_lite.types import CLIENTS, FederatedType, SequenceType, to_type

_ROWS_AT_A_TIME = 65_536


class Summary(NamedTuple):
    """Each numeric column's moments, without its missing values, and each other column's distinct values."""

    count: Any  # type: ignore[assignment]
    mean: Any
    squared_deviations: Any
    vocabularies: tuple[Any, ...]

    def sorted_values(self) -> list[list[Any]]:
        columns = (np.asarray(found).tolist() for found in self.vocabularies)
        return [sorted(v.decode() if isinstance(v, bytes) else v for v in column) for column in columns]

    def deviations(self) -> np.ndarray:
        return np.sqrt(self.squared_deviations / np.maximum(self.count, 1))


def summarize(
    data: ClientData, numeric: Sequence[str], categorical: Sequence[str], *, most_values: int, by_client: bool
) -> tuple[Summary, Sequence[Summary]]:
    """The population's summary and, if `by_client`, each client's. Vocabularies stop at `most_values`."""

    def select(table: dict[str, np.ndarray]) -> tuple[np.ndarray, tuple[np.ndarray, ...]]:
        rows = len(next(iter(table.values())))
        numbers = np.array([table[name] for name in numeric], np.float64).reshape(len(numeric), rows)
        return numbers.T, tuple(table[name] for name in categorical)

    batches = data.map_arrays(select).batch(_ROWS_AT_A_TIME)
    dtypes = [spec.dtype for spec in batches.element_spec[1]]
    zeros, moment = np.zeros(len(numeric)), tf.TensorSpec([len(numeric)], tf.float64)
    nothing = Summary(zeros, zeros, zeros, tuple(np.empty(0, dtype.as_numpy_dtype) for dtype in dtypes))
    summary_type = to_type(Summary(moment, moment, moment, batches.element_spec[1]))

    def combine(a: Summary, b: Summary) -> Summary:
        # Chan's update. Sums of squares would cancel on columns such as timestamps.
        count, gap = a.count + b.count, b.mean - a.mean
        share = tf.math.divide_no_nan(b.count, count)
        deviations = a.squared_deviations + b.squared_deviations + gap**2 * a.count * share
        pairs = zip(a.vocabularies, b.vocabularies, strict=True)
        vocabularies = tuple(tf.unique(tf.concat(pair, 0)).y[:most_values] for pair in pairs)
        return Summary(count, a.mean + gap * share, deviations, vocabularies)

    add = tf_computation(
        lambda summary, batch: combine(summary, _summarize_batch(*batch)),
        summary_type,
        to_type(batches.element_spec),
    )
    merge = tf_computation(combine, summary_type, summary_type)
    report = tf_computation(lambda summary: summary, summary_type)

    @federated_computation(FederatedType(SequenceType(to_type(batches.element_spec)), CLIENTS))
    def summarize_clients(clients: Any) -> Any:
        summaries = sequence_reduce(clients, nothing, add)
        return federated_aggregate(summaries, nothing, merge, merge, report), summaries if by_client else ()

    return summarize_clients([batches[client] for client in batches])


def _summarize_batch(numbers: tf.Tensor, categories: Sequence[tf.Tensor]) -> Summary:
    def total(values: tf.Tensor) -> tf.Tensor:
        return tf.reduce_sum(tf.where(tf.math.is_nan(numbers), tf.zeros_like(values), values), axis=0)

    count = total(tf.ones_like(numbers))
    mean = tf.math.divide_no_nan(total(numbers), count)
    present = tuple(c[c != "" if c.dtype == tf.string else c == c] for c in categories)
    return Summary(count, mean, total((numbers - mean) ** 2), present)
