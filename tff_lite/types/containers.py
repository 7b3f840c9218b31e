"""Taking Python containers apart into fields, and putting them together again."""

import dataclasses
from collections import OrderedDict
from collections.abc import Mapping
from typing import Any

import attrs
import tensorflow as tf

from tff_lite.types.structure import Field, Struct, to_elements

_COMPOSITE_PARTS = {
    tf.SparseTensor: ("indices", "values", "dense_shape"),
    tf.RaggedTensor: ("flat_values", "nested_row_splits"),
}


def fields_of(value: Any) -> list[Field] | None:
    """Returns a container's (name, element) pairs in their own order, or None for a leaf."""
    if isinstance(value, tuple | list):
        return list(zip(getattr(value, "_fields", [None] * len(value)), value, strict=True))
    if isinstance(value, Mapping):
        return list(value.items())
    if isinstance(value, Struct):
        return to_elements(value)
    kind = type(value)
    if kind in _COMPOSITE_PARTS:
        names = list(_COMPOSITE_PARTS[kind])
    elif dataclasses.is_dataclass(kind):
        names = [field.name for field in dataclasses.fields(kind)]
    elif attrs.has(kind):
        names = [field.name for field in attrs.fields(kind)]
    else:
        return None
    return [(name, getattr(value, name)) for name in names]


def container_of(value: Any) -> type | None:
    """Returns the class that rebuilds `value` from its fields; None stands for `Struct`."""
    kind = type(value)
    if isinstance(value, Struct):
        return None
    if isinstance(value, Mapping):  # Keras's tracking wrappers and defaultdict take other arguments.
        return OrderedDict if isinstance(value, OrderedDict) else dict
    if isinstance(value, tuple | list) and not hasattr(value, "_fields"):
        return tuple if isinstance(value, tuple) else list
    return value.__class__ if isinstance(value, tuple) else kind


def build_container(container: type | None, fields: list[Field]) -> Any:
    if container is None:
        return Struct(fields)
    if container in (tuple, list):
        return container(value for _, value in fields)
    if issubclass(container, Mapping):
        return container(fields)  # type: ignore[call-arg]
    if container is tf.RaggedTensor:
        ragged: Any = container
        return ragged.from_nested_row_splits(*(value for _, value in fields), validate=False)
    if attrs.has(container):  # A private attribute is passed without its underscore.
        return container(
            **{field.alias: value for field, (_, value) in zip(attrs.fields(container), fields, strict=True)}
        )
    return container(**{str(name): value for name, value in fields})


def from_container(value: Any, recursive: bool = False) -> Struct:
    """Converts a list, tuple, mapping, named tuple, attrs class or dataclass to a `Struct`."""
    fields = fields_of(value)
    if fields is None:
        raise TypeError(f"Expected a container, but got {value!r}.")
    return Struct(
        (name, from_container(item, True) if recursive and fields_of(item) is not None else item)
        for name, item in fields
    )


def update_struct(structure: Any, **changes: Any) -> Any:
    """Returns a copy of a container with the named fields replaced."""
    fields = to_elements(from_container(structure))
    if unknown := changes.keys() - {name for name, _ in fields}:
        raise KeyError(f"There are no fields {sorted(unknown)} in {structure!r}.")
    return build_container(
        container_of(structure), [(name, changes.get(name or "", item)) for name, item in fields]
    )
