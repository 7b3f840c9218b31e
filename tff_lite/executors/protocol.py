"""The one protocol that every executor in a stack speaks."""

import abc
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

from tff_lite import ir, types
from tff_lite.compiler import Plan
from tff_lite.compiler.staging import ClientPass
from tff_lite.executors.invocation import Invocation, current_invocation
from tff_lite.executors.shards import Folded, Shard
from tff_lite.executors.values import from_leaves, to_leaves
from tff_lite.ir import Leaves
from tff_lite.types import FunctionType, Type, structure
from tff_lite.types.containers import from_container


@dataclass(frozen=True, eq=False)
class ExecutorValue:
    """A value that may still be being computed.

    Attributes:
        identifier: The name by which a tracing or caching executor knows it.
    """

    type_signature: Type
    leaves: Leaves
    invocation: Invocation | None = None
    identifier: Any = None

    def compute(self) -> Any:
        """Waits for the value, and returns it as NumPy values in their containers."""
        return from_leaves(
            self.leaves, self.type_signature, lambda: (self.invocation or Invocation(None, self.leaves)).count
        )


class Executor(abc.ABC):
    """Only calls need work, so an executor need only say how it makes one."""

    def create_value(self, value: Any, type_signature: Any = None) -> ExecutorValue:
        """Takes data, a computation's IR or a compiled plan."""
        if isinstance(value, ir.Node | Plan):
            return ExecutorValue((value.source if isinstance(value, Plan) else value).type_signature, [value])
        found = types.infer_type(value) if type_signature is None else types.to_type(type_signature)
        return ExecutorValue(found, to_leaves(value, found))

    def create_struct(self, elements: Iterable[ExecutorValue] | Any) -> ExecutorValue:
        fields = structure.to_elements(from_container(elements))
        found = types.struct_type((name, value.type_signature) for name, value in fields)
        return ExecutorValue(found, [leaf for _, value in fields for leaf in value.leaves])

    def create_selection(self, source: ExecutorValue, index: int) -> ExecutorValue:
        field = ir.Selection(ir.Reference("source", source.type_signature), index=index).type_signature
        return ExecutorValue(
            field, ir.split_fields(source.type_signature, source.leaves)[index], source.invocation
        )

    def create_call(self, function: ExecutorValue, argument: ExecutorValue | None = None) -> ExecutorValue:
        signature = function.type_signature
        given, leaves = (None, []) if argument is None else (argument.type_signature, argument.leaves)
        if not isinstance(signature, FunctionType) or not signature.takes(given):
            raise types.TypeNotAssignableError(f"{signature} cannot be called with {given}.")
        with (current_invocation() or Invocation(given, leaves)).active() as invocation:
            return ExecutorValue(signature.result, self.call(function.leaves[0], leaves), invocation)

    def describe(self) -> str:
        """Where it runs, in one line for people."""
        return "the calling thread"

    @abc.abstractmethod
    def call(self, function: Any, leaves: Leaves) -> Leaves:
        """`create_call` without the checks, for the executor above this one."""


class Workers(Executor):
    """The executors below the federating one, which know nothing of placements.

    They call a compiled computation on its argument's leaves, and a `Routine` on its parameters
    followed by its `fed` captures.
    """

    @abc.abstractmethod
    def fold(
        self, plan: Plan, client_pass: ClientPass, shared: Leaves, zero: Leaves, shards: Sequence[Shard]
    ) -> Folded:
        """Folds each shard from `zero`, and merges the results in the tree of `shards.merge_tree`.

        `shared` holds the leaves of `client_pass.fed`.
        """
