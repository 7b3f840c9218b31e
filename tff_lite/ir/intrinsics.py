"""Every built-in operator, with the rule that checks its arguments and gives its result type."""

import enum
import inspect
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from tff_lite import types
from tff_lite.ir.requirements import (
    member_at,
    require,
    require_fits,
    require_sequence,
    result_of,
    zipped_member,
)
from tff_lite.types import (
    CLIENTS,
    SERVER,
    ClientStatesType,
    FederatedType,
    FunctionType,
    SequenceType,
    StructType,
    TensorType,
    Type,
    at_clients,
    at_server,
)


class Flow(enum.Enum):
    NONE = enum.auto()
    TO_CLIENTS = enum.auto()
    TO_SERVER = enum.auto()
    SECURELY_TO_SERVER = enum.auto()


@dataclass(frozen=True, eq=False)
class IntrinsicDef:
    """An operator. One with several arguments takes them as an unnamed struct."""

    uri: str
    rule: Callable[..., Type]
    flow: Flow

    @cached_property
    def arity(self) -> int:
        return len(inspect.signature(self.rule).parameters)

    def signature(self, parameter: Type | None) -> FunctionType:
        arguments = [] if parameter is None else [parameter]
        if self.arity > 1 and isinstance(parameter, StructType):
            arguments = list(parameter)
        if len(arguments) != self.arity:
            raise TypeError(f"{self.uri} takes {self.arity} arguments, but got {parameter}.")
        return FunctionType(parameter, self.rule(*arguments))

    def __repr__(self) -> str:
        return self.uri


BY_URI: dict[str, IntrinsicDef] = {}


def _define(uri: str, rule: Callable[..., Type], flow: Flow = Flow.NONE) -> IntrinsicDef:
    BY_URI[uri] = IntrinsicDef(uri, rule, flow)
    return BY_URI[uri]


def _map(fn: Type, arg: Type) -> Type:
    return at_clients(result_of(fn, member_at(CLIENTS, arg, "arg"), argument="fn"))


def _map_all_equal(fn: Type, arg: Type) -> Type:
    require(isinstance(arg, FederatedType) and arg.all_equal, "arg", "the same at every client", arg)
    return at_clients(result_of(fn, member_at(CLIENTS, arg, "arg"), argument="fn"), all_equal=True)


def _apply(fn: Type, arg: Type) -> Type:
    return at_server(result_of(fn, member_at(SERVER, arg, "arg"), argument="fn"))


def accumulator_type(zero: Type, element: Type, step: Type, argument: str) -> Type:
    """The type that `step` folds into, which may be wider than its start."""
    partial = result_of(step, zero, element, argument=argument)
    assert isinstance(step, FunctionType) and isinstance(step.parameter, StructType)
    if not partial.is_assignable_from(zero):
        require_fits(partial, step.parameter[0], f"the result of `{argument}`")
        return step.parameter[0]
    require_fits(result_of(step, partial, element, argument=argument), partial, f"the result of `{argument}`")
    return partial


def _aggregate(value: Type, zero: Type, accumulate: Type, merge: Type, report: Type) -> Type:
    """`{T}@CLIENTS, A, (A, T -> A), (A, A -> A), (A -> R)` gives `R@SERVER`."""
    partial = accumulator_type(zero, member_at(CLIENTS, value, "value"), accumulate, "accumulate")
    require_fits(result_of(merge, partial, partial, argument="merge"), partial, "the result of `merge`")
    return at_server(result_of(report, partial, argument="report"))


def _sum(value: Type) -> Type:
    member = member_at(CLIENTS, value, "value")
    require(types.is_sum_compatible(member), "value", "numbers of known shape", value)
    return at_server(member)


def _extreme(value: Type) -> Type:
    is_real = types.is_structure_of_tensors(value, lambda leaf: leaf.dtype.kind != "c")
    require(is_real, "value", "real numbers", value)
    return _sum(value)


def _mean(value: Type) -> Type:
    total = _sum(value)
    require(types.is_average_compatible(total), "value", "floating point (use tf.cast first)", value)
    return total


def _weighted_mean(value: Type, weight: Type) -> Type:
    require(
        types.is_valid_weight(member_at(CLIENTS, weight, "weight")), "weight", "one number a client", weight
    )
    return _mean(value)


def _secure_sum(value: Type, bound: Type) -> Type:
    require(types.is_structure_of_integers(value), "value", "integers", value)
    member = member_at(CLIENTS, value, "value")
    require(
        types.is_valid_bound(bound, member), "the bound", "an unplaced integer, or one for each tensor", bound
    )
    return _sum(value)


def _select(client_keys: Type, max_key: Type, server_val: Type, select_fn: Type) -> Type:
    keys, key = member_at(CLIENTS, client_keys, "client_keys"), TensorType(np.int32)
    is_vector = TensorType(np.int32, [None]).is_assignable_from(keys) and types.is_sum_compatible(keys)
    require(is_vector, "client_keys", "an int32 vector of fixed length", client_keys)
    require_fits(member_at(SERVER, max_key, "max_key"), key, "`max_key`")
    table = member_at(SERVER, server_val, "server_val")
    return at_clients(SequenceType(result_of(select_fn, table, key, argument="select_fn")))


def _stack(value: Type) -> Type:
    member = member_at(CLIENTS, value, "value")
    is_regular = types.is_structure_of_tensors(member, lambda leaf: types.is_shape_fully_defined(leaf.shape))
    require(is_regular, "value", "tensors of known shape", value)
    return at_server(
        types.map_tensor_types(lambda leaf: TensorType(leaf.dtype, (None, *(leaf.shape or ()))), member)
    )


