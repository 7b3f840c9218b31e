"""Packing small non-negative integers into bytes, with no bit to spare."""

import math
from collections.abc import Iterator

import tensorflow as tf

from tff_lite.aggregators.tensors import padded, unpadded


def _fields(bits: int) -> Iterator[tuple[int, int]]:
    """Cuts a number of bits into (shift, width) fields whose widths divide a byte."""
    shift = 0
    while shift < bits:
        width = next(width for width in (8, 4, 2, 1) if width <= bits - shift)
        yield shift, width
        shift += width


def _places(width: int) -> tf.Tensor:
    return tf.constant([[place] for place in range(0, 8, width)], tf.uint8)


def pack(numbers: tf.Tensor, bits: int) -> tf.Tensor:
    """Returns uint8s for a tensor of numbers in [0, 2**bits), whose fractions are dropped."""
    numbers = tf.cast(tf.reshape(numbers, [-1]), tf.uint8 if bits <= 8 else tf.int32)
    planes = []
    for shift, width in _fields(bits):
        plane = tf.cast(tf.bitwise.right_shift(numbers, shift) if shift else numbers, tf.uint8)
        if width < 8:
            rows = tf.reshape(padded(plane & (2**width - 1), 8 // width), [8 // width, -1])
            plane = tf.reduce_sum(tf.bitwise.left_shift(rows, _places(width)), 0)
        planes.append(plane)
    return tf.concat(planes, 0)


def unpack(packed: tf.Tensor, bits: int, shape: tf.TensorShape) -> tf.Tensor:
    """Undoes `pack`, giving an integer tensor."""
    sizes = [math.ceil(shape.num_elements() * width / 8) for _, width in _fields(bits)]
    parts = []
    for (shift, width), plane in zip(_fields(bits), tf.split(packed, sizes), strict=True):
        if width < 8:
            plane = tf.bitwise.right_shift(plane, _places(width)) & (2**width - 1)
        part = tf.cast(unpadded(plane, shape), tf.uint8 if bits <= 8 else tf.int32)
        parts.append(tf.bitwise.left_shift(part, shift) if shift else part)
    return sum(parts[1:], parts[0])
