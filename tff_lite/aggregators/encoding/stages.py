"""Encoding stages that are fast and that a seed repeats, unlike the library's own."""

import contextlib
import contextvars
import math
from collections.abc import Iterator
from typing import Any, ClassVar

import tensorflow as tf

from tff_lite.aggregators.encoding.library import tensor_encoding
from tff_lite.aggregators.encoding.packing import pack, unpack
from tff_lite.aggregators.randomness import client_key, dithered, first_key, next_key, random_signs, subkey
from tff_lite.aggregators.rotation import hadamard, next_power_of_two
from tff_lite.aggregators.tensors import padded, unpadded, widened

Tensors = dict[str, Any]
VALUES = "values"

_sender: contextvars.ContextVar[tuple[Any, int] | None] = contextvars.ContextVar("sender", default=None)


@contextlib.contextmanager
def encoding_for(client_id: tf.Tensor | str, tensor_index: int) -> Iterator[None]:
    """Tells the stages traced inside whose tensor they encode: the library has no argument for it."""
    token = _sender.set((client_id, tensor_index))
    try:
        yield
    finally:
        _sender.reset(token)


def _own_key(params: Tensors) -> tf.Tensor:
    if (sender := _sender.get()) is None:
        return params["key"]
    client_id, tensor_index = sender
    return subkey(client_key(params["key"], client_id), tensor_index)


class _Stage(tensor_encoding.core.AdaptiveEncodingStageInterface):  # type: ignore[name-defined]
    """A stage whose state, if it is given a seed, is the key of the round."""

    compressible_tensors_keys: ClassVar[list[str]] = [VALUES]
    state_update_aggregation_modes: ClassVar[Tensors] = {}
    commutes_with_sum = False
    decode_needs_input_shape = True

    def __init__(self, seed: int | None) -> None:
        self._key = None if seed is None else first_key(seed, self.name)

    @property
    def name(self) -> str:
        return type(self).__name__

    def initial_state(self) -> Tensors:
        return {} if self._key is None else {"key": tf.constant(self._key)}

    def update_state(self, state: Tensors, state_update_tensors: Tensors) -> Tensors:
        return {name: next_key(key) for name, key in state.items()}

    def get_params(self, state: Tensors) -> tuple[Tensors, Tensors]:
        return dict(state), dict(state) if self.commutes_with_sum else {}


class Quantize(_Stage):
    """Rounds at random to 2**bits levels from the tensor's least entry to its greatest, and packs them."""

    compressible_tensors_keys: ClassVar[list[str]] = []

    def __init__(self, bits: int, seed: int) -> None:
        super().__init__(seed)
        self._bits, self._top = bits, 2**bits - 1

    def encode(self, x: tf.Tensor, encode_params: Tensors) -> tuple[Tensors, Tensors]:
        low, high = tf.reduce_min(x), tf.reduce_max(x)
        span = widened(high) - widened(low)
        levels = (widened(x) - widened(low)) / tf.where(span > 0, span, tf.ones_like(span)) * self._top
        levels = tf.minimum(dithered(levels, _own_key(encode_params)), self._top)  # The sum can round up.
        return {VALUES: pack(levels, self._bits), "low": low, "high": high}, {}

    def decode(
        self, encoded_tensors: Tensors, decode_params: Tensors, num_summands: Any, shape: Any
    ) -> tf.Tensor:
        low, high = widened(encoded_tensors["low"]), widened(encoded_tensors["high"])
        levels = tf.cast(unpack(encoded_tensors[VALUES], self._bits, shape), low.dtype)
        return tf.cast(levels / self._top * (high - low) + low, encoded_tensors["low"].dtype)


class Rotate(_Stage):
    """Random signs and a Hadamard transform, which all clients share, so only their sum is turned back.

    It works in blocks, so that padding adds at most a quarter and the cost is linear.
    """

    commutes_with_sum = True

    @staticmethod
    def _block(shape: tf.TensorShape) -> int:
        return min(next_power_of_two(shape.num_elements() // 8), 4096)

    def encode(self, x: tf.Tensor, encode_params: Tensors) -> tuple[Tensors, Tensors]:
        vector = padded(x, self._block(x.shape))
        signs = random_signs(vector.shape[0], encode_params["key"], x.dtype)
        return {VALUES: hadamard(vector * signs, self._block(x.shape))}, {}

    def decode(
        self, encoded_tensors: Tensors, decode_params: Tensors, num_summands: Any, shape: Any
    ) -> tf.Tensor:
        vector = hadamard(encoded_tensors[VALUES], self._block(shape))
        return unpadded(vector * random_signs(vector.shape[0], decode_params["key"], vector.dtype), shape)


def _count(fraction: float, size: int) -> int:
    return max(round(fraction * size), 1)


def _scattered(indices: tf.Tensor, values: tf.Tensor, shape: tf.TensorShape) -> tf.Tensor:
    return tf.reshape(tf.math.unsorted_segment_sum(values, indices, shape.num_elements()), shape)


class Subsample(_Stage):
    """Keeps evenly spaced entries from a random start, scaled up so that the estimate is unbiased."""

    def __init__(self, fraction: float, seed: int) -> None:
        super().__init__(seed)
        self._fraction = fraction

    def _indices(self, start: tf.Tensor, size: int) -> tf.Tensor:
        count = _count(self._fraction, size)
        return (tf.range(count, dtype=tf.int64) * size + start) // count

    def encode(self, x: tf.Tensor, encode_params: Tensors) -> tuple[Tensors, Tensors]:
        size = x.shape.num_elements()
        start = tf.random.stateless_uniform([], _own_key(encode_params), 0, size, tf.int64)
        return {VALUES: tf.gather(tf.reshape(x, [-1]), self._indices(start, size)), "start": start}, {}

    def decode(
        self, encoded_tensors: Tensors, decode_params: Tensors, num_summands: Any, shape: Any
    ) -> tf.Tensor:
        size = shape.num_elements()
        values = encoded_tensors[VALUES] * (size / _count(self._fraction, size))
        return _scattered(self._indices(encoded_tensors["start"], size), values, shape)


class TopK(_Stage):
    """Keeps the entries of largest magnitude, with their positions packed into as few bits as they need."""

    def __init__(self, fraction: float) -> None:
        super().__init__(None)
        self._fraction = fraction

    @staticmethod
    def _index_bits(shape: tf.TensorShape) -> int:
        return max(math.ceil(math.log2(shape.num_elements())), 1)

    def encode(self, x: tf.Tensor, encode_params: Tensors) -> tuple[Tensors, Tensors]:
        vector = tf.reshape(x, [-1])
        _, indices = tf.math.top_k(tf.abs(vector), _count(self._fraction, vector.shape[0]), sorted=False)
        return {VALUES: tf.gather(vector, indices), "indices": pack(indices, self._index_bits(x.shape))}, {}

    def decode(
        self, encoded_tensors: Tensors, decode_params: Tensors, num_summands: Any, shape: Any
    ) -> tf.Tensor:
        count = tf.TensorShape([_count(self._fraction, shape.num_elements())])
        indices = tf.cast(unpack(encoded_tensors["indices"], self._index_bits(shape), count), tf.int32)
        return _scattered(indices, encoded_tensors[VALUES], shape)
