"""`Value`, which stands for a result while a federated computation is being traced."""

import contextlib
import contextvars
import pathlib
import traceback
from collections.abc import Iterator
from typing import Any

import numpy as np
import tensorflow as tf

from tff_lite import ir, types
from tff_lite.executors.values import from_leaves, to_leaves
from tff_lite.ir import intrinsics
from tff_lite.ir.intrinsics import IntrinsicDef
from tff_lite.local.tracing import trace
from tff_lite.types import FederatedType, StructType, Type, structure
from tff_lite.types.containers import container_of, fields_of

open_block: contextvars.ContextVar[ir.Bindings | None] = contextvars.ContextVar("open_block", default=None)
_PACKAGE = str(pathlib.Path(__file__).parents[1])


@contextlib.contextmanager
def pointing_at_user(operation: str) -> Iterator[None]:
    """Adds the operation and the user's line to an error, once."""
    try:
        yield
    except (TypeError, ValueError) as error:
        if not any(note.startswith("In ") for note in getattr(error, "__notes__", ())):
            frames = (
                frame
                for frame in reversed(traceback.extract_stack())
                if not frame.filename.startswith((_PACKAGE, "<frozen"))
            )
            caller = next(frame for frame in frames if not frame.filename.endswith("contextlib.py"))
            error.add_note(f"In {operation}, called at {caller.filename}:{caller.lineno}.")
        raise


def bind(node: ir.Node) -> "Value":
    """Names a call's result in the computation being traced, so that it is computed once."""
    block = open_block.get()
    if block is None:
        raise TypeError(
            "Federated operators work only inside a function decorated with @tff.federated_computation."
        )
    return Value(block.bind(node))


def apply(definition: IntrinsicDef, *arguments: "Value") -> "Value":
    return bind(ir.call_intrinsic(definition, *(argument.node for argument in arguments)))


def placement_of(found: Type) -> types.Placement | None:
    """The placement of a value, or of the first placed value in a struct."""
    if isinstance(found, StructType):
        return next(filter(None, map(placement_of, found)), None)
    return found.placement if isinstance(found, FederatedType) else None


def zipped(value: "Value", otherwise: types.Placement | None = None) -> "Value":
    """Makes one value of a struct of values at one placement. An empty struct goes to `otherwise`."""
    found = value.type_signature
    placement = placement_of(found) or (None if found.leaf_types else otherwise)
    if not isinstance(found, StructType) or placement is None:
        return value
    return apply(intrinsics.ZIP_AT_CLIENTS if placement is types.CLIENTS else intrinsics.ZIP_AT_SERVER, value)


def map_member(function: ir.Node, value: "Value", same_everywhere: bool = False) -> "Value":
    """Applies a local function where `value` is. `same_everywhere` promises that it is not random."""
    found: Any = value.type_signature
    if found.placement is types.SERVER:
        return apply(intrinsics.APPLY, Value(function), value)
    return apply(
        intrinsics.MAP_ALL_EQUAL if same_everywhere and found.all_equal else intrinsics.MAP,
        Value(function),
        value,
    )


class Value:
    """Supports calls, arithmetic, and the selection and unpacking of struct fields, placed or not."""

    __array_ufunc__ = None  # Makes NumPy leave `array + value` to us.

    def __init__(self, node: ir.Node) -> None:
        self.node = node

    @property
    def type_signature(self) -> Type:
        return self.node.type_signature

    def _struct(self) -> StructType:
        found = self.type_signature
        found = found.member if isinstance(found, FederatedType) else found
        if not isinstance(found, StructType):
            raise TypeError(
                f"Only a struct has fields, but this is {self.type_signature}. Work on tensors in a "
                "tf_computation."
            )
        return found

    def __len__(self) -> int:
        return len(self._struct())

    def __iter__(self) -> Iterator["Value"]:
        return (self[index] for index in range(len(self)))

    def __getitem__(self, key: int | str | slice) -> "Value":
        with pointing_at_user("a selection"):
            struct = self._struct()
            if isinstance(self.type_signature, FederatedType):
                return map_member(
                    ir.make_lambda(struct, lambda member: Value(member)[key].node), self, same_everywhere=True
                )
            if isinstance(key, str):
                return Value(ir.Selection(self.node, name=key))
            chosen, names = range(len(struct))[key], structure.name_list_with_nones(struct)
            if isinstance(chosen, int):
                return Value(ir.Selection(self.node, index=chosen))
            return Value(ir.Struct((names[index], ir.Selection(self.node, index=index)) for index in chosen))

    def __getattr__(self, name: str) -> "Value":
        found = (
            None if name.startswith("__") or name == "node" else types.without_placements(self.type_signature)
        )
        if not isinstance(found, StructType) or not structure.has_field(found, name):
            raise AttributeError(f"There is no field {name!r} in {found}.")
        return self[name]

    def __call__(self, *args: Any, **kwargs: Any) -> "Value":
        with pointing_at_user("a call"):
            parameter = getattr(self.type_signature, "parameter", None)
            packed = (
                args[0]
                if len(args) == 1 and not kwargs
                else structure.Struct([*((None, arg) for arg in args), *kwargs.items()])
            )
            return bind(ir.Call(self.node, to_value(packed, parameter).node if args or kwargs else None))

    def __bool__(self) -> bool:
        raise TypeError(
            "A federated value is not known while tracing, so it cannot be a condition. Use tf.cond in a "
            "tf_computation."
        )

    def __eq__(self, other: object) -> bool:
        if other is not self and (isinstance(other, Value | np.ndarray) or np.isscalar(other)):
            raise TypeError("A federated value is not known while tracing. Compare it in a tf_computation.")
        return other is self

    __hash__ = object.__hash__

    def __tf_tensor__(self, *_: Any, **__: Any) -> tf.Tensor:
        raise TypeError(
            f"TensorFlow cannot use a federated value ({self.type_signature}). Put the TensorFlow code in a "
            "tf_computation, and pass the value to it."
        )

    def __add__(self, other: Any) -> "Value":
        return _arithmetic(intrinsics.PLUS, self, other)

    def __radd__(self, other: Any) -> "Value":
        return _arithmetic(intrinsics.PLUS, other, self)

    def __sub__(self, other: Any) -> "Value":
        return _arithmetic(intrinsics.MINUS, self, other)

    def __rsub__(self, other: Any) -> "Value":
        return _arithmetic(intrinsics.MINUS, other, self)

    def __mul__(self, other: Any) -> "Value":
        return _arithmetic(intrinsics.MULTIPLY, self, other)

    __rmul__ = __mul__

    def __truediv__(self, other: Any) -> "Value":
        return _arithmetic(intrinsics.DIVIDE, self, other)

    def __rtruediv__(self, other: Any) -> "Value":
        return _arithmetic(intrinsics.DIVIDE, other, self)

    def __repr__(self) -> str:
        return f"Value({self.type_signature})"


