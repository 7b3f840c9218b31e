"""Types as protocol buffers. Python containers are not stored."""

from typing import Any

import tensorflow as tf

from tff_lite.types.core import (
    AbstractType,
    ClientStatesType,
    FederatedType,
    FunctionType,
    Placement,
    SequenceType,
    StructType,
    TensorType,
    Type,
    struct_type,
)
from tff_lite.types.schema import FormatError, new_message, seal, unseal
from tff_lite.types.structure import name_list_with_nones

MAX_TYPE_DEPTH = 64
_COMPOSITES = {"sparse": tf.SparseTensor, "ragged": tf.RaggedTensor}


def serialize_type(found: Type) -> Any:
    return seal(write_type(found, new_message("Type")))


def deserialize_type(sealed: Any) -> Type:
    """Takes what `serialize_type` returned, or its bytes."""
    return read_type(unseal(sealed, "Type"))


def write_type(found: Type, proto: Any, depth: int = 0) -> Any:
    _check_depth(depth)
    for child in found.children():
        write_type(child, proto.children.add(), depth + 1)
    proto.kind = found._kind().__name__
    match found:
        case TensorType():
            proto.label, proto.unknown_rank = found.spec.dtype.name, found.shape is None
            proto.shape.extend(-1 if size is None else size for size in found.shape or ())
        case StructType():
            proto.label = next(
                (label for label, kind in _COMPOSITES.items() if kind is found.python_container), ""
            )
            for child, name in zip(proto.children, name_list_with_nones(found), strict=True):
                if name is not None:
                    child.name = name
        case FederatedType():
            proto.label, proto.all_equal = found.placement.value, found.all_equal
        case AbstractType():
            proto.label = found.label
    return proto


def read_type(proto: Any, depth: int = 0) -> Type:
    _check_depth(depth)
    children = [read_type(child, depth + 1) for child in proto.children]
    match proto.kind, children:
        case "TensorType", []:
            shape = None if proto.unknown_rank else [None if size < 0 else size for size in proto.shape]
            return TensorType(tf.as_dtype(proto.label), shape)
        case "StructType", _:
            names = [child.name if child.HasField("name") else None for child in proto.children]
            return struct_type(zip(names, children, strict=True), _COMPOSITES.get(proto.label))
        case "SequenceType", [element]:
            return SequenceType(element)
        case "ClientStatesType", [member]:
            return ClientStatesType(member)
        case "FunctionType", [result]:
            return FunctionType(None, result)
        case "FunctionType", [parameter, result]:
            return FunctionType(parameter, result)
        case "FederatedType", [member]:
            return FederatedType(member, Placement(proto.label), proto.all_equal)
        case "AbstractType", []:
            return AbstractType(proto.label)
    raise FormatError(f"A stored type is malformed: {proto.kind[:40]!r} with {len(children)} parts.")


def _check_depth(depth: int) -> None:
    if depth > MAX_TYPE_DEPTH:
        raise FormatError(f"A stored type may nest {MAX_TYPE_DEPTH} deep at most. Flatten its structs.")
