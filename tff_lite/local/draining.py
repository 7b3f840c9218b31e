"""Reads a small dataset into arrays, which a session can take and a dataset it cannot."""

import functools
from typing import Any

import numpy as np
import tensorflow as tf

from tff_lite.local.graph_sequences import GraphSequence, Tensors
from tff_lite.local.packing import DatasetLayout, layout_of
from tff_lite.local.sources import Rows
from tff_lite.local.tuning import EXECUTOR
from tff_lite.types import SequenceType, is_structure_of_tensors

_MOST_BYTES = 32 * 2**20
_STRING_BYTES = 256  # A guess, as measuring them would cost more than it saves.


def drained(dataset: tf.data.Dataset, sequence: SequenceType) -> Rows | tf.data.Dataset:
    """Returns the batches of `dataset` as rows, or `dataset` if they are irregular or too many.

    One of unknown length is left alone, as it may be a stream that can be read only once.
    """
    layout = layout_of(dataset)
    assert isinstance(layout, DatasetLayout)
    with tf.device("CPU:0"), tf.experimental.function_executor_type(EXECUTOR):
        drain = _drainer(layout, sequence)
        if drain is None:
            return dataset
        is_whole, *results = (tensor.numpy() for tensor in drain(tf.data.experimental.to_variant(dataset)))
    columns, lengths = results[::2], results[1::2]
    if not is_whole or not all(np.array_equal(lengths[0], other) for other in lengths[1:]):
        return dataset
    return Rows(columns, lengths[0].tolist())


@functools.lru_cache(maxsize=64)
def _drainer(layout: DatasetLayout, sequence: SequenceType) -> Any:
    has_rows = is_structure_of_tensors(
        layout.element, lambda leaf: bool(leaf.shape) and None not in (leaf.shape or ())[1:]
    )
    if (
        not has_rows
        or not layout.element.leaf_types
        or not all(isinstance(spec, tf.TensorSpec) for spec in tf.nest.flatten(layout.element_spec))
    ):
        return None

    def drain(variant: tf.Tensor) -> Tensors:
        batches: GraphSequence = layout.reader([variant[None]], sequence)(tf.constant(0))
        is_finite = batches.items.cardinality() >= 0
        iterator = iter(batches.items.take(-tf.cast(is_finite, tf.int64)))
        specs = [
            tf.TensorSpec([None, *leaf.shape[1:]], leaf.dtype)
            for leaf in batches.read(batches.items.element_spec)
        ]
        shapes = [tf.constant([-1, *spec.shape[1:]]) for spec in specs]

        def push(batch: Any, size: tf.Tensor, lists: Tensors) -> tuple[Any, tf.Tensor, Tensors]:
            tensors = batches.read(batch.get_value())
            for tensor in tensors:
                size += tf.size(tensor, tf.int64) * (
                    _STRING_BYTES if tensor.dtype == tf.string else tensor.dtype.size
                )
            lists = [
                tf.raw_ops.TensorListPushBack(input_handle=so_far, tensor=tensor)
                for so_far, tensor in zip(lists, tensors, strict=True)
            ]
            return iterator.get_next_as_optional(), size, lists

        empty = [
            tf.raw_ops.EmptyTensorList(element_shape=shape, max_num_elements=-1, element_dtype=spec.dtype)
            for shape, spec in zip(shapes, specs, strict=True)
        ]
        start = iterator.get_next_as_optional(), tf.constant(0, tf.int64), empty
        rest, _, lists = tf.while_loop(
            lambda batch, size, _: batch.has_value() & (size < _MOST_BYTES), push, start
        )
        joined = (
            tf.raw_ops.TensorListConcatV2(
                input_handle=values,
                element_shape=shape,
                leading_dims=tf.zeros([0], tf.int64),
                element_dtype=spec.dtype,
            )
            for values, shape, spec in zip(lists, shapes, specs, strict=True)
        )
        return [is_finite & ~rest.has_value(), *(tensor for pair in joined for tensor in pair)]

    return tf.function(drain, autograph=False).get_concrete_function(tf.TensorSpec([], tf.variant))
