"""Keys for TensorFlow's stateless random ops, which give the same numbers on any worker.

A key is an int64[2]. The ops scramble it, so keys that differ at all give unrelated streams.
"""

import hashlib
import math
import secrets
from typing import Any

import numpy as np
import tensorflow as tf

from tff_lite.aggregators.checks import checked_integer
from tff_lite.aggregators.factory import mapped, nothing
from tff_lite.aggregators.tensors import unpadded
from tff_lite.frontend import Value, federated_broadcast, federated_client_ids, federated_value
from tff_lite.types import SERVER


class Keys:
    """One key for each round: from `seed` and the round's number, or from the system's entropy.

    `purpose` keeps apart the streams of aggregators that were given the same seed. Without a seed
    the state is empty, so nothing that a checkpoint holds reveals a key.
    """

    def __init__(self, seed: int | None, purpose: str) -> None:
        self._first = None if seed is None else first_key(seed, purpose)

    def initialize(self) -> Value:
        return nothing() if self._first is None else federated_value(self._first, SERVER)

    def next(self, state: Value) -> tuple[Value, Value]:
        """Returns the next state and this round's key, at the server."""
        if self._first is None:
            return state, mapped(lambda _: fresh_key(), federated_value(0, SERVER))
        return mapped(next_key, state), state


def first_key(seed: int, purpose: str) -> np.ndarray:
    return np.array([_hash(f"{purpose} {checked_integer(seed, 'seed', 0)}"), 0], np.int64)


def next_key(key: tf.Tensor) -> tf.Tensor:
    return key + tf.constant([0, 1], tf.int64)


def fresh_key() -> tf.Tensor:
    """128 bits from the operating system on every run; TensorFlow's unseeded ops start from only 32."""
    key = tf.numpy_function(lambda: np.frombuffer(secrets.token_bytes(16), np.int64).copy(), [], tf.int64)
    return tf.ensure_shape(key, [2])


def subkey(key: tf.Tensor, label: str | int) -> tf.Tensor:
    return key + tf.constant([_hash(str(label)), 0], tf.int64)


def client_key(key: tf.Tensor, client_id: tf.Tensor) -> tf.Tensor:
    return key + tf.constant([0, 1], tf.int64) * tf.strings.to_hash_bucket_fast(client_id, 2**62)


def client_keys(key: Value) -> Value:
    """Gives each client a key of its own, made from one at the server."""
    return mapped(client_key, federated_broadcast(key), federated_client_ids())


def standard_normal(shape: Any, key: tf.Tensor) -> tf.Tensor:
    """float64 noise out to 8 deviations. TensorFlow's own stops at 5.7, which a privacy loss would show."""
    uniform = tf.random.stateless_uniform(shape, key, dtype=tf.float64)
    return tf.math.ndtri(uniform + 2.0**-53)


def random_signs(size: int, key: tf.Tensor, dtype: tf.DType) -> tf.Tensor:
    words = tf.random.stateless_uniform([math.ceil(size / 4)], key, None, None, tf.uint32)
    return tf.sign(tf.cast(unpadded(tf.bitcast(words, tf.int8), tf.TensorShape([size])), dtype) + 0.5)


def dithered(tensor: tf.Tensor, key: tf.Tensor) -> tf.Tensor:
    """Adds to each entry a number uniform on [0, 1), so that rounding down is unbiased.

    The entries are laid out as a grid, and each gets the fractional part of its row's draw plus its
    column's. That takes the square root of the usual number of draws, and any two entries are still
    independent, so the error has the same mean and covariance.
    """
    side = math.isqrt(tensor.shape.num_elements()) + 1
    by_row, by_column = tf.unstack(tf.random.stateless_uniform([2, side], key, dtype=tensor.dtype))
    grid = tf.expand_dims(by_row, 1) + by_column
    return tensor + unpadded(grid - tf.floor(grid), tensor.shape)


def _hash(text: str) -> int:
    return int.from_bytes(hashlib.blake2b(text.encode(), digest_size=7).digest())
