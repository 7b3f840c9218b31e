"""The federated operators, for use inside a `federated_computation`.

Wherever one placed value is expected, a container of values that share that placement will do.
"""

import functools
from collections.abc import Callable
from typing import Any, ParamSpec

from tff_lite import ir, types
from tff_lite.frontend.computations import Computation
from tff_lite.frontend.decorators import trace_federated
from tff_lite.frontend.values import Value, apply, map_member, pointing_at_user, to_value, zipped
from tff_lite.ir import intrinsics
from tff_lite.ir.intrinsics import IntrinsicDef
from tff_lite.ir.requirements import member_at, require_sequence
from tff_lite.types import CLIENTS, SERVER, FederatedType, Placement, PlacementError, StructType, Type

Arguments = ParamSpec("Arguments")


def _operator(fn: Callable[Arguments, Value]) -> Callable[Arguments, Value]:
    @functools.wraps(fn)
    def located(*args: Arguments.args, **kwargs: Arguments.kwargs) -> Value:
        with pointing_at_user(fn.__name__):
            return fn(*args, **kwargs)

    return located


def _placed(value: Any, otherwise: Placement = CLIENTS) -> Value:
    return zipped(to_value(value), otherwise)


def _function(fn: Any, argument: str, *operands: Type) -> Value:
    if isinstance(fn, Computation):
        return Value(
            fn.specialized(StructType(operands) if len(operands) > 1 else next(iter(operands), None)).node
        )
    if not isinstance(fn, Value):
        raise TypeError(
            f"`{argument}` must be a computation, but got {fn!r}. Decorate it with @tff.tf_computation."
        )
    return fn


def _parameter_of(fn: Any) -> Any:
    return getattr(getattr(fn, "type_signature", None), "parameter", None)


def _start(zero: Any, step: Any) -> Value:
    """Converts `zero`, taking the dtypes of constants from `step` if it has types."""
    parameter = _parameter_of(step)
    return to_value(zero, parameter[0] if isinstance(parameter, StructType) and parameter else None)


def _by_placement(placement: Placement, at_clients: IntrinsicDef, at_server: IntrinsicDef) -> IntrinsicDef:
    if not isinstance(placement, Placement):
        raise TypeError(f"`placement` must be tff.CLIENTS or tff.SERVER, but got {placement!r}.")
    return at_clients if placement is CLIENTS else at_server


@_operator
def federated_broadcast(value: Any) -> Value:
    """Sends a value at the server to every client."""
    return apply(intrinsics.BROADCAST, _placed(value, SERVER))


@_operator
def federated_value(value: Any, placement: Placement) -> Value:
    """Places a constant, or any other unplaced value."""
    return apply(
        _by_placement(placement, intrinsics.VALUE_AT_CLIENTS, intrinsics.VALUE_AT_SERVER), to_value(value)
    )


@_operator
def federated_eval(fn: Any, placement: Placement) -> Value:
    """Calls a computation of no arguments at the server, or at each client."""
    return apply(
        _by_placement(placement, intrinsics.EVAL_AT_CLIENTS, intrinsics.EVAL_AT_SERVER), _function(fn, "fn")
    )


@_operator
def federated_zip(value: Any) -> Value:
    """Turns a nest of values that share a placement into one nest at that placement."""
    result = _placed(value, SERVER)
    if not isinstance(result.type_signature, FederatedType):
        raise PlacementError(
            f"`value` must hold placed values, but its type is {result.type_signature}. Use federated_value."
        )
    return result


@_operator
def federated_map(fn: Any, arg: Any) -> Value:
    """Applies a computation where `arg` is: at the server, or at each client."""
    value = zipped(to_value(arg, _parameter_of(fn)), SERVER)
    found = value.type_signature
    if not isinstance(found, FederatedType):
        raise PlacementError(f"`arg` must be placed, but its type is {found}. Call the computation directly.")
    return map_member(_function(fn, "fn", found.member).node, value)


@_operator
def federated_aggregate(value: Any, zero: Any, accumulate: Any, merge: Any, report: Any) -> Value:
    """Folds the clients' values with `accumulate`, and gives `report` of the result at the server.

    Shards of the cohort are folded apart, each from `zero`, and joined with `merge`. So `zero` must
    be neutral and `merge` associative; clients keep their order.
    """
    value, zero = _placed(value), _start(zero, accumulate)
    member = member_at(CLIENTS, value.type_signature, "value")
    accumulate = _function(accumulate, "accumulate", zero.type_signature, member)
    partial = intrinsics.accumulator_type(
        zero.type_signature, member, accumulate.type_signature, "accumulate"
    )
    return apply(
        intrinsics.AGGREGATE,
        value,
        zero,
        accumulate,
        _function(merge, "merge", partial, partial),
        _function(report, "report", partial),
    )


@_operator
def federated_sum(value: Any) -> Value:
    """The sum of the clients' values, at the server."""
    return apply(intrinsics.SUM, _placed(value))


@_operator
def federated_mean(value: Any, weight: Any = None) -> Value:
    """The mean of the clients' floating-point values, at the server; NaN if the weights add to 0."""
    if weight is None:
        return apply(intrinsics.MEAN, _placed(value))
    return apply(intrinsics.WEIGHTED_MEAN, _placed(value), _placed(weight))


@_operator
def federated_min(value: Any) -> Value:
    """The least of the clients' values, number by number."""
    return apply(intrinsics.MIN, _placed(value))


