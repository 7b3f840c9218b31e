"""Users' values as executors hold them: flat lists of leaves.

A leaf is an array, a sequence, a table of client states or a function. Where clients differ, it is
a `PerClient` of those; where it is still being computed, a `Deferred`.
"""

import contextlib
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future
from dataclasses import dataclass
from typing import Any

import numpy as np
import tensorflow as tf

from tff_lite import types
from tff_lite.ir import Leaves
from tff_lite.local.graph_sequences import GraphSequence, to_user_dataset
from tff_lite.local.packing import sequence_in_graph
from tff_lite.local.sequences import SequenceChecker, open_sequence
from tff_lite.local.sources import Rows
from tff_lite.types import FederatedType, MismatchError, SequenceType, TensorType, Type
from tff_lite.types.alignment import aligned_copy
from tff_lite.types.values import cast_array, describe


@dataclass(frozen=True)
class PerClient:
    """One leaf of every client: a list, or one array if they stack. `ids` are the clients' own, if known."""

    values: Sequence[Any] | np.ndarray
    ids: Sequence[str | None] | None = None


@dataclass(frozen=True)
class Deferred:
    """One leaf of what a future will give."""

    future: Future[Leaves]
    index: int


def resolve(leaf: Any) -> Any:
    """Waits for a leaf."""
    if isinstance(leaf, Deferred):
        return leaf.future.result()[leaf.index]
    if (
        isinstance(leaf, PerClient)
        and isinstance(leaf.values, list)
        and any(isinstance(value, Deferred) for value in leaf.values)
    ):
        return PerClient(list(map(resolve, leaf.values)), leaf.ids)
    return leaf


def client_leaf(leaf: Any, position: int) -> Any:
    if not isinstance(leaf, PerClient):
        return leaf
    return leaf.values[position, ...] if isinstance(leaf.values, np.ndarray) else leaf.values[position]


def to_leaves(value: Any, found: Type) -> Leaves:
    """Checks a user's value against its type, and takes it apart."""
    return types.flatten_as(value, found, _converter())


def _converter() -> Callable[[Any, Type], Leaves]:
    checkers: dict[int, SequenceChecker] = {}

    def convert(value: Any, found: Type) -> Leaves:
        match found:
            case TensorType():
                return [types.to_array(value, found)]
            case SequenceType():
                if id(found) not in checkers:
                    checkers[id(found)] = SequenceChecker(found)
                return [checkers[id(found)](value)]
            case FederatedType(all_equal=True):
                return types.flatten_as(value, found.member, convert)
            case FederatedType():
                return _per_client(value, found, convert)
            case types.FunctionType():
                raise TypeError(f"A function ({found}) can be passed only inside a federated_computation.")
        if isinstance(value, types.ClientStates) and found.is_assignable_from(value.type_signature):
            return [value]
        raise MismatchError(found, describe(value))

    return convert


def _per_client(value: Any, found: FederatedType, convert: Callable[[Any, Type], Leaves]) -> Leaves:
    member, ids = found.member, None
    if isinstance(value, Mapping) and not _is_one_member(value, member):
        ids, value = list(map(str, value)), list(value.values())
    if not isinstance(value, list | tuple | range) and not (isinstance(value, np.ndarray) and value.ndim):
        raise MismatchError(f"a list with one {member} for each client", describe(value))
    if isinstance(member, TensorType) and member.shape == ():
        with contextlib.suppress(MismatchError):  # The loop below finds the client at fault.
            if (array := cast_array(value, member)).ndim == 1:
                return [PerClient(array, ids)]
    leaves = []  # Flat, as a list kept for each client would keep the garbage collector busy.
    for position, item in enumerate(value):
        try:
            leaves += types.flatten_as(item, member, convert)
        except MismatchError as error:
            error.client = client_label(ids[position] if ids else getattr(item, "client_id", None), position)
            raise
    columns = []
    for index, leaf in enumerate(member.leaf_types):
        column = leaves[index :: len(member.leaf_types)]
        has_own_ids = ids is None and isinstance(leaf, SequenceType)
        columns.append(
            PerClient(column, [getattr(item, "client_id", None) for item in column] if has_own_ids else ids)
        )
    return columns


def _is_one_member(value: Mapping[Any, Any], member: Type) -> bool:
    """Whether a mapping holds one client's fields, rather than clients by id."""
    return (
        isinstance(member, types.StructType)
        and bool(value)
        and value.keys() == set(types.structure.name_list(member))
    )


def client_label(client_id: str | None, position: int) -> str:
    return str(position) if client_id is None else repr(client_id)


def from_leaves(leaves: Leaves, found: Type, client_count: Callable[[], int]) -> Any:
    """Puts a value together for the user: NumPy values and datasets, in their containers."""
    remaining = iter(leaves)

    def build(part: Type) -> Any:
        if not isinstance(part, FederatedType):
            return _to_user(resolve(next(remaining)), part)
        if part.all_equal:
            return types.build_as(part.member, build)
        columns = [
            _column_to_user(resolve(next(remaining)), leaf, client_count()) for leaf in part.leaf_types
        ]
        if not isinstance(part.member, types.StructType):
            return columns[0]
        return [
            types.unflatten_as(part.member, [column[client] for column in columns])
            for client in range(client_count())
        ]

    return types.build_as(found, build)


def _column_to_user(leaf: Any, found: Type, count: int) -> list[Any]:
    if isinstance(leaf, PerClient) and isinstance(leaf.values, np.ndarray):
        return list(leaf.values.copy())
    return [_to_user(client_leaf(leaf, client), found) for client in range(count)]


def _to_user(leaf: Any, found: Type) -> Any:
    if isinstance(leaf, np.ndarray):
        # The leaf may be a graph's constant, an argument or another result, and users write in place.
        return aligned_copy(leaf) if leaf.ndim else leaf[()]
    return to_user_dataset(to_variant(leaf, found), found) if isinstance(found, SequenceType) else leaf


def to_variant(sequence: Any, found: SequenceType) -> tf.Tensor:
    opened = open_sequence(sequence)
    if isinstance(opened, Rows):
        return sequence_in_graph(opened, found).to_variant()
    return GraphSequence.of_dataset(opened, found.element).to_variant()


def from_result(result: Any, found: Type) -> Any:
    """The leaf for one output of a graph."""
    return to_user_dataset(result, found) if isinstance(found, SequenceType) else result


def size_in_bytes(leaf: Any) -> int:
    """The payload of an array; other leaves count for nothing."""
    if not isinstance(leaf, np.ndarray):
        return 0
    return sum(map(len, leaf.flat)) if leaf.dtype.hasobject else leaf.nbytes
