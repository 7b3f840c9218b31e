"""Between nested Python values and the flat lists of leaves that the rest of the system holds."""

from collections import OrderedDict
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np
import tensorflow as tf

from tff_lite.types.containers import build_container, container_of, fields_of
from tff_lite.types.core import SequenceType, StructType, TensorType, Type, struct_type, to_type
from tff_lite.types.errors import TypeNotAssignableError
from tff_lite.types.structure import iter_elements, name_list_with_nones


class MismatchError(TypeNotAssignableError):
    """A value does not fit its type. The path to it is filled in as the error travels outwards."""

    def __init__(self, expected: Any, found: Any) -> None:
        super().__init__(expected, found)
        self.path = ""
        self.client: str | None = None

    def within(self, key: str | int) -> "MismatchError":
        self.path = (f".{key}" if isinstance(key, str) else f"[{key}]") + self.path
        return self

    def __str__(self) -> str:
        subject = f"`{self.path.removeprefix('.')}`" if self.path else "the value"
        if self.client is not None:
            subject += f" of client {self.client}"
        return f"Expected {subject} to be {self.args[0]}, but got {self.args[1]}."


def describe(value: Any) -> str:
    """A short account of a value, for an error."""
    try:
        return str(infer_type(value))
    except (TypeError, ValueError):
        return "None" if value is None else f"a {type(value).__name__}"


def match_fields(value: Any, struct: StructType) -> list[Any]:
    """Returns the elements of a container in the order of `struct`: by name, or else by position."""
    fields = fields_of(value)
    if fields is not None and len(fields) == len(struct):
        wanted = name_list_with_nones(struct)
        if all(name is None or name == mine for (name, _), mine in zip(fields, wanted, strict=True)):
            return [item for _, item in fields]
        if None not in wanted and (by_name := dict(fields)).keys() == set(wanted):
            return [by_name[name] for name in wanted]
    raise MismatchError(struct, describe(value))


def flatten_as(value: Any, found: Type, convert: Callable[[Any, Any], list[Any]]) -> list[Any]:
    """Walks the structs of `found`, and joins what `convert(part, its type)` gives for the rest."""
    if not isinstance(found, StructType):
        return convert(value, found)
    leaves = []
    for index, ((name, field), item) in enumerate(
        zip(iter_elements(found), match_fields(value, found), strict=True)
    ):
        try:
            leaves += flatten_as(item, field, convert)
        except MismatchError as error:
            raise error.within(index if name is None else name) from None
    return leaves


def leaves_of(value: Any, found: Type) -> list[Any]:
    return flatten_as(value, found, lambda leaf, _: [leaf])


def build_as(found: Type, build: Callable[[Any], Any]) -> Any:
    """Builds the containers of `found` around `build(type)` of each other part, in order."""
    if not isinstance(found, StructType):
        return build(found)
    fields = [(name, build_as(field, build)) for name, field in iter_elements(found)]
    return build_container(found.python_container, fields)


def unflatten_as(found: Type, leaves: Iterable[Any]) -> Any:
    """Undoes `leaves_of`."""
    remaining: Iterator[Any] = iter(leaves)
    return build_as(found, lambda _: next(remaining))


def type_to_py_container(value: Any, found: Type) -> Any:
    return unflatten_as(found, leaves_of(value, found))


def structure_from_tensor_type_tree(fn: Callable[[TensorType], Any], found: Type) -> Any:
    def build(leaf: Type) -> Any:
        if not isinstance(leaf, TensorType):
            raise ValueError(f"Expected tensors or structures of tensors, but got {leaf}.")
        return fn(leaf)

    return build_as(to_type(found), build)


def type_to_tf_tensor_specs(found: Type) -> Any:
    """Returns `tf.TensorSpec`s in the type's containers, or in dictionaries and tuples if it has none."""
    return structure_from_tensor_type_tree(lambda leaf: leaf.spec, with_containers(to_type(found)))


def with_containers(found: Type) -> Type:
    """Gives each struct a container that tf.data and Keras take for one: they stack lists."""
    if not isinstance(found, StructType):
        return found
    fields = [(name, with_containers(field)) for name, field in iter_elements(found)]
    is_named = fields and all(name for name, _ in fields)
    container = found.python_container or (OrderedDict if is_named else tuple)
    return struct_type(fields, tuple if container is list else container)


def infer_type(value: Any) -> Type:
    """The type of a Python value. Python's numbers are 32 bits wide, as in TensorFlow."""
    if isinstance(value, Type):
        return value
    if isinstance(value, tf.TypeSpec):
        return to_type(value)
    if isinstance(getattr(type(value), "type_signature", None), property):
        return value.type_signature
    if (fields := fields_of(value)) is not None:
        return struct_type(((name, infer_type(item)) for name, item in fields), container_of(value))
    if hasattr(value, "element_spec"):
        return SequenceType(value.element_spec)
    if hasattr(value, "dtype") and hasattr(value, "shape"):
        return TensorType(value.dtype, value.shape)
    match value:
        case bool():
            return TensorType(np.bool_)
        case int():
            return TensorType(np.int32 if -(2**31) <= value < 2**31 else np.int64)
        case float():
            return TensorType(np.float32)
        case str() | bytes():
            return TensorType(np.str_)
    raise TypeError(
        f"Expected tensors, arrays, numbers, strings, datasets or containers of those, but got {value!r:.80}."
    )


def to_array(value: Any, tensor: TensorType) -> np.ndarray:
    """Converts to `tensor`'s dtype if only precision is lost. Strings become bytes in an object array."""
    if type(value) is np.ndarray and value.dtype == tensor.dtype and value.shape == tensor.shape:
        return value
    array = cast_array(value, tensor)
    if not tensor.fits_shape(array.shape):
        raise MismatchError(tensor, TensorType(tensor.dtype, array.shape))
    return array


def cast_array(value: Any, tensor: TensorType) -> np.ndarray:
    """`to_array`, whatever the shape."""
    dtype = tensor.dtype
    try:
        array = np.asarray(value, object if dtype.kind == "U" else None)
    except ValueError:
        raise MismatchError(tensor, "lists of unequal lengths") from None
    if dtype.kind == "U":
        if not all(isinstance(text, str | bytes) for text in array.flat):
            raise MismatchError(tensor, describe(value))
        encoded = [text.encode() if isinstance(text, str) else bytes(text) for text in array.flat]
        return np.array(encoded, object).reshape(array.shape)
    if array.dtype == dtype:
        return array
    allowed = {"b": "b", "i": "iu", "u": "iu", "c": "iufc"}.get(dtype.kind, "iufV")  # V is bfloat16.
    if array.size and array.dtype.kind not in allowed:
        raise MismatchError(tensor, describe(value))
    with np.errstate(over="ignore"):
        cast = array.astype(dtype)
    overflowed = cast != array if dtype.kind in "iu" else np.isinf(cast) != np.isinf(array)
    if overflowed.any():
        raise MismatchError(tensor, f"{array[overflowed].flat[0]}, which is out of its range")
    return cast