@_operator
def federated_max(value: Any) -> Value:
    """The greatest of the clients' values, number by number."""
    return apply(intrinsics.MAX, _placed(value))


@_operator
def federated_stack(value: Any) -> Value:
    """Every client's value at the server, along a new first axis. Memory grows with the cohort."""
    return apply(intrinsics.STACK, _placed(value))


@_operator
def federated_secure_sum(value: Any, max_input: Any) -> Value:
    """Sums integers from 0 to `max_input`. Others, and overflow, are errors. No cryptography is run."""
    return apply(intrinsics.SECURE_SUM, _placed(value), to_value(max_input))


@_operator
def federated_secure_sum_bitwidth(value: Any, bitwidth: Any) -> Value:
    """`federated_secure_sum` with a `max_input` of `2**bitwidth - 1`, for bitwidths from 1 to 62."""
    return apply(intrinsics.SECURE_SUM_BITWIDTH, _placed(value), to_value(bitwidth))


@_operator
def federated_secure_modular_sum(value: Any, modulus: Any) -> Value:
    """The sum of any integers, wrapped into 0 to `modulus - 1`. No cryptography is run."""
    return apply(intrinsics.SECURE_MODULAR_SUM, _placed(value), to_value(modulus))


def _select(
    definition: IntrinsicDef, client_keys: Any, max_key: Any, server_val: Any, select_fn: Any
) -> Value:
    table = _placed(server_val, SERVER)
    select_fn = _function(
        select_fn,
        "select_fn",
        member_at(SERVER, table.type_signature, "server_val"),
        types.TensorType("int32"),
    )
    return apply(definition, to_value(client_keys), to_value(max_key), table, select_fn)


@_operator
def federated_select(client_keys: Any, max_key: Any, server_val: Any, select_fn: Any) -> Value:
    """Gives each client the sequence of `select_fn(server_val, key)` for its keys, all below `max_key`."""
    return _select(intrinsics.SELECT, client_keys, max_key, server_val, select_fn)


@_operator
def federated_secure_select(client_keys: Any, max_key: Any, server_val: Any, select_fn: Any) -> Value:
    """`federated_select`, marked as one that hides the keys from the server. No cryptography is run."""
    return _select(intrinsics.SECURE_SELECT, client_keys, max_key, server_val, select_fn)


@_operator
def federated_among(keep: Any, computation: Callable[..., Any], *args: Any) -> Value:
    """Calls `computation(*args)` so that it aggregates and stores only clients where `keep` is true.

    Its maps still run at every client.
    """
    return apply(
        intrinsics.AMONG,
        to_value(keep),
        Value(trace_federated(lambda: computation(*args), None, "computation")),
    )


@_operator
def federated_client_ids() -> Value:
    """Each client's id as a string, or its position in the cohort if its data has none."""
    return apply(intrinsics.CLIENT_IDS)


@_operator
def federated_client_states(member_type: Any) -> Value:
    """An empty table, at the server, for one value of `member_type` for each client id."""
    found = types.ClientStatesType(member_type)
    return federated_value(Value(ir.Literal(types.ClientStates(found), found)), SERVER)


@_operator
def federated_load(table: Any, default: Any) -> Value:
    """Each client's entry in `table`, or `default`, which is at the server, if it has none yet."""
    return apply(intrinsics.LOAD, to_value(table), _placed(default, SERVER))


@_operator
def federated_store(table: Any, value: Any) -> Value:
    """A new table with these clients' entries replaced. The others' stay."""
    return apply(intrinsics.STORE, to_value(table), _placed(value))


def _on_sequence(value: Any, argument: str, local: Callable[[Value, Type], Value]) -> Value:
    """Applies `local(sequence, element type)` to a plain sequence, or where a placed one is."""
    value = to_value(value)
    sequence = types.without_placements(value.type_signature)
    element = require_sequence(sequence, argument)
    if not isinstance(value.type_signature, FederatedType):
        return local(value, element)
    return map_member(trace_federated(lambda member: local(member, element), sequence, argument), value)


@_operator
def sequence_map(fn: Any, arg: Any) -> Value:
    """Applies a computation to each element of a sequence, which may be placed."""
    return _on_sequence(
        arg,
        "arg",
        lambda sequence, element: apply(intrinsics.SEQUENCE_MAP, _function(fn, "fn", element), sequence),
    )


@_operator
def sequence_reduce(value: Any, zero: Any, op: Any) -> Value:
    """Folds `op(so_far, element)` over a sequence, which may be placed. `zero` may be placed with it."""
    value, start = to_value(value), zipped(_start(zero, op))
    if types.has_placement(start.type_signature):
        pair = _placed((value, start))
        local = trace_federated(
            lambda both: sequence_reduce(both[0], both[1], op),
            types.without_placements(pair.type_signature),
            "op",
        )
        return map_member(local, pair)

    def reduce(sequence: Value, element: Type) -> Value:
        return apply(
            intrinsics.SEQUENCE_REDUCE, sequence, start, _function(op, "op", start.type_signature, element)
        )

    return _on_sequence(value, "value", reduce)


@_operator
def sequence_sum(value: Any) -> Value:
    """The sum of the elements of a sequence, which may be placed."""
    return _on_sequence(value, "value", lambda sequence, _: apply(intrinsics.SEQUENCE_SUM, sequence))
