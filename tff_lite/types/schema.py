"""The protocol buffers that types, computations and values are stored as.

The schema is a table, not generated code, so that it works with whichever protobuf runtime
TensorFlow brings. A field's number is its position: only ever add fields at the end.
"""

import hashlib
from typing import Any

from google.protobuf import descriptor_pb2, descriptor_pool, message, message_factory

FORMAT_VERSION = 1

# "oneof" fields of a message share one oneof, which has the message's name in lower case.
_MESSAGES = {
    "Envelope": ["string format", "uint32 version", "bytes payload", "bytes sha256"],
    "Type": [
        "string kind",
        "optional string name",  # In the struct that holds this type.
        "repeated Type children",
        "string label",  # A dtype, a placement or a type variable.
        "repeated sint64 shape",  # -1 is an unknown size.
        "bool unknown_rank",
        "bool all_equal",
    ],
    "Computation": [
        "Type type",
        "repeated Computation nodes",  # Only in the root. `children` index into it, so nothing nests.
        "repeated uint32 children",
        "oneof Named reference",
        "oneof Selection selection",
        "oneof Named struct",
        "oneof Named call",
        "oneof Named lambda",
        "oneof Named block",
        "oneof Named intrinsic",
        "oneof Named data",
        "oneof bytes literal",
        "oneof Graph tensorflow",
    ],
    "Named": ["string uri", "repeated string names"],
    "Selection": ["uint32 index"],
    "Graph": [
        "bytes graph_def",
        "repeated string parameter",  # The bindings: one tensor name for each leaf.
        "repeated string result",
        "repeated Table tables",
    ],
    "Table": ["string binding", "bytes keys", "bytes values"],
    "Value": ["Type type", "repeated Leaf leaves"],
    "Leaf": ["oneof bytes tensor", "oneof Items sequence", "oneof Items clients", "oneof Items states"],
    "Items": ["uint64 count", "repeated Leaf leaves", "repeated string ids"],
}


def _build_pool() -> descriptor_pool.DescriptorPool:
    file = descriptor_pb2.FileDescriptorProto(name="tff_lite.proto", package="tff_lite", syntax="proto2")
    kinds = descriptor_pb2.FieldDescriptorProto
    for name, declarations in _MESSAGES.items():
        described = file.message_type.add(name=name)
        for number, declaration in enumerate(declarations, start=1):
            *label, kind, field_name = declaration.split()
            field = described.field.add(name=field_name, number=number)
            field.label = kinds.LABEL_REPEATED if label == ["repeated"] else kinds.LABEL_OPTIONAL
            if kind in _MESSAGES:
                field.type, field.type_name = kinds.TYPE_MESSAGE, f".tff_lite.{kind}"
            else:
                field.type = getattr(kinds, f"TYPE_{kind.upper()}")
            if label == ["oneof"]:
                if not described.oneof_decl:
                    described.oneof_decl.add(name=name.lower())
                field.oneof_index = 0
    pool = descriptor_pool.DescriptorPool()
    pool.Add(file)
    return pool


_POOL = _build_pool()


class FormatError(ValueError):
    """Stored bytes are not what they should be."""


def new_message(kind: str, /, **fields: Any) -> Any:
    return message_factory.GetMessageClass(_POOL.FindMessageTypeByName(f"tff_lite.{kind}"))(**fields)


def seal(proto: Any) -> Any:
    """Wraps a message with its kind, the format's version and a checksum."""
    payload = proto.SerializeToString(deterministic=True)
    digest = hashlib.sha256(payload).digest()
    kind = proto.DESCRIPTOR.full_name
    return new_message("Envelope", format=kind, version=FORMAT_VERSION, payload=payload, sha256=digest)


def unseal(sealed: Any, kind: str) -> Any:
    """Returns the message of `kind` inside an envelope, or inside an envelope's bytes."""
    subject = f"This is not a whole tff_lite {kind.lower()}"
    if isinstance(sealed, bytes):
        sealed = _parse("Envelope", sealed, f"{subject}: it is cut short, corrupt or another kind of file.")
    if sealed.format != f"tff_lite.{kind}":
        raise FormatError(f"{subject}: its format is {sealed.format[:40]!r}.")
    if sealed.version > FORMAT_VERSION:
        raise FormatError(
            f"This {kind.lower()} has format version {sealed.version}, and this tff_lite reads up to "
            f"{FORMAT_VERSION}. Upgrade tff_lite."
        )
    if hashlib.sha256(sealed.payload).digest() != sealed.sha256:
        raise FormatError(f"{subject}: its checksum is wrong, so it is cut short or corrupt.")
    return _parse(kind, sealed.payload, f"{subject}: it is malformed or nested too deeply.")


def _parse(kind: str, data: bytes, complaint: str) -> Any:
    try:
        return new_message(kind).FromString(data)
    except message.DecodeError:
        raise FormatError(complaint) from None