def _arithmetic(definition: IntrinsicDef, *operands: Any) -> Value:
    """A Python number takes the other operand's dtype, and an unplaced operand the other's placement."""
    with pointing_at_user(definition.uri):
        known = next(operand for operand in operands if isinstance(operand, Value)).type_signature
        dtype = getattr(next(iter(known.leaf_types), None), "dtype", None)
        values = [
            zipped(
                to_value(
                    operand, dtype if isinstance(operand, int | float) else types.without_placements(known)
                )
            )
            for operand in operands
        ]
        placement = placement_of(StructType([value.type_signature for value in values]))
        if placement is None:
            return apply(definition, *values)
        place = intrinsics.VALUE_AT_CLIENTS if placement is types.CLIENTS else intrinsics.VALUE_AT_SERVER
        pair = zipped(
            to_value(
                tuple(
                    value if placement_of(value.type_signature) else apply(place, value) for value in values
                )
            )
        )
        operator = ir.Intrinsic(
            definition.uri, definition.signature(types.without_placements(pair.type_signature))
        )
        return map_member(operator, pair)


def to_value(arg: Any, type_hint: Any = None) -> Value:
    """Makes a `Value` of a constant, a computation, or a container of those and other values.

    `type_hint` guides the conversion: it gives constants their dtype, puts named fields in order,
    and zips a struct of placed values where one placed value is expected.
    """
    hint = None if type_hint is None else types.to_type(type_hint)
    if isinstance(hint, FederatedType):
        return zipped(to_value(arg, hint.member if fields_of(arg) is not None else None), hint.placement)
    if isinstance(arg, Value):
        return arg
    if hasattr(type(arg), "specialized"):
        return Value(arg.specialized(getattr(hint, "parameter", None)).node)
    if tf.is_symbolic_tensor(arg):
        raise TypeError(
            "A tensor of a TensorFlow graph cannot meet federated values. Pass the values to the "
            "tf_computation as arguments, and return the tensor from it."
        )
    fields = fields_of(arg)
    holds_values = fields is not None and any(isinstance(item, Value) for _, item in fields)
    if isinstance(hint, types.TensorType) and not holds_values:
        with contextlib.suppress(
            types.MismatchError
        ):  # It is only a hint; the type rules have the last word.
            array = types.to_array(arg, hint)
            return Value(ir.Literal(array, types.TensorType(hint.dtype, array.shape)))
    if fields is not None and not isinstance(hint, types.SequenceType):
        return _struct_value(fields, container_of(arg), hint)
    found = hint if isinstance(hint, types.SequenceType) else types.infer_type(arg)
    if isinstance(found, types.SequenceType):
        dataset = from_leaves(to_leaves(arg, found), found, int)
        return bind(ir.Call(ir.CompiledComputation(trace(lambda: dataset, None, "dataset"))))
    return Value(ir.Literal(arg, found))


def _struct_value(fields: list[structure.Field], container: type | None, hint: Type | None) -> Value:
    hints: list[Type | None] = [None] * len(fields)
    if isinstance(hint, StructType) and len(hint) == len(fields):
        hints, names = list(hint), structure.name_list_with_nones(hint)
        if None not in names and (by_name := dict(fields)).keys() == set(names):
            fields = [(name, by_name[name]) for name in names]
    nodes = (
        (name, to_value(item, item_hint).node) for (name, item), item_hint in zip(fields, hints, strict=True)
    )
    return Value(ir.Struct(nodes, container))
