"""Reading inputs, labels and weights out of a batch."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import tensorflow as tf
import tree

from tff_lite.types import Struct, structure, to_type, type_to_tf_tensor_specs


class Batch(NamedTuple):
    x: Any
    y: Any = None
    sample_weight: Any = None


def to_input_spec(spec: Any) -> Any:
    """Returns `tf.TensorSpec`s for a dataset's `element_spec` or a tff type."""
    if spec is None:
        raise TypeError("`input_spec` must describe one batch. Pass your data's `element_spec`.")
    if any(isinstance(leaf, tf.RaggedTensorSpec | tf.SparseTensorSpec) for leaf in tf.nest.flatten(spec)):
        return spec
    return type_to_tf_tensor_specs(to_type(spec))


def unpack(batch: Any) -> Batch:
    """Accepts x, (x, y), (x, y, sample_weight), or fields of those names."""
    batch = tree.map_structure(
        lambda part: structure.to_odict_or_tuple(part) if isinstance(part, Struct) else part, batch
    )
    if hasattr(batch, "x") and not isinstance(batch, Mapping):
        batch = batch._asdict() if hasattr(batch, "_asdict") else {
            name: getattr(batch, name) for name in Batch._fields if hasattr(batch, name)
        }  # fmt: skip
    if isinstance(batch, Mapping):
        if "x" not in batch or not set(batch) <= set(Batch._fields):
            raise ValueError(
                f"A batch's fields must be x, y and optionally sample_weight, but they are {list(batch)}. "
                "Map your data to (x, y) pairs; x may be a dictionary of several inputs."
            )
        return Batch(**batch)
    if not isinstance(batch, tuple | list):
        return Batch(batch)
    if not 1 <= len(batch) <= 3:
        raise ValueError(f"A batch must be (x, y) or (x, y, sample_weight), but it has {len(batch)} parts.")
    return Batch(*batch)


def to_tensors(batch: Any) -> Any:
    """Converts arrays, and leaves ragged and sparse tensors as they are."""
    return tf.nest.map_structure(
        lambda leaf: leaf if tf.is_tensor(leaf) else tf.convert_to_tensor(leaf), batch
    )


def batch_size(x: Any) -> tf.Tensor:
    first = next(leaf for leaf in tf.nest.flatten(x) if leaf is not None)
    if isinstance(first, tf.RaggedTensor):
        return first.nrows(tf.int64)
    return tf.gather(tf.shape(first, out_type=tf.int64), 0)


def with_class_weights(batch: Batch, class_weight: Mapping[int, float] | None) -> Batch:
    """Weights each example by its label, as `keras.Model.fit` does. Unlisted classes weigh 1."""
    if not class_weight:
        return batch
    if batch.sample_weight is not None or not tf.is_tensor(batch.y):
        raise ValueError(
            "`class_weight` needs batches (x, y) with a single y. Put the weights in sample_weight instead."
        )
    y = batch.y
    if y.shape.rank > 1:
        y = tf.squeeze(y, -1) if y.shape[-1] == 1 else tf.argmax(y, -1)
    classes = tf.cast(tf.round(y) if y.dtype.is_floating else y, tf.int32)
    listed = {int(label): float(weight) for label, weight in class_weight.items()}
    table = [1.0, *(listed.get(label, 1.0) for label in range(max(listed) + 1)), 1.0]
    return batch._replace(sample_weight=tf.gather(table, tf.clip_by_value(classes + 1, 0, len(table) - 1)))
