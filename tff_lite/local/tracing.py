"""Traces a Python function of TensorFlow ops into a graph that can be called, fused and stored."""

import re
from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Any, Self

import tensorflow as tf
from tensorflow.python.framework import op_def_registry

from tff_lite import types
from tff_lite.local.fresh_state import create_call_variable, with_call_tables
from tff_lite.local.graph_defs import BoundGraph, all_nodes
from tff_lite.local.graph_sequences import Tensors, from_user_value, leaf_specs, to_user_value
from tff_lite.types import FunctionType, Type

# TensorFlow marks these stateful, yet within one call they give the same result every time.
_REPEATABLE = re.compile(
    r"Assert|Var(Handle|iable)|^Resource|Table|Iterator|PartitionedCall|^(While|If|Case)$"
    r"|^(Range|Tensor|TensorSlice|Reduce)Dataset$"
)
_RANDOM = re.compile(r"^(?!Stateless).*(Random|Shuffle|Sampl)")


class TensorFlowGraph:
    """A function from one flat list of tensors to another, with its type.

    Attributes:
        source: The Python behind `function`, for running eagerly; None once it has been stored.
    """

    def __init__(
        self,
        name: str,
        type_signature: FunctionType,
        function: Any,
        source: Callable[..., Tensors] | None = None,
    ) -> None:
        self.name, self.type_signature, self.function, self.source = name, type_signature, function, source

    def __call__(self, tensors: Sequence[tf.Tensor]) -> Tensors:
        return list(self.function(*tensors))

    @cached_property
    def may_be_random(self) -> bool:
        ops = {node.op for node in all_nodes(self.function.graph.as_graph_def())}
        stateful = {op for op in ops if getattr(op_def_registry.get(op), "is_stateful", False)}
        return any(map(_RANDOM.search, ops)) or not all(map(_REPEATABLE.search, stateful))

    def write(self, proto: Any) -> None:
        BoundGraph.of(self.function).write(proto)

    @classmethod
    def read(cls, proto: Any, type_signature: FunctionType) -> Self:
        specs = [] if type_signature.parameter is None else leaf_specs(type_signature.parameter)
        return cls("loaded", type_signature, BoundGraph.read(proto).to_function(specs))


def trace(
    fn: Callable[..., Any], parameter: Type | None, name: str, result_type: Type | None = None
) -> TensorFlowGraph:
    """Traces `fn(argument)`, or `fn()` if `parameter` is None. The result's type is inferred unless given."""
    if parameter is not None and not types.is_tensorflow_compatible_type(parameter):
        raise TypeError(
            f"A tf_computation takes tensors, sequences and structs of those, but not {parameter}. "
            "Give it the member type, and apply it with federated_map."
        )
    result_types = [] if result_type is None else [result_type]

    def source(*tensors: tf.Tensor) -> Tensors:
        result = fn() if parameter is None else fn(to_user_value(tensors, parameter))
        if not result_types:
            if result is None:
                raise TypeError(f"{name} returned None. A computation must return a value, if only ().")
            result_types.append(types.infer_type(result))
        return from_user_value(result, result_types[0])

    def traced(*tensors: tf.Tensor) -> Tensors:
        # With a global seed, every session and process would replay one random stream.
        tf.compat.v1.get_default_graph().seed = None
        with tf.variable_creator_scope(create_call_variable):
            return source(*tensors)

    specs = [] if parameter is None else leaf_specs(parameter)
    try:
        function = tf.function(traced, autograph=False).get_concrete_function(*specs)
    except (tf.errors.OperatorNotAllowedInGraphError, ValueError) as error:
        if "AutoGraph" in str(error):
            error.add_note(f"To use `if` or `for` on a tensor or dataset, decorate {name} with @tf.function.")
        raise
    if outside := [variable.name for variable in function.graph.variables if _captures(function, variable)]:
        raise TypeError(
            f"{name} uses variables that were created outside it: {', '.join(outside)}. A computation "
            "keeps no state, so create them inside it, or pass their values in as arguments."
        )
    function.graph.variables = ()  # TensorFlow would insist that Python keep the graph's own ones alive.
    function = with_call_tables(function, specs)
    return TensorFlowGraph(name, FunctionType(parameter, result_types[0]), function, source)


def _captures(function: Any, variable: tf.Variable) -> bool:
    return any(tensor is variable.handle for tensor in function.captured_inputs)