def _among(keep: Type, fn: Type) -> Type:
    require_fits(member_at(CLIENTS, keep, "keep"), TensorType(np.bool_), "`keep`")
    require(isinstance(fn, FunctionType) and fn.parameter is None, "fn", "a function of nothing", fn)
    return fn.children()[0]


def _state_of(table: Type) -> Type:
    states = member_at(SERVER, table, "table")
    require(isinstance(states, ClientStatesType), "table", "made by federated_client_states", table)
    return states.children()[0]


def _load(table: Type, default: Type) -> Type:
    require_fits(member_at(SERVER, default, "default"), _state_of(table), "`default`")
    return at_clients(_state_of(table))


def _store(table: Type, value: Type) -> Type:
    require_fits(member_at(CLIENTS, value, "value"), _state_of(table), "`value`")
    return table


def _sequence_map(fn: Type, arg: Type) -> Type:
    return SequenceType(result_of(fn, require_sequence(arg, "arg"), argument="fn"))


def _sequence_reduce(value: Type, zero: Type, op: Type) -> Type:
    return accumulator_type(zero, require_sequence(value, "value"), op, "op")


def _sequence_sum(value: Type) -> Type:
    element = require_sequence(value, "value")
    require(types.is_sum_compatible(element), "value", "a sequence of numbers of known shape", value)
    return element


def _additive(left: Type, right: Type) -> Type:
    require(types.is_numeric(left) and not types.has_placement(left), "the left operand", "numbers", left)
    require(left.is_equivalent_to(right), "the right operand", f"{left}, like the left one", right)
    return left


def _scaling(left: Type, right: Type) -> Type:
    """One number on the right applies to every tensor on the left."""
    return _additive(left, left if types.is_valid_weight(right) else right)


def _divide(left: Type, right: Type) -> Type:
    is_fractional = types.is_structure_of_tensors(left, lambda leaf: not leaf.spec.dtype.is_integer)
    require(is_fractional, "the dividend", "floating point (use tf.cast first)", left)
    return _scaling(left, right)


BROADCAST = _define(
    "federated_broadcast", lambda value: at_clients(member_at(SERVER, value, "value"), True), Flow.TO_CLIENTS
)
VALUE_AT_CLIENTS = _define("federated_value_at_clients", lambda value: at_clients(value, True))
VALUE_AT_SERVER = _define("federated_value_at_server", at_server)
ZIP_AT_CLIENTS = _define("federated_zip_at_clients", lambda value: at_clients(zipped_member(CLIENTS, value)))
ZIP_AT_SERVER = _define("federated_zip_at_server", lambda value: at_server(zipped_member(SERVER, value)))
EVAL_AT_CLIENTS = _define("federated_eval_at_clients", lambda fn: at_clients(result_of(fn, argument="fn")))
EVAL_AT_SERVER = _define("federated_eval_at_server", lambda fn: at_server(result_of(fn, argument="fn")))
MAP = _define("federated_map", _map)
MAP_ALL_EQUAL = _define("federated_map_all_equal", _map_all_equal)
APPLY = _define("federated_apply", _apply)

AGGREGATE = _define("federated_aggregate", _aggregate, Flow.TO_SERVER)
SUM = _define("federated_sum", _sum, Flow.TO_SERVER)
MEAN = _define("federated_mean", _mean, Flow.TO_SERVER)
WEIGHTED_MEAN = _define("federated_weighted_mean", _weighted_mean, Flow.TO_SERVER)
MIN = _define("federated_min", _extreme, Flow.TO_SERVER)
MAX = _define("federated_max", _extreme, Flow.TO_SERVER)
STACK = _define("federated_stack", _stack, Flow.TO_SERVER)
SECURE_SUM = _define("federated_secure_sum", _secure_sum, Flow.SECURELY_TO_SERVER)
SECURE_SUM_BITWIDTH = _define("federated_secure_sum_bitwidth", _secure_sum, Flow.SECURELY_TO_SERVER)
SECURE_MODULAR_SUM = _define("federated_secure_modular_sum", _secure_sum, Flow.SECURELY_TO_SERVER)
SELECT = _define("federated_select", _select, Flow.TO_CLIENTS)
SECURE_SELECT = _define("federated_secure_select", _select, Flow.TO_CLIENTS)

AMONG = _define("federated_among", _among)
CLIENT_IDS = _define("federated_client_ids", lambda: at_clients(np.str_))
LOAD = _define("federated_load", _load)
STORE = _define("federated_store", _store)

SEQUENCE_MAP = _define("sequence_map", _sequence_map)
SEQUENCE_REDUCE = _define("sequence_reduce", _sequence_reduce)
SEQUENCE_SUM = _define("sequence_sum", _sequence_sum)

PLUS = _define("generic_plus", _additive)
MINUS = _define("generic_minus", _additive)
MULTIPLY = _define("generic_multiply", _scaling)
DIVIDE = _define("generic_divide", _divide)
ZERO_URI = "generic_zero"  # A constant, not a function: its type says which zero it is.

SECURE_SUMS = (SECURE_SUM_BITWIDTH, SECURE_SUM, SECURE_MODULAR_SUM)
# These change a value's type and nothing else.
RELABELLING = frozenset({BROADCAST, VALUE_AT_CLIENTS, VALUE_AT_SERVER, ZIP_AT_CLIENTS, ZIP_AT_SERVER})
