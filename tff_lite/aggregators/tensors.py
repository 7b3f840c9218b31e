"""TensorFlow arithmetic on a whole structure of tensors."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
import tensorflow as tf

from tff_lite.types import (
    TensorType,
    Type,
    infer_type,
    leaves_of,
    map_tensor_types,
    structure_from_tensor_type_tree,
    unflatten_as,
)


def leaves(value: Any) -> list[tf.Tensor]:
    return leaves_of(value, infer_type(value))


def map_leaves(fn: Callable[..., Any], value: Any, *others: Any) -> Any:
    """Like `tf.nest.map_structure`, but for every container that a computation can take."""
    return unflatten_as(infer_type(value), map(fn, leaves(value), *map(leaves, others)))


def specs_of(value_type: Type) -> list[tf.TensorSpec]:
    return [leaf.spec for leaf in value_type.leaf_types]  # type: ignore[attr-defined]


def size_of(value_type: Type) -> int:
    return sum(spec.shape.num_elements() for spec in specs_of(value_type))


def widened_dtype(dtype: tf.DType) -> tf.DType:
    """float32 for all but float64: 16 bits hold neither a sum of squares nor a fine grid."""
    return dtype if dtype == tf.float64 else tf.float32


def widened(tensor: tf.Tensor) -> tf.Tensor:
    return tf.cast(tensor, widened_dtype(tensor.dtype))


def cast_to(tensor: tf.Tensor, dtype: tf.DType) -> tf.Tensor:
    """Casts, to the nearest integer rather than towards zero."""
    return tf.cast(tf.round(tensor) if dtype.is_integer and tensor.dtype.is_floating else tensor, dtype)


def global_norm(value: Any, order: float = 2) -> tf.Tensor:
    """The float32 L1, L2 or L-infinity norm of all entries; not finite if any of them is not."""

    def part(tensor: tf.Tensor) -> tf.Tensor:
        if order == 2:
            return tf.nn.l2_loss(tensor)  # Half the sum of squares, in one pass.
        return (tf.reduce_sum if order == 1 else tf.reduce_max)(tf.abs(tensor))

    parts = tf.stack([0.0, *(tf.cast(part(widened(leaf)), tf.float32) for leaf in leaves(value))])
    if order == math.inf:
        return tf.reduce_max(parts)
    return tf.reduce_sum(parts) if order == 1 else tf.sqrt(2 * tf.reduce_sum(parts))


def scaled(value: Any, factor: tf.Tensor) -> Any:
    """Multiplies by a scalar. A factor of 0 gives zeros, even from NaN and infinity."""
    return map_leaves(lambda leaf: tf.math.multiply_no_nan(leaf, tf.cast(factor, leaf.dtype)), value)


def finite_or_zero(tensor: tf.Tensor) -> tf.Tensor:
    if not tensor.dtype.is_floating:
        return tensor
    return tf.where(tf.math.is_finite(tensor), tensor, tf.zeros([], tensor.dtype))


def to_vector(value: Any) -> tf.Tensor:
    """Joins all entries, in the widest of their dtypes."""
    parts = [tf.reshape(leaf, [-1]) for leaf in leaves(value)] or [tf.zeros([0])]
    dtypes = {part.dtype for part in parts}
    dtype = parts[0].dtype if len(dtypes) == 1 else tf.float64 if tf.float64 in dtypes else tf.float32
    return tf.concat([tf.cast(part, dtype) for part in parts], 0)


def from_vector(vector: tf.Tensor, value_type: Type) -> Any:
    """Undoes `to_vector`."""
    specs = specs_of(value_type)
    parts = tf.split(vector, [spec.shape.num_elements() for spec in specs]) if specs else []
    return unflatten_as(
        value_type,
        (tf.cast(tf.reshape(part, spec.shape), spec.dtype) for part, spec in zip(parts, specs, strict=True)),
    )


def padded(tensor: tf.Tensor, multiple: int) -> tf.Tensor:
    """Flattens, and appends zeros up to a positive multiple of `multiple` entries."""
    vector = tf.reshape(tensor, [-1])
    missing = -vector.shape[0] % multiple if vector.shape[0] else multiple
    return tf.concat([vector, tf.zeros([missing], vector.dtype)], 0) if missing else vector


def unpadded(tensor: tf.Tensor, shape: tf.TensorShape) -> tf.Tensor:
    """Undoes `padded`."""
    return tf.reshape(tf.slice(tf.reshape(tensor, [-1]), [0], [shape.num_elements()]), shape)


def asserted(holds: tf.Tensor, message: list[Any], tensor: tf.Tensor) -> tf.Tensor:
    """Returns `tensor`, or fails at run time with `message`."""
    with tf.control_dependencies([tf.raw_ops.Assert(condition=holds, data=message)]):
        return tf.identity(tensor)


def rows_type(value_type: Type) -> Type:
    """The type of any number of values along a new leading axis."""
    return map_tensor_types(lambda leaf: TensorType(leaf.dtype, [None, *leaf.spec.shape]), value_type)


def no_rows(value_type: Type) -> Any:
    return structure_from_tensor_type_tree(
        lambda leaf: np.zeros([0, *leaf.spec.shape], leaf.dtype), value_type
    )


def zeros_of(value_type: Type) -> Any:
    return structure_from_tensor_type_tree(lambda leaf: tf.zeros(leaf.shape, leaf.spec.dtype), value_type)
