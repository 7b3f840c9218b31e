"""Values as versioned protocol buffers. Python containers are not stored."""

from typing import Any

import tensorflow as tf

from tff_lite import types
from tff_lite.executors.invocation import Invocation
from tff_lite.executors.values import PerClient, client_leaf, from_leaves, to_leaves
from tff_lite.ir.serialization import read_array, write_array
from tff_lite.local.sequences import Listed, iterate
from tff_lite.types import ClientStates, ClientStatesType, SequenceType, Type
from tff_lite.types.schema import new_message, seal, unseal
from tff_lite.types.serialization import read_type, write_type


def serialize_value(value: Any, type_signature: Any = None) -> tuple[Any, Type]:
    """Returns a message of at most 2 GB, and the value's type. A dataset is stored as its elements."""
    found = types.infer_type(value) if type_signature is None else types.to_type(type_signature)
    proto = new_message("Value")
    write_type(found, proto.type)
    for leaf, leaf_type in zip(to_leaves(value, found), found.leaf_types, strict=True):
        _write_leaf(leaf, leaf_type, proto.leaves.add())
    return seal(proto), found


def deserialize_value(sealed: Any, type_hint: Any = None) -> tuple[Any, Type]:
    """Takes what `serialize_value` returned, or its bytes. `type_hint` must fit, and supplies containers."""
    proto = unseal(sealed, "Value")
    found = read_type(proto.type)
    if type_hint is not None:
        types.to_type(type_hint).check_assignable_from(found)
        found = types.to_type(type_hint)
    leaves = [_read_leaf(*pair) for pair in zip(proto.leaves, found.leaf_types, strict=True)]
    return from_leaves(leaves, found, lambda: Invocation(found, leaves).count), found


def _write_leaf(leaf: Any, found: Type, proto: Any) -> None:
    if isinstance(leaf, PerClient):
        proto.clients.count = len(leaf.values)
        for position in range(len(leaf.values)):
            _write_leaf(client_leaf(leaf, position), found, proto.clients.leaves.add())
    elif isinstance(found, ClientStatesType):
        proto.states.ids.extend(leaf.rows)
        _write_rows(leaf.rows.values(), proto.states)
    elif isinstance(found, SequenceType):
        if isinstance(leaf, tf.data.Dataset) and leaf.cardinality() == tf.data.INFINITE_CARDINALITY:
            raise ValueError("An endless dataset cannot be serialized. Cut it short with take().")
        _write_rows(iterate(leaf, found.element), proto.sequence)
    else:
        proto.tensor = write_array(leaf)


def _write_rows(rows: Any, items: Any) -> None:
    items.count = 0
    for row in rows:
        items.count += 1
        for array in row:
            items.leaves.add(tensor=write_array(array))


def _read_leaf(proto: Any, found: Type) -> Any:
    if proto.HasField("clients"):
        return PerClient([_read_leaf(leaf, found) for leaf in proto.clients.leaves])
    if isinstance(found, ClientStatesType):
        return ClientStates(
            found, dict(zip(proto.states.ids, _read_rows(proto.states, found.member), strict=True))
        )
    if isinstance(found, SequenceType):
        return Listed(found.element, _read_rows(proto.sequence, found.element))
    return types.to_array(read_array(proto.tensor), found)  # type: ignore[arg-type]


def _read_rows(items: Any, row: Type) -> list[list[Any]]:
    leaves = iter(items.leaves)
    return [[_read_leaf(next(leaves), found) for found in row.leaf_types] for _ in range(items.count)]
