"""Normalises a computation by running it on variables instead of values.

Calls, structs, selections and zips happen now and leave no trace. Each call of a graph becomes
exactly one step, so a random draw is never duplicated or merged with another.
"""

import contextlib
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Any

import tensorflow as tf

from tff_lite import ir, types
from tff_lite.compiler import steps
from tff_lite.compiler.steps import Routine, Step, Var, live_steps, new_vars
from tff_lite.ir import Leaves, intrinsics
from tff_lite.local.operators import leafwise
from tff_lite.types import FunctionType, Type


def normalize(function: ir.Node, keep: Collection[intrinsics.IntrinsicDef] = ()) -> Routine:
    """Takes a function whose operators are reduced, but for those in `keep`, which become `Transfer`s."""
    signature = function.type_signature
    assert isinstance(signature, FunctionType)
    if types.contains(types.StructType(signature.children()), lambda part: isinstance(part, FunctionType)):
        raise TypeError(f"{signature} takes or returns a function, so only another computation can call it.")
    recorder = _Recorder(keep)
    evaluator = ir.Evaluator(
        lambda literal: Var(literal.type_signature, constant=literal.value), recorder.call
    )
    parameters = [] if signature.parameter is None else placed_vars(signature.parameter)
    return recorder.routine(parameters, lambda leaves: evaluator.evaluate(function, {})[0](leaves))


def placed_vars(found: Type) -> list[Var]:
    if isinstance(found, types.StructType):
        return [var for field in found for var in placed_vars(field)]
    return new_vars(found, isinstance(found, types.FederatedType) and not found.all_equal)


class _Recorder:
    def __init__(self, keep: Collection[intrinsics.IntrinsicDef]) -> None:
        self._keep = keep
        self._steps: list[Step] = []
        self._at_clients = False
        self._mask: Var | None = None

    @contextlib.contextmanager
    def _with(self, **changes: Any) -> Iterator[None]:
        before = {name: getattr(self, name) for name in changes}
        vars(self).update(changes)
        yield
        vars(self).update(before)

    def routine(self, parameters: Sequence[Var], function: Callable[[Leaves], Leaves]) -> Routine:
        with self._with(_steps=[], _at_clients=False):
            results = function(list(parameters))
            return Routine(parameters, live_steps(self._steps, results), results)

    def _add(self, step: Step) -> Leaves:
        self._steps.append(step)
        return list(step.outputs)

    def call(self, node: Any, leaves: Leaves) -> Leaves:
        signature, here = node.type_signature, self._at_clients
        result = signature.result
        if isinstance(node, ir.CompiledComputation):
            return self._add(steps.CallGraph(leaves, new_vars(result, here), here, node.graph))
        if node.definition in self._keep:
            if self._mask is not None and node.definition in intrinsics.SECURE_SUMS:
                value, bound = ir.intrinsic_arguments(node, leaves)
                leaves = self._at_each_client(_or_zero, value, self._mask) + bound
            return self._add(steps.Transfer(leaves, new_vars(result), node))
        if node.definition in intrinsics.RELABELLING:
            return leaves
        match node.definition, ir.intrinsic_arguments(node, leaves):
            case intrinsics.MAP | intrinsics.EVAL_AT_CLIENTS, [[function], *_]:
                with self._with(_at_clients=True):
                    return function(leaves[1:])
            case intrinsics.APPLY | intrinsics.MAP_ALL_EQUAL | intrinsics.EVAL_AT_SERVER, [[function], *_]:
                return function(leaves[1:])
            case intrinsics.AGGREGATE, [value, zero, [accumulate], [merge], [report]]:
                values, start, step = signature.parameter.children()[:3]
                partial = intrinsics.accumulator_type(start, values.member, step, "accumulate")
                parts = (
                    Routine([], [], zero),
                    self.routine(new_vars(partial), lambda so_far: accumulate(so_far + value)),
                    self.routine(new_vars(partial) + new_vars(partial), merge),
                )
                return report(self._add(steps.Aggregate(value, new_vars(partial), self._mask, *parts)))
            case intrinsics.SEQUENCE_REDUCE, [sequence, zero, [op]]:
                body = self.routine(new_vars(result) + new_vars(signature.parameter[0].element), op)
                return self._add(steps.ReduceSequence(sequence + zero, new_vars(result, here), here, body))
            case intrinsics.SEQUENCE_MAP, [[function], sequence]:
                body = self.routine(new_vars(signature.parameter[1].element), function)
                return self._add(steps.MapSequence(sequence, new_vars(result, here), here, body))
            case intrinsics.AMONG, [[keep], [function]]:
                if self._mask is not None:
                    [keep] = self._at_each_client(tf.logical_and, [keep], self._mask)
                with self._with(_mask=keep):
                    return function([])
            case intrinsics.STACK, [value]:
                return self._add(steps.Stack(value, new_vars(result), self._mask))
            case intrinsics.STORE, [[table], value]:
                return self._add(steps.Store(value, new_vars(result), self._mask, table))
            case intrinsics.LOAD, _:
                return self._add(steps.Load(leaves, new_vars(result, at_clients=True)))
            case intrinsics.CLIENT_IDS, _:
                return self._add(steps.ClientIds([], new_vars(result, at_clients=True)))
        raise ValueError(
            f"{node.uri} must be reduced, or split at, before this computation can be rearranged."
        )

    def _at_each_client(self, op: Callable[..., Any], leaves: Sequence[Var], flag: Var) -> Leaves:
        with self._with(_at_clients=True):
            return [self.call(leafwise(op, leaf.type, flag.type), [leaf, flag])[0] for leaf in leaves]


def _or_zero(value: tf.Tensor, keep: tf.Tensor) -> tf.Tensor:
    return value * tf.cast(keep, value.dtype)
