"""Remembers the results of calls that cannot come out differently."""

import dataclasses
import hashlib
import itertools
import threading
from collections import OrderedDict
from collections.abc import Callable, Hashable
from typing import Any

import numpy as np

from tff_lite import ir
from tff_lite.compiler import Plan
from tff_lite.executors.protocol import Executor, ExecutorValue
from tff_lite.executors.values import PerClient, resolve
from tff_lite.ir import Leaves
from tff_lite.ir.traversal import may_be_random
from tff_lite.types import structure
from tff_lite.types.containers import from_container


class CachingExecutor(Executor):
    """Keeps the `capacity` values that were last asked for.

    Arrays are known by their content. A dataset, or a function that may draw random numbers, has no
    identifier, and nothing that is made from one is cached.
    """

    def __init__(self, target: Executor, capacity: int = 256) -> None:
        self._target, self._capacity = target, capacity
        self._values: OrderedDict[Hashable, ExecutorValue] = OrderedDict()
        self._numbers = itertools.count(1)
        self._lock = threading.Lock()

    def create_value(self, value: Any, type_signature: Any = None) -> ExecutorValue:
        created = self._target.create_value(value, type_signature)
        keys = tuple(map(_key, created.leaves))
        return (
            created if None in keys else self._cached((created.type_signature, keys), lambda: created, None)
        )

    def create_struct(self, elements: Any) -> ExecutorValue:
        struct = from_container(elements)
        name = str(structure.map_structure(lambda value: value.identifier, struct))
        return self._derived(name, list(struct), lambda: self._target.create_struct(struct))

    def create_selection(self, source: ExecutorValue, index: int) -> ExecutorValue:
        return self._derived(
            f"{source.identifier}[{index}]", [source], lambda: self._target.create_selection(source, index)
        )

    def create_call(self, function: ExecutorValue, argument: ExecutorValue | None = None) -> ExecutorValue:
        name = f"{function.identifier}({argument.identifier if argument else ''})"
        return self._derived(
            name, [function, *filter(None, [argument])], lambda: self._target.create_call(function, argument)
        )

    def call(self, function: Any, leaves: Leaves) -> Leaves:
        return self._target.call(function, leaves)

    def _derived(
        self, name: str, parts: list[ExecutorValue], create: Callable[[], ExecutorValue]
    ) -> ExecutorValue:
        return self._cached(name, create, name) if all(part.identifier for part in parts) else create()

    def _cached(self, key: Hashable, create: Callable[[], ExecutorValue], name: str | None) -> ExecutorValue:
        with self._lock:
            value = self._values.get(key)
        if value is None:
            value = create()
            leaves = [_frozen(resolve(leaf)) for leaf in value.leaves]
            value = dataclasses.replace(value, leaves=leaves, identifier=name or str(next(self._numbers)))
        with self._lock:
            self._values[key] = value
            self._values.move_to_end(key)
            if len(self._values) > self._capacity:
                self._values.popitem(last=False)
        return value


def _key(leaf: Any) -> Hashable:
    match leaf:
        case np.ndarray() | np.generic():
            return leaf.shape, tuple(leaf.flat) if leaf.dtype.hasobject else hashlib.sha256(
                leaf.tobytes()
            ).digest()
        case PerClient():
            keys = tuple(map(_key, [leaf.values] if isinstance(leaf.values, np.ndarray) else leaf.values))
            return None if None in keys else (keys, tuple(leaf.ids or ()))
        case ir.Node() | Plan():
            return None if may_be_random(leaf.source if isinstance(leaf, Plan) else leaf) else leaf
    return None


def _frozen(leaf: Any) -> Any:
    """A read-only copy, which neither the caller's argument nor their result can change."""
    if isinstance(leaf, PerClient):
        return PerClient(
            _frozen(leaf.values) if isinstance(leaf.values, np.ndarray) else list(map(_frozen, leaf.values)),
            leaf.ids,
        )
    if isinstance(leaf, np.ndarray):
        leaf = leaf.copy()
        leaf.flags.writeable = False
    return leaf
