"""The bottom of the stack in debug mode."""

import warnings
from typing import Any

import tensorflow as tf

from tff_lite import types
from tff_lite.executors.protocol import Executor
from tff_lite.executors.values import from_result, to_variant
from tff_lite.ir import Leaves
from tff_lite.local.graph_sequences import leaf_spec
from tff_lite.local.sequences import to_host


class DebugExecutor(Executor):
    """Runs the Python behind each computation eagerly, so that `print` and breakpoints work."""

    def call(self, function: Any, leaves: Leaves) -> Leaves:
        graph, signature = function.graph, function.type_signature
        parameters = () if signature.parameter is None else signature.parameter.leaf_types
        tensors = [
            to_variant(leaf, found)
            if isinstance(found, types.SequenceType)
            else tf.constant(leaf, leaf_spec(found).dtype)
            for leaf, found in zip(leaves, parameters, strict=True)
        ]
        was_eager = tf.config.functions_run_eagerly()
        with warnings.catch_warnings(action="ignore", category=UserWarning):  # tf.data objects to the switch.
            tf.config.run_functions_eagerly(True)
            try:
                results = (graph.source or graph.function)(*tensors)
            finally:
                tf.config.run_functions_eagerly(was_eager)
        pairs = zip(results, signature.result.leaf_types, strict=True)
        return [
            from_result(result if result.dtype == tf.variant else to_host(result), found)
            for result, found in pairs
        ]
