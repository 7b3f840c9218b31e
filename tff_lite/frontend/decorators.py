"""The decorators that turn Python functions into computations."""

from collections.abc import Callable
from typing import Any

from tff_lite import ir, types
from tff_lite.frontend.computations import decorator_for
from tff_lite.frontend.values import Value, open_block, to_value
from tff_lite.local.tracing import trace
from tff_lite.types import Type
from tff_lite.types.containers import container_of, fields_of


def tf_computation(*arguments: Any) -> Any:
    """Traces a function of TensorFlow ops into a computation with no placements.

    Give the type of each parameter, or none for a computation that adapts to its arguments:

        @tff.tf_computation(np.float32, np.float32)
        def add(x, y):
            return x + y

    Variables and tables made inside are new for every call, and `tf.random` draws afresh.
    """
    return decorator_for(trace_tensorflow, arguments)


def federated_computation(*arguments: Any) -> Any:
    """Traces a function of federated operators. Types are given as for `tf_computation`."""
    return decorator_for(trace_federated, arguments)


def jax_computation(*arguments: Any) -> Any:
    """Like `tf_computation`, for a function of JAX arrays. Needs the `jax` extra.

    Only a first axis may have an unknown size, and all such axes of one call must be equally long.
    """
    return decorator_for(_trace_jax, arguments)


def trace_tensorflow(fn: Callable[..., Any], parameter: Type | None, name: str) -> ir.Node:
    token = open_block.set(None)
    try:
        return ir.CompiledComputation(trace(fn, parameter, name))
    finally:
        open_block.reset(token)


def trace_federated(fn: Callable[..., Any], parameter: Type | None, name: str) -> ir.Node:
    def body(*argument: ir.Node) -> ir.Node:
        block = ir.Bindings()
        token = open_block.set(block)
        try:
            result = fn(*map(Value, argument))
            if result is None:
                raise TypeError(f"{name} returned None. A computation must return a value, if only ().")
            return block.around(to_value(result).node)
        finally:
            open_block.reset(token)

    function = ir.make_lambda(parameter, body)
    if function.free and open_block.get() is None:
        raise TypeError(f"{name} uses a value from another computation's trace. Pass it in as an argument.")
    return function


def _trace_jax(fn: Callable[..., Any], parameter: Type | None, name: str) -> ir.Node:
    try:
        from jax.experimental import jax2tf
    except ImportError as error:
        raise ImportError("tff.jax.computation needs JAX: install tff-lite with its `jax` extra.") from error
    leaves: Any = () if parameter is None else parameter.leaf_types
    if parameter is not None and (
        types.has_placement(parameter)
        or not types.is_structure_of_tensors(
            parameter,
            lambda leaf: leaf.dtype.kind != "U" and leaf.shape is not None and None not in leaf.shape[1:],
        )
    ):
        raise TypeError(
            f"JAX takes numeric tensors whose shapes are known, but for the first axis; {name} is given "
            f"{parameter}."
        )
    result_types = []

    def on_arrays(*arrays: Any) -> list[Any]:
        result = fn() if parameter is None else fn(types.unflatten_as(parameter, arrays))
        result_types.append(_layout(result))
        return types.leaves_of(result, result_types[-1])

    def on_tensors(*argument: Any) -> Any:
        shapes = ["rows, ..." if leaf.shape[:1] == (None,) else None for leaf in leaves]
        tensors = [] if parameter is None else types.leaves_of(argument[0], parameter)
        results = jax2tf.convert(on_arrays, polymorphic_shapes=shapes or None)(*tensors)
        return types.unflatten_as(result_types[-1], results)

    return trace_tensorflow(on_tensors, parameter, name)


def _layout(value: Any) -> Type:
    """A type with the containers of `value`; TensorFlow supplies the real leaves."""
    fields = fields_of(value)
    if fields is None:
        return types.AbstractType("array")
    return types.struct_type(((name, _layout(item)) for name, item in fields), container_of(value))
