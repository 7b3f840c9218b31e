"""Rewrites derived operators in terms of a few basic ones, above all `federated_aggregate`."""

import functools
import math
from collections.abc import Callable, Collection, Mapping
from typing import Any

import numpy as np
import tensorflow as tf

from tff_lite import ir, types
from tff_lite.compiler import secure_sums
from tff_lite.ir import Node, call_intrinsic, intrinsics, make_lambda
from tff_lite.ir.intrinsics import IntrinsicDef
from tff_lite.ir.traversal import called_intrinsics
from tff_lite.local import operators
from tff_lite.local.operators import leafwise
from tff_lite.local.tracing import trace
from tff_lite.types import Type

Body = Callable[..., Node]


def _member(value: Node) -> Type:
    return value.type_signature.children()[0]


def _call(function: Node, *arguments: Node) -> Node:
    return ir.Call(function, ir.Struct(arguments) if len(arguments) > 1 else arguments[0])


def _map(function: Node, *values: Node) -> Node:
    """Applies `function` to values that share a placement."""
    at_server = getattr(values[0].type_signature, "placement", None) is types.SERVER
    zip_, map_ = (
        (intrinsics.ZIP_AT_SERVER, intrinsics.APPLY)
        if at_server
        else (intrinsics.ZIP_AT_CLIENTS, intrinsics.MAP)
    )
    return call_intrinsic(
        map_, function, call_intrinsic(zip_, ir.Struct(values)) if len(values) > 1 else values[0]
    )


def _arithmetic(op: Callable[..., Any], left: Node, right: Node) -> Node:
    return _call(leafwise(op, left.type_signature, right.type_signature), left, right)


def _fold(op: Callable[..., Any], start: Callable[[tf.DType], Any], value: Node) -> Node:
    member = _member(value)
    combine = leafwise(op, member, member)
    report = make_lambda(member, lambda total: total)
    return call_intrinsic(
        intrinsics.AGGREGATE, value, operators.filled(member, start), combine, combine, report
    )


def _ratio(total: Node, denominator: Node) -> Node:
    return _map(leafwise(operators.divide, _member(total), _member(denominator)), total, denominator)


def _mean(value: Node) -> Node:
    ones = call_intrinsic(intrinsics.VALUE_AT_CLIENTS, ir.Literal(1, np.int32))
    return _ratio(call_intrinsic(intrinsics.SUM, value), call_intrinsic(intrinsics.SUM, ones))


def _weighted_mean(value: Node, weight: Node) -> Node:
    products = _map(leafwise(operators.multiply, _member(value), _member(weight)), value, weight)
    if types.is_structure_of_integers(weight.type_signature):  # Counts of examples can overflow int32.
        weight = _map(leafwise(_widen, _member(weight)), weight)
    return _ratio(call_intrinsic(intrinsics.SUM, products), call_intrinsic(intrinsics.SUM, weight))


def _widen(count: tf.Tensor) -> tf.Tensor:
    return tf.cast(count, tf.int64)


def _sequence_sum(value: Node) -> Node:
    element = _member(value)
    return call_intrinsic(
        intrinsics.SEQUENCE_REDUCE, value, operators.zeros(element), leafwise(tf.add, element, element)
    )


def _keys_in_range(argument: Any) -> tf.data.Dataset:
    keys, max_key = argument
    in_range = tf.reduce_all((keys >= 0) & (keys < max_key))
    with tf.control_dependencies(
        [tf.Assert(in_range, ["Keys must be from 0 to below", max_key, "but are", keys])]
    ):
        return tf.data.Dataset.from_tensor_slices(tf.identity(keys))


def _select(client_keys: Node, max_key: Node, server_val: Node, select_fn: Node) -> Node:
    parts = (
        client_keys,
        call_intrinsic(intrinsics.BROADCAST, max_key),
        call_intrinsic(intrinsics.BROADCAST, server_val),
    )
    members = types.StructType(list(map(_member, parts)))
    checked = ir.CompiledComputation(
        trace(_keys_in_range, types.StructType(list(members)[:2]), "keys_in_range")
    )

    def at_client(argument: Node) -> Node:
        keys, limit, table = ir.select_all(argument)
        pick = make_lambda(types.TensorType(np.int32), lambda key: _call(select_fn, table, key))
        return call_intrinsic(intrinsics.SEQUENCE_MAP, pick, _call(checked, keys, limit))

    return _map(make_lambda(members, at_client), *parts)


