"""Questions about types, and types made from others."""

import math
from collections.abc import Callable, Iterator
from typing import Any

import tensorflow as tf

from tff_lite.types.core import (
    CLIENTS,
    SERVER,
    AbstractType,
    FederatedType,
    FunctionType,
    SequenceType,
    Shape,
    StructType,
    TensorType,
    Type,
    struct_type,
)
from tff_lite.types.structure import iter_elements, name_list_with_nones


def at_clients(member: Any, all_equal: bool = False) -> FederatedType:
    return FederatedType(member, CLIENTS, all_equal)


def at_server(member: Any) -> FederatedType:
    return FederatedType(member, SERVER)


def is_shape_fully_defined(shape: Shape) -> bool:
    return shape is not None and None not in shape


def num_elements_in_shape(shape: Shape) -> int | None:
    return math.prod(shape) if is_shape_fully_defined(shape) else None  # type: ignore[arg-type]


def parts_of(found: Type) -> Iterator[Type]:
    yield found
    for child in found.children():
        yield from parts_of(child)


def count(found: Type, predicate: Callable[[Type], bool]) -> int:
    return sum(map(predicate, parts_of(found)))


def contains(found: Type, predicate: Callable[[Type], bool]) -> bool:
    return any(map(predicate, parts_of(found)))


def contains_only(found: Type, predicate: Callable[[Type], bool]) -> bool:
    return all(map(predicate, parts_of(found)))


def has_placement(found: Type) -> bool:
    return contains(found, lambda part: isinstance(part, FederatedType))


def is_tensorflow_compatible_type(found: Type) -> bool:
    return contains_only(found, lambda part: isinstance(part, TensorType | StructType | SequenceType))


def is_structure_of_tensors(found: Type, predicate: Callable[[TensorType], bool] = lambda _: True) -> bool:
    """Whether every leaf, placed or not, is a tensor that passes `predicate`."""
    return all(isinstance(leaf, TensorType) and predicate(leaf) for leaf in found.leaf_types)


def is_structure_of_floats(found: Type) -> bool:
    return is_structure_of_tensors(found, lambda leaf: leaf.spec.dtype.is_floating)


def is_structure_of_integers(found: Type) -> bool:
    return is_structure_of_tensors(found, lambda leaf: leaf.spec.dtype.is_integer)


def is_numeric(found: Type) -> bool:
    """Sparse and ragged tensors are not: arithmetic on their parts would corrupt the indices."""
    composite = (tf.SparseTensor, tf.RaggedTensor)
    return is_structure_of_tensors(found, lambda leaf: leaf.dtype.kind not in "bU") and not contains(
        found, lambda part: isinstance(part, StructType) and part.python_container in composite
    )


def is_sum_compatible(found: Type) -> bool:
    """Whether every leaf is a number of known shape, so that a zero exists."""
    return is_numeric(found) and is_structure_of_tensors(
        found, lambda leaf: is_shape_fully_defined(leaf.shape)
    )


def is_average_compatible(found: Type) -> bool:
    return is_sum_compatible(found) and is_structure_of_tensors(
        found, lambda leaf: not leaf.spec.dtype.is_integer
    )


def is_scalar(found: Type) -> bool:
    return isinstance(found, TensorType) and found.shape == ()


def is_valid_weight(weight: Type) -> bool:
    return is_scalar(weight) and is_numeric(weight)


def is_valid_bound(bound: Type, value: Type) -> bool:
    """Whether `bound` is one integer, or one for each tensor of `value`, as a secure sum needs."""
    if isinstance(bound, StructType) and isinstance(value, StructType):
        return (
            len(bound) == len(value)
            and all(
                mine in (None, name)
                for mine, name in zip(name_list_with_nones(bound), name_list_with_nones(value), strict=True)
            )
            and all(map(is_valid_bound, bound, value))
        )
    return is_scalar(bound) and is_structure_of_integers(bound)


def map_tensor_types(fn: Callable[[TensorType], Type], found: Type) -> Type:
    """Replaces each tensor type of a structure, keeping names and containers."""
    if isinstance(found, StructType):
        fields = ((name, map_tensor_types(fn, field)) for name, field in iter_elements(found))
        return struct_type(fields, found.python_container)
    if not isinstance(found, TensorType):
        raise TypeError(f"Expected tensors or structures of tensors, but got {found}.")
    return fn(found)


def without_batch_dimension(found: Type) -> Type:
    def drop(leaf: TensorType) -> TensorType:
        if not leaf.shape:
            raise ValueError(f"{leaf} has no batch dimension to drop.")
        return TensorType(leaf.dtype, leaf.shape[1:])

    return map_tensor_types(drop, found)


def without_placements(found: Type) -> Type:
    match found:
        case FederatedType():
            return found.member
        case StructType():
            fields = ((name, without_placements(field)) for name, field in iter_elements(found))
            return struct_type(fields, found.python_container)
    return found


def check_concrete_instance_of(concrete: Type, generic: Type) -> None:
    """Raises `TypeError` unless binding the type variables of `generic` can give `concrete`."""
    bound: dict[str, Type] = {}

    def matches(found: Type, pattern: Type) -> bool:
        match pattern:
            case AbstractType():
                return bound.setdefault(pattern.label, found).is_equivalent_to(found)
            case TensorType():
                return pattern.is_assignable_from(found)
            case FederatedType() if isinstance(found, FederatedType):
                alike = found.placement is pattern.placement and found.all_equal >= pattern.all_equal
            case StructType() | FunctionType() | SequenceType():
                alike = found._kind() is pattern._kind() and len(found.children()) == len(pattern.children())
            case _:
                alike = False
        return alike and all(map(matches, found.children(), pattern.children()))

    if not matches(concrete, generic):
        raise TypeError(f"{concrete} is not an instance of {generic}.")
