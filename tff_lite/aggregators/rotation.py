"""Random rotations, which spread a few large entries over many so that rounding loses less."""

import abc
import functools
import math
from collections import OrderedDict
from typing import Any

import numpy as np
import tensorflow as tf

from tff_lite.aggregators.basic import SumFactory
from tff_lite.aggregators.checks import checked_integer
from tff_lite.aggregators.factory import AggregationFactory, Outputs, Steps, WrappingFactory, mapped, run
from tff_lite.aggregators.randomness import Keys, random_signs, subkey
from tff_lite.aggregators.tensors import cast_to, leaves, padded, specs_of, unpadded, widened, widened_dtype
from tff_lite.frontend import Value, federated_broadcast
from tff_lite.types import TensorType, Type, map_tensor_types, unflatten_as

_FACTOR_BITS = 6


def next_power_of_two(size: int) -> int:
    return 1 << max(size - 1, 0).bit_length()


def hadamard(vector: tf.Tensor, block: int) -> tf.Tensor:
    """The orthonormal Walsh-Hadamard transform of each `block` entries. It is its own inverse.

    The matrix is a Kronecker product of small ones, so a few matrix products do the work of one
    pass over memory for every bit of the size.
    """
    shape, bits = vector.shape, block.bit_length() - 1
    products, stride = math.ceil(bits / _FACTOR_BITS), 1
    for index in range(products):
        factor_bits = (bits + index) // products
        signs = functools.reduce(np.kron, [np.array([[1, 1], [1, -1]])] * factor_bits)
        matrix = tf.constant(signs / math.sqrt(len(signs)), vector.dtype)
        if stride == 1:
            vector = tf.matmul(tf.reshape(vector, [-1, len(signs)]), matrix)
        else:
            vector = tf.matmul(matrix, tf.reshape(vector, [-1, len(signs), stride]))
        stride *= len(signs)
    return tf.reshape(vector, shape)


class _Rotation(WrappingFactory):
    _name: str

    def __init__(
        self, inner_agg_factory: AggregationFactory | None = None, num_repeats: int = 1, *, seed: int = 0
    ) -> None:
        super().__init__(SumFactory() if inner_agg_factory is None else inner_agg_factory)
        self._repeats = checked_integer(num_repeats, "num_repeats", 1)
        self._keys = Keys(seed, "rotation")

    @staticmethod
    @abc.abstractmethod
    def padded_size(size: int) -> int: ...

    @abc.abstractmethod
    def _turn(self, vector: tf.Tensor, key: tf.Tensor, back: bool) -> tf.Tensor: ...

    def _steps(self, value_type: Type, *weight_type: Type) -> Steps:
        def rotated_leaf(leaf: TensorType) -> TensorType:
            size = self.padded_size(max(leaf.spec.shape.num_elements(), 1))
            return TensorType(widened_dtype(leaf.spec.dtype), [size])

        rotated_type = map_tensor_types(rotated_leaf, value_type)
        inner = self._inner.create(rotated_type, *weight_type)

        def turned(vector: tf.Tensor, index: int, key: tf.Tensor, back: bool) -> tf.Tensor:
            for repeat in sorted(range(self._repeats), reverse=back):
                vector = self._turn(vector, subkey(key, f"{index} {repeat}"), back)
            return vector

        def rotate(value: Any, key: tf.Tensor) -> Any:
            vectors = []
            for index, (leaf, spec) in enumerate(zip(leaves(value), specs_of(rotated_type), strict=True)):
                vectors.append(turned(padded(widened(leaf), spec.shape[0]), index, key, back=False))
            return unflatten_as(rotated_type, vectors)

        def rotate_back(value: Any, key: tf.Tensor) -> Any:
            tensors = []
            for index, (vector, spec) in enumerate(zip(leaves(value), specs_of(value_type), strict=True)):
                tensors.append(
                    cast_to(unpadded(turned(vector, index, key, back=True), spec.shape), spec.dtype)
                )
            return unflatten_as(value_type, tensors)

        def step(state: Value, value: Value, *weight: Value) -> Outputs:
            keys_state, key = self._keys.next(state[1])
            rotated = mapped(rotate, value, federated_broadcast(key))
            inner_state, result, of_inner = run(inner, state[0], rotated, *weight)
            measurements = OrderedDict({self._name: of_inner})
            return (inner_state, keys_state), mapped(rotate_back, result, key), measurements

        return lambda: (inner.initialize(), self._keys.initialize()), step


class HadamardTransformFactory(_Rotation):
    """Flips random signs and applies a Hadamard matrix to each tensor, padded to a power of two.

    The inner factory (a sum by default) sees the rotated vectors, and its result is rotated back.
    All clients share the rotation, which changes each round.
    """

    _name = "hd"

    @staticmethod
    def padded_size(size: int) -> int:
        return next_power_of_two(size)

    def _turn(self, vector: tf.Tensor, key: tf.Tensor, back: bool) -> tf.Tensor:
        size = vector.shape[0]
        signs = random_signs(size, key, vector.dtype)
        return hadamard(vector, size) * signs if back else hadamard(vector * signs, size)


class DiscreteFourierTransformFactory(_Rotation):
    """Like `HadamardTransformFactory`, with random phases and a Fourier transform; pads to an even size."""

    _name = "dft"

    @staticmethod
    def padded_size(size: int) -> int:
        return size + size % 2

    def _turn(self, vector: tf.Tensor, key: tf.Tensor, back: bool) -> tf.Tensor:
        half = vector.shape[0] // 2
        angles = tf.random.stateless_uniform([half], key, 0, 2 * math.pi, vector.dtype)
        phases, pairs = tf.complex(tf.cos(angles), tf.sin(angles)), tf.complex(*tf.split(vector, 2))
        pairs = tf.signal.ifft(pairs) * tf.math.conj(phases) if back else tf.signal.fft(pairs * phases)
        return tf.concat([tf.math.real(pairs), tf.math.imag(pairs)], 0) * half ** (0.5 if back else -0.5)