def _secure_sum(to_limbs: Callable[..., Any], to_total: Callable[..., Any], value: Node, bound: Node) -> Node:
    member = _member(value)
    bounds = ir.Struct(_spread(bound, member))

    def split(argument: Any) -> Any:
        return tuple(map(to_limbs, types.leaves_of(argument[0], member), argument[1]))

    def join(argument: Any) -> Any:
        dtypes = [leaf.spec.dtype for leaf in member.leaf_types]  # type: ignore[attr-defined]
        return types.unflatten_as(member, map(to_total, *argument, dtypes))

    def with_bounds(fn: Callable[..., Any], placed: Node) -> Node:
        graph = trace(fn, types.StructType([_member(placed), bounds.type_signature]), fn.__name__)
        return _map(
            make_lambda(_member(placed), lambda part: _call(ir.CompiledComputation(graph), part, bounds)),
            placed,
        )

    return with_bounds(join, call_intrinsic(intrinsics.SUM, with_bounds(split, value)))


def _spread(bound: Node, value: Type) -> list[Node]:
    """One bound for each leaf of `value`."""
    if not isinstance(bound.type_signature, types.StructType):
        return [bound] * len(value.leaf_types)
    return [
        leaf for pair in zip(ir.select_all(bound), value.children(), strict=True) for leaf in _spread(*pair)
    ]


_BODIES: dict[IntrinsicDef, Body] = {
    intrinsics.MEAN: _mean,
    intrinsics.WEIGHTED_MEAN: _weighted_mean,
    intrinsics.SUM: functools.partial(_fold, tf.add, lambda _: 0),
    intrinsics.MIN: functools.partial(
        _fold, tf.minimum, lambda dtype: dtype.max if dtype.is_integer else math.inf
    ),
    intrinsics.MAX: functools.partial(
        _fold, tf.maximum, lambda dtype: dtype.min if dtype.is_integer else -math.inf
    ),
    intrinsics.SELECT: _select,
    intrinsics.SEQUENCE_SUM: _sequence_sum,
    intrinsics.PLUS: functools.partial(_arithmetic, tf.add),
    intrinsics.MINUS: functools.partial(_arithmetic, tf.subtract),
    intrinsics.MULTIPLY: functools.partial(_arithmetic, operators.multiply),
    intrinsics.DIVIDE: functools.partial(_arithmetic, operators.divide),
}
_SECURE_BODIES: dict[IntrinsicDef, Body] = {
    intrinsics.SECURE_SUM: functools.partial(
        _secure_sum, secure_sums.bounded_limbs, secure_sums.bounded_total
    ),
    intrinsics.SECURE_SUM_BITWIDTH: functools.partial(
        _secure_sum, secure_sums.bitwidth_limbs, secure_sums.bounded_total
    ),
    intrinsics.SECURE_MODULAR_SUM: functools.partial(
        _secure_sum, secure_sums.residue_limbs, secure_sums.modular_total
    ),
    intrinsics.SECURE_SELECT: _select,
}


def _replace(tree: Node, bodies: Mapping[IntrinsicDef, Body]) -> Node:
    @functools.cache
    def expand(definition: IntrinsicDef, parameter: Type) -> Node:
        body = bodies[definition]
        unpack = ir.select_all if definition.arity > 1 else lambda argument: [argument]
        return _replace(make_lambda(parameter, lambda argument: body(*unpack(argument))), bodies)

    def rule(node: Node) -> Node | None:
        if not isinstance(node, ir.Intrinsic):
            return None
        if node.definition in bodies:
            return expand(node.definition, _member(node))
        return operators.zeros(node.type_signature) if node.uri == intrinsics.ZERO_URI else None

    return ir.rewrite(tree, rule)


def replace_intrinsics_with_bodies(tree: Node) -> tuple[Node, bool]:
    """Reduces all but the secure operators. Returns the result and whether anything changed."""
    reduced = _replace(tree, _BODIES)
    return reduced, reduced is not tree


def replace_secure_intrinsics_with_insecure_bodies(tree: Node) -> tuple[Node, bool]:
    """Replaces the secure operators with plain ones that do the same arithmetic."""
    reduced = _replace(tree, _SECURE_BODIES)
    return reduced, reduced is not tree


def reduce_all(tree: Node, keep: Collection[IntrinsicDef] = ()) -> Node:
    return _replace(
        tree, {name: body for name, body in (_BODIES | _SECURE_BODIES).items() if name not in keep}
    )


def check_contains_only_reducible_intrinsics(tree: Node) -> None:
    """Raises `ValueError` if `replace_intrinsics_with_bodies` has work left to do."""
    for intrinsic in called_intrinsics(tree):
        if intrinsic.definition is None or intrinsic.definition in _BODIES:
            raise ValueError(
                f"Expected only basic operators, but found {intrinsic.compact_representation()}."
            )
