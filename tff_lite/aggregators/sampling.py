"""Uniform samples of the clients' values, in memory that does not grow with the cohort.

Each value draws a priority, and the highest are kept, so partial samples merge in any order.
"""

from collections import OrderedDict
from typing import Any

import numpy as np
import tensorflow as tf

from tff_lite.aggregators.checks import checked_integer
from tff_lite.aggregators.factory import Outputs, Steps, StepwiseFactory, UnweightedAggregationFactory, mapped
from tff_lite.aggregators.randomness import client_keys, first_key, next_key
from tff_lite.aggregators.tensors import map_leaves, no_rows, rows_type
from tff_lite.frontend import (
    Value,
    federated_aggregate,
    federated_sum,
    federated_value,
    federated_zip,
    tf_computation,
)
from tff_lite.types import (
    SERVER,
    TensorType,
    Type,
    is_shape_fully_defined,
    is_structure_of_tensors,
    to_type,
    without_placements,
)

_UNSEEDED = -1


def _highest(size: int, priorities: Any, rows: Any) -> tuple[tf.Tensor, Any]:
    """Joins two samples, given as a pair of priorities and a pair of rows, and keeps `size` rows."""
    joined = tf.concat(priorities, 0)
    kept, indices = tf.math.top_k(joined, tf.minimum(size, tf.size(joined)))
    return kept, map_leaves(lambda *parts: tf.gather(tf.concat(parts, 0), indices), *rows)


def _as_row(value: Any) -> Any:
    return map_leaves(lambda leaf: tf.expand_dims(leaf, 0), value)


def _can_sample(value_type: Type) -> bool:
    return is_structure_of_tensors(value_type, lambda leaf: is_shape_fully_defined(leaf.shape))


def federated_sample(value: Value, max_num_samples: int = 100) -> Value:
    """Brings up to `max_num_samples` clients' values to the server, along a new leading axis.

    Every call draws afresh. `UnweightedReservoirSamplingFactory` takes a seed.
    """
    size = checked_integer(max_num_samples, "max_num_samples", 1)
    member = without_placements(value.type_signature)
    if not _can_sample(member):
        raise TypeError(f"`value` must be tensors of known shape, but its type is {value.type_signature}.")
    sample_type = to_type(OrderedDict(accumulators=rows_type(member), rands=TensorType(np.float32, [None])))

    def merge(a: Any, b: Any) -> Any:
        rands, rows = _highest(size, (a["rands"], b["rands"]), (a["accumulators"], b["accumulators"]))
        return OrderedDict(accumulators=rows, rands=rands)

    def accumulate(sample: Any, value: Any) -> Any:
        return merge(sample, {"accumulators": _as_row(value), "rands": tf.random.uniform([1])})

    return federated_aggregate(
        value,
        OrderedDict(accumulators=no_rows(member), rands=np.zeros([0], np.float32)),
        tf_computation(accumulate, sample_type, member),
        tf_computation(merge, sample_type, sample_type),
        tf_computation(lambda sample: sample["accumulators"], sample_type),
    )


def empty_reservoir(value_type: Type, seed: int | None = None) -> OrderedDict[str, Any]:
    if not _can_sample(value_type):
        raise TypeError(f"Only tensors of known shape can be sampled, but `value_type` is {value_type}.")
    return OrderedDict(
        random_seed=np.full([2], _UNSEEDED, np.int64) if seed is None else first_key(seed, "reservoir"),
        random_values=np.zeros([0], np.int32),
        samples=no_rows(value_type),
    )


class UnweightedReservoirSamplingFactory(StepwiseFactory, UnweightedAggregationFactory):
    """Each round's result is up to `sample_size` clients' values, along a new leading axis.

    The measurements count the entries of each tensor that were not finite, over all clients.
    """

    def __init__(self, sample_size: int, *, seed: int | None = None) -> None:
        self._size, self._seed = checked_integer(sample_size, "sample_size", 1), seed

    def _check_value_type(self, value_type: Type) -> None:
        self._require(_can_sample(value_type), "tensors of known shape", value_type)

    def _steps(self, value_type: Type, *_: Type) -> Steps:
        key_type = TensorType(np.int64, [2])
        reservoir_type = to_type(
            OrderedDict(
                random_seed=key_type,
                random_values=TensorType(np.int32, [None]),
                samples=rows_type(value_type),
            )
        )

        def merge(a: Any, b: Any) -> Any:
            values, rows = _highest(
                self._size, (a["random_values"], b["random_values"]), (a["samples"], b["samples"])
            )
            return OrderedDict(random_seed=b["random_seed"], random_values=values, samples=rows)

        def accumulate(reservoir: Any, entry: Any) -> Any:
            (value, offset), seed = entry, reservoir["random_seed"]
            if self._seed is None:
                seed = tf.where(seed == _UNSEEDED, tf.random.uniform([2], 0, 2**62, tf.int64), seed)
            priority = tf.random.stateless_uniform([1], seed + offset, None, None, tf.int32)
            return merge(
                reservoir, {"random_seed": seed, "random_values": priority, "samples": _as_row(value)}
            )

        def step(state: Value, value: Value) -> Outputs:
            sample = federated_aggregate(
                federated_zip((value, client_keys(state))),
                empty_reservoir(value_type, self._seed),
                tf_computation(accumulate, reservoir_type, to_type((value_type, key_type))),
                tf_computation(merge, reservoir_type, reservoir_type),
                tf_computation(lambda reservoir: reservoir["samples"], reservoir_type),
            )
            counts = federated_sum(mapped(lambda value: map_leaves(_count_non_finite, value), value))
            return mapped(next_key, state), sample, counts

        return lambda: federated_value(np.zeros([2], np.int64), SERVER), step


def _count_non_finite(tensor: tf.Tensor) -> tf.Tensor:
    if not tensor.dtype.is_floating:
        return tf.constant(0, tf.int64)
    return tf.math.count_nonzero(~tf.math.is_finite(tensor))
