"""Makes the variables and tables that a traced function creates new for every call and thread."""

from collections.abc import Callable
from typing import Any

import tensorflow as tf
from tensorflow.python.ops.resource_variable_ops import (
    UninitializedVariable,
    _variable_handle_from_shape_and_dtype,
)

from tff_lite.local.graph_defs import BoundGraph

_ANONYMOUS_TABLES = {
    "MutableHashTableV2": "AnonymousMutableHashTable",
    "MutableHashTableOfTensorsV2": "AnonymousMutableHashTableOfTensors",
    "MutableDenseHashTableV2": "AnonymousMutableDenseHashTable",
}
_KERAS_SEED = "seed_generator_state"
_FILLS_TABLE = ("LookupTableImportV2", "InitializeTableV2")


def create_call_variable(_: Callable[..., Any], **options: Any) -> tf.Variable:
    """A variable creator whose handle is anonymous and whose first assignment is part of the graph."""
    start = options["initial_value"]
    start = tf.convert_to_tensor(start() if callable(start) else start, options.get("dtype"))
    if options.get("name") == _KERAS_SEED:  # Keras picks it while tracing, so every call would replay it.
        start = tf.cast(tf.random.uniform(start.shape, maxval=2**30, dtype=tf.int32), start.dtype)
    shape = start.shape if options.get("shape") is None else options["shape"]
    kept = {name: options.get(name) for name in ("trainable", "constraint", "name")}
    variable = UninitializedVariable(shape=shape, dtype=start.dtype, **kept)
    variable._handle = _variable_handle_from_shape_and_dtype(
        shape, start.dtype, None, "variable", graph_mode=False
    )
    variable.assign(start, read_value=False)
    return variable


def with_call_tables(function: Any, specs: list[tf.TensorSpec]) -> Any:
    """Returns `function` with its own tables made anonymous; TensorFlow would share them by name."""
    operations = function.graph.get_operations()
    filled = {op.inputs[0].name: op for op in operations if op.type in _FILLS_TABLE}
    if not filled and not any(op.type in _ANONYMOUS_TABLES for op in operations):
        return function
    bound = BoundGraph.of(function)
    for node in bound.graph_def.node:
        name = f"{node.name}:0"
        if node.op in _ANONYMOUS_TABLES:
            node.op = _ANONYMOUS_TABLES[node.op]
            for attribute in ("container", "shared_name", "use_node_name_sharing"):
                del node.attr[attribute]
        elif name in filled and name in bound.captures:
            del bound.captures[name]
            node.op = "AnonymousHashTable"
            node.ClearField("attr")
            node.attr["key_dtype"].type = filled[name].inputs[1].dtype.as_datatype_enum
            node.attr["value_dtype"].type = filled[name].inputs[2].dtype.as_datatype_enum
    return bound.to_function(specs)
