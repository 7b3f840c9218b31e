"""Small compiled computations that work on each tensor of a structure."""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np
import tensorflow as tf

from tff_lite import ir, types
from tff_lite.local.tracing import trace
from tff_lite.types import TensorType, Type


@functools.lru_cache(maxsize=512)
def leafwise(op: Callable[..., Any], *operands: Type) -> ir.CompiledComputation:
    """`op` on corresponding tensors. A lone tensor after the first operand goes with all of them."""
    if not callable(op):
        raise TypeError(f"`op` must be callable, but got {op!r}.")
    for operand in operands:
        if (
            not isinstance(operand, Type)
            or types.has_placement(operand)
            or not types.is_structure_of_tensors(operand)
        ):
            raise TypeError(f"An operand must be tensors with no placement, but got {operand}.")

    def apply(argument: Any) -> Any:
        values = argument if len(operands) > 1 else [argument]
        columns = list(map(types.leaves_of, values, operands))
        spread = [
            column * len(columns[0]) if isinstance(found, TensorType) else column
            for column, found in zip(columns, operands, strict=True)
        ]
        return types.unflatten_as(operands[0], map(op, *spread))

    parameter = types.StructType(operands) if len(operands) > 1 else operands[0]
    return ir.CompiledComputation(trace(apply, parameter, getattr(op, "__name__", "op")))


def filled(found: Type, fill: Callable[[tf.DType], Any]) -> ir.Node:
    """A constant of type `found` whose every number is `fill(its dtype)`."""
    if not types.is_sum_compatible(found) or types.has_placement(found):
        raise TypeError(f"Only unplaced numbers of known shape can be filled in, but got {found}.")
    leaves: Any = found.leaf_types
    literals = (ir.Literal(np.full(leaf.shape, fill(leaf.spec.dtype), leaf.dtype), leaf) for leaf in leaves)
    return ir.pack_parts(found, literals)


def zeros(found: Type) -> ir.Node:
    return filled(found, lambda _: 0)


def multiply(left: tf.Tensor, right: tf.Tensor) -> tf.Tensor:
    if left.dtype.is_integer and not right.dtype.is_integer:
        raise TypeError(
            f"Multiplying {left.dtype.name} by {right.dtype.name} would round. Use tf.cast first."
        )
    return left * tf.cast(right, left.dtype)


def divide(left: tf.Tensor, right: tf.Tensor) -> tf.Tensor:
    return left / tf.cast(right, left.dtype)
