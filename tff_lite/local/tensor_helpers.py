"""Reading and assigning whole structures of tensors and variables."""

from typing import Any

import tensorflow as tf

from tff_lite.types import Struct, structure
from tff_lite.types.containers import from_container


def identity(source: Any) -> Any:
    """Copies each tensor of a structure, and reads each variable."""

    def copy(leaf: Any) -> tf.Tensor:
        if not tf.is_tensor(leaf):
            raise TypeError(f"Expected a tensor or a variable, but got {leaf!r}.")
        return tf.identity(leaf)

    return structure.map_structure(copy, source)


def assign(target: Any, source: Any) -> Any:
    """Assigns each tensor of `source` to its variable in `target`, as one grouped op."""
    if isinstance(target, Struct) or isinstance(source, Struct):
        target, source = from_container(target, recursive=True), from_container(source, recursive=True)
    return tf.group(
        structure.flatten(
            structure.map_structure(lambda variable, value: variable.assign(value), target, source)
        )
    )
