"""TensorFlow uses an array that starts on a 64-byte boundary in place, and copies any other at each call."""

import math
from typing import Any

import numpy as np

_BOUNDARY = 64


def aligned_empty(shape: tuple[int, ...], dtype: Any) -> np.ndarray:
    dtype = np.dtype(dtype)
    if dtype.hasobject:
        return np.empty(shape, dtype)
    buffer = np.empty(math.prod(shape) * dtype.itemsize + _BOUNDARY, np.uint8)
    return np.ndarray(shape, dtype, buffer, _gap(buffer))


def aligned_copy(array: np.ndarray) -> np.ndarray:
    copy = aligned_empty(array.shape, array.dtype)
    copy[...] = array
    return copy


def aligned(array: np.ndarray) -> np.ndarray:
    return aligned_copy(array) if _gap(array) or not array.flags.c_contiguous else array


def _gap(array: np.ndarray) -> int:
    return -array.__array_interface__["data"][0] % _BOUNDARY
