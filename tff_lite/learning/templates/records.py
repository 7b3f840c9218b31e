"""A client's data as single records, for training that draws its own batches."""

from typing import Any

import numpy as np
import tensorflow as tf

from tff_lite.aggregators.tensors import asserted, leaves, map_leaves
from tff_lite.frontend import Value, sequence_reduce, tf_computation
from tff_lite.types import contains, is_structure_of_tensors, structure_from_tensor_type_tree

_MOST_COPIES = 0.05  # Real tables hold a few equal rows.


def all_records(batches: Value) -> Value:
    """Joins an unplaced sequence of batches into one batch."""
    batch_type = batches.type_signature.element  # type: ignore[attr-defined]
    composite = tf.SparseTensor, tf.RaggedTensor
    is_batch = is_structure_of_tensors(batch_type, _has_rows)
    if not is_batch or contains(
        batch_type, lambda part: getattr(part, "python_container", None) in composite
    ):
        raise TypeError(
            f"Records must be batched, dense and padded to one shape, but a batch is {batch_type}."
        )

    @tf_computation
    def count(total: tf.Tensor, batch: Any) -> tf.Tensor:
        return total + tf.shape(leaves(batch)[0])[0]

    @tf_computation
    def allocate(total: tf.Tensor) -> tuple[Any, tf.Tensor]:
        def blank(leaf: Any) -> tf.Tensor:
            return tf.zeros([total, *leaf.shape[1:]], leaf.spec.dtype)

        return structure_from_tensor_type_tree(blank, batch_type), tf.constant(0)

    @tf_computation
    def write(so_far: Any, batch: Any) -> tuple[Any, tf.Tensor]:
        # In place: concatenating would copy all the earlier rows for each batch.
        records, start = so_far
        stop = start + tf.shape(leaves(batch)[0])[0]
        rows = tf.expand_dims(tf.range(start, stop), 1)
        return map_leaves(
            lambda column, new: tf.tensor_scatter_nd_update(column, rows, new), records, batch
        ), stop

    @tf_computation
    def written(records: Any, total: tf.Tensor) -> Any:
        return map_leaves(lambda column: column[:total], records)

    return written(*sequence_reduce(batches, allocate(sequence_reduce(batches, np.int32(0), count)), write))


def _has_rows(leaf: Any) -> bool:
    return bool(leaf.shape) and None not in leaf.shape[1:]


def refuse_repeats(records: Any) -> Any:
    """Fails if many rows are copies of others, as after `repeat`."""
    prints = tf.concat([tf.fingerprint(column) for column in leaves(records)], 1)
    keys = tf.bitcast(tf.fingerprint(prints), tf.int64)
    size = tf.size(keys)
    copies = size - tf.size(tf.unique(keys).y)
    message = (
        "Many of this client's rows are copies of others, which would spend more privacy than is reported. "
        "Give each record once, and pass `epochs` in place of `repeat`. If equal rows belong to different "
        "people, pass allow_duplicates=True."
    )
    is_fine = tf.cast(copies, tf.float32) <= _MOST_COPIES * tf.cast(size, tf.float32)
    return map_leaves(lambda column: asserted(is_fine, [message], column), records)
