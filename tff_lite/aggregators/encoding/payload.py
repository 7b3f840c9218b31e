"""Counting the bytes of encoded values."""

from collections.abc import Iterator
from typing import Any

import tensorflow as tf

from tff_lite.aggregators.factory import mapped
from tff_lite.aggregators.tensors import leaves
from tff_lite.frontend import Value
from tff_lite.types import StructType, without_placements
from tff_lite.types.structure import name_list_with_nones

BYTES_KEY = "encoded_bytes"


def payload_size(payload: Any) -> tf.Tensor:
    """The int64 number of bytes in a structure of tensors."""
    known, measured = 0, []
    for leaf in leaves(payload):
        if leaf.dtype == tf.string:
            measured.append(tf.reduce_sum(tf.cast(tf.strings.length(leaf), tf.int64)))
        elif leaf.shape.is_fully_defined():
            known += leaf.shape.num_elements() * leaf.dtype.size
        else:
            measured.append(tf.size(leaf, tf.int64) * leaf.dtype.size)
    return sum(measured, tf.constant(known, tf.int64))


def encoded_bytes(measurements: Value) -> Value | None:
    """Adds up the payload sizes anywhere in `measurements`, as int64@SERVER; None if there are none."""

    def find(value: Value) -> Iterator[Value]:
        member = without_placements(value.type_signature)
        if isinstance(member, StructType):
            for index, name in enumerate(name_list_with_nones(member)):
                yield from [value[index]] if name == BYTES_KEY else find(value[index])

    found = list(find(measurements))
    return mapped(lambda sizes: tf.add_n(leaves(sizes)), *found) if found else None
