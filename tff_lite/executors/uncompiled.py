"""Runs operators without the compiler: the debug mode, and the oracle that the compiler is tested against."""

import contextvars
from collections.abc import Sequence
from typing import Any

from tff_lite import ir
from tff_lite.executors import gathering
from tff_lite.executors.invocation import Invocation, blame
from tff_lite.executors.values import PerClient, client_leaf, resolve
from tff_lite.ir import Leaves, intrinsics
from tff_lite.local.sequences import Listed, iterate
from tff_lite.types import Type

_among: contextvars.ContextVar[Sequence[int] | None] = contextvars.ContextVar("among", default=None)


def run_operator(operator: ir.Intrinsic, leaves: Leaves, cohort: Invocation) -> Leaves:
    """The plainest reading of each basic operator: one client, and one element, at a time."""
    if operator.definition in intrinsics.RELABELLING:
        return leaves
    signature: Any = operator.type_signature
    result: Type = signature.result

    def taking_part() -> Sequence[int]:
        chosen = _among.get()
        return range(cohort.count) if chosen is None else chosen

    def at_client(position: int, function: ir.Function, arguments: Leaves) -> Leaves:
        try:
            return list(map(resolve, function([client_leaf(leaf, position) for leaf in arguments])))
        except Exception as error:
            raise blame(error, cohort.own_ids[position], position) from error

    leaves = list(map(resolve, leaves))
    match operator.definition, ir.intrinsic_arguments(operator, leaves):
        case intrinsics.MAP | intrinsics.EVAL_AT_CLIENTS, [[function], *_]:
            clients = [at_client(position, function, leaves[1:]) for position in range(cohort.count)]
            return [
                PerClient([client[index] for client in clients]) for index in range(len(result.leaf_types))
            ]
        case intrinsics.APPLY | intrinsics.MAP_ALL_EQUAL | intrinsics.EVAL_AT_SERVER, [[function], *_]:
            return function(leaves[1:])
        case intrinsics.AGGREGATE, [value, partial, [accumulate], _, [report]]:
            for position in taking_part():
                partial = at_client(position, accumulate, partial + value)
            return report(partial)
        case intrinsics.SEQUENCE_REDUCE, [[sequence], state, [op]]:
            for element in iterate(sequence, signature.parameter[0].element):
                state = list(map(resolve, op(state + element)))
            return state
        case intrinsics.SEQUENCE_MAP, [[function], [sequence]]:
            elements = iterate(sequence, signature.parameter[1].element)
            return [
                Listed(
                    signature.result.element, [list(map(resolve, function(element))) for element in elements]
                )
            ]
        case intrinsics.AMONG, [[keep], [function]]:
            restricted = contextvars.copy_context()
            restricted.run(_among.set, gathering.true_at(keep, taking_part()))
            return restricted.run(function, [])
        case intrinsics.STACK, [value]:
            return gathering.stack(value, result.leaf_types, taking_part())
        case intrinsics.STORE, [[table], value]:
            return gathering.store(table, value, taking_part(), cohort)
        case intrinsics.LOAD, _:
            return gathering.load(leaves, cohort)
        case intrinsics.CLIENT_IDS, _:
            return gathering.client_ids(cohort)
    raise ValueError(f"{operator.uri} must be reduced before it can run.")
