"""A client's examples as flat NumPy columns, checked against the spec of one example."""

from collections import OrderedDict
from collections.abc import Hashable, Iterable, Mapping
from typing import Any

import numpy as np
import tensorflow as tf

Columns = list[np.ndarray]


def map_leaves(fn: Any, structure: Any) -> Any:
    """Maps in the order written, which `tf.nest` would sort. As in `tf.data`, a list is a leaf."""
    if isinstance(structure, Mapping):
        items = {key: map_leaves(fn, value) for key, value in structure.items()}
        return OrderedDict(items) if isinstance(structure, OrderedDict) else items
    if isinstance(structure, tuple):
        values = [map_leaves(fn, value) for value in structure]
        return type(structure)(*values) if hasattr(structure, "_fields") else tuple(values)
    return fn(structure)


def leaves(structure: Any) -> list[Any]:
    found: list[Any] = []
    map_leaves(found.append, structure)
    return found


def pack(spec: Any, values: Iterable[Any]) -> Any:
    remaining = iter(values)
    return map_leaves(lambda _: next(remaining), spec)


def to_array(value: Any) -> np.ndarray:
    """Converts as TensorFlow would: text becomes bytes, and Python's numbers take 32 bits."""
    array = np.asarray(value)
    if isinstance(value, list):
        if array.dtype.kind == "S":  # NumPy's fixed-width bytes lose trailing zeros.
            array = np.asarray(value, object)
        elif array.dtype == np.float64:
            array = array.astype(np.float32)
        elif array.dtype == np.int64 and np.array_equal(array, array.astype(np.int32)):
            array = array.astype(np.int32)
    if array.ndim == 0:
        raise ValueError(f"expected an array with one row for each example, but got {value!r:.60}")
    if array.dtype.kind in "mM":
        raise ValueError(f"{array.dtype} is no tensor type; turn dates and durations into numbers")
    if array.dtype.kind not in "OSUT":
        return array if array.dtype.isnative else array.astype(array.dtype.newbyteorder())
    cells = array.ravel().tolist()
    if others := set(map(type, cells)) - {bytes, str, np.bytes_, np.str_}:
        raise ValueError(f"an array of objects must hold only text, but one holds {others.pop().__name__}")
    encoded = [cell.encode() if isinstance(cell, str) else cell for cell in cells]
    return np.array(encoded, object).reshape(array.shape)


def spec_of(client: Hashable, examples: Any) -> Any:
    """The spec of one of `examples`."""

    def row_spec(value: Any) -> tf.TensorSpec:
        array = to_array(value)
        return tf.TensorSpec(array.shape[1:], tf.as_dtype(array.dtype))

    try:
        return map_leaves(row_spec, examples)
    except (ValueError, TypeError) as error:
        raise _unusable(client, error) from None


def conform(client: Hashable, examples: Any, spec: Any) -> Columns:
    """Flattens `examples`, which must fit `spec`. Numeric arrays are not copied."""
    try:
        columns = _flatten(examples, spec, "")
        if len(counts := {len(column) for column in columns}) != 1:
            raise ValueError(f"its arrays must have one number of rows, but have {sorted(counts)}")
    except (ValueError, TypeError) as error:
        raise _unusable(client, error) from None
    return columns


def _flatten(value: Any, spec: Any, path: str) -> Columns:
    if isinstance(spec, tf.TensorSpec):
        if isinstance(value, Mapping | tuple):
            raise ValueError(f"examples{path} should be one array, like the other clients'")
        return [_column(value, spec, path)]
    keys: Iterable[Any]
    if isinstance(spec, Mapping):
        keys, expected = spec, f"a dict of {list(spec)}"
        fits = isinstance(value, Mapping) and value.keys() == spec.keys()
    else:
        keys, expected = range(len(spec)), f"a tuple of {len(spec)}"
        fits = isinstance(value, tuple) and len(value) == len(spec)
    if not fits:
        found = list(value) if isinstance(value, Mapping) else f"a {type(value).__name__}"
        raise ValueError(f"examples{path} should be {expected}, like the other clients', not {found}")
    return [column for key in keys for column in _flatten(value[key], spec[key], f"{path}[{key!r}]")]


def _column(value: Any, spec: tf.TensorSpec, path: str) -> np.ndarray:
    array, dtype, shape = to_array(value), np.dtype(spec.dtype.as_numpy_dtype), tuple(spec.shape)
    if not len(array):
        return np.empty((0, *shape), dtype)
    if isinstance(value, list) and array.dtype.kind == "i" and dtype.kind == "f":
        array = array.astype(dtype)
    if array.dtype != dtype or array.shape[1:] != shape:
        raise ValueError(
            f"a row of examples{path} is {array.dtype}{list(array.shape[1:])}, "
            f"but the other clients' rows are {dtype}{list(shape)}"
        )
    return array


def _unusable(client: Hashable, error: Exception) -> ValueError:
    hint = " (Group arrays in a tuple or dict: a list is one array.)" if "inhomogeneous" in str(error) else ""
    return ValueError(f"The data of client {client!r} is not usable: {str(error).rstrip('.')}.{hint}")
