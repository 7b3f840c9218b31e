"""Edits a graph so that one CPU thread runs it quickly. None of it changes what is computed."""

import math
import re
from typing import Any

import numpy as np
import tensorflow as tf

from tff_lite.local.graph_defs import all_nodes

# It runs ops in a fixed order on the calling thread. The default executor costs more for each op,
# and overflows the stack on a long loop when it runs inline.
EXECUTOR = "SINGLE_THREADED_EXECUTOR"

_CALLS = ("PartitionedCall", "StatefulPartitionedCall")
_HAS_ONEDNN_KERNEL = re.compile(r"Conv[23]|Pool")
_LARGE_MATRIX = 2**17


def tune(graph_def: Any) -> None:
    """`graph_def` needs its shapes."""
    for node in all_nodes(graph_def):
        if "_lower_using_switch_merge" in node.attr:  # Our executor runs loops as functions.
            del node.attr["_lower_using_switch_merge"]
        if node.op in _CALLS:
            node.attr["executor_type"].s = EXECUTOR.encode()
    for function in graph_def.library.function:
        _leave_large_matrices_untransposed(function)
        # TensorFlow swaps in oneDNN's kernels when it calls a function, but not in a loop's body.
        if any(map(_needs_onednn, function.node_def)):
            function.attr["_noinline"].b = True


def _needs_onednn(node: Any) -> bool:
    # The plain bfloat16 product has twice the rounding error of oneDNN's, which Keras's `fit` gets.
    is_coarse = "MatMul" in node.op and node.attr.get("T") and node.attr["T"].type == tf.bfloat16
    return bool(is_coarse or _HAS_ONEDNN_KERNEL.search(node.op))


def _leave_large_matrices_untransposed(function: Any) -> None:
    """Computes `a @ b.T` as `(b @ a.T).T`, up to ten times as fast. A dense layer's input gradient has that form."""
    shapes = {
        node.name: node.attr["_output_shapes"].list.shape
        for node in function.node_def
        if "_output_shapes" in node.attr
    }
    for index, argument in enumerate(function.signature.input_arg):
        if index in function.arg_attr and "_output_shapes" in function.arg_attr[index].attr:
            shapes[argument.name] = function.arg_attr[index].attr["_output_shapes"].list.shape

    def size(edge: str) -> int:
        """The number of entries, or 0 if that is not known."""
        name, *port = edge.split(":")
        found = shapes.get(name, ())
        shape = found[int(port[-1]) if port else 0] if found else None
        return (
            0 if shape is None or shape.unknown_rank else math.prod(max(axis.size, 0) for axis in shape.dim)
        )

    def add(name: str, op: str, inputs: list[str], **dtypes: int) -> Any:
        node = function.node_def.add(name=name, op=op, input=inputs)
        for attribute, dtype in dtypes.items():
            node.attr[attribute].type = dtype
        return node

    renamed = {}
    for node in list(function.node_def):
        if node.op != "MatMul" or node.attr["transpose_a"].b or not node.attr["transpose_b"].b:
            continue
        a, b = node.input[:2]
        if size(b) < max(_LARGE_MATRIX, 2 * size(a)):
            continue
        dtype, int32 = node.attr["T"].type, tf.int32.as_datatype_enum
        axes = add(f"{node.name}/axes", "Const", [], dtype=int32)
        axes.attr["value"].tensor.CopyFrom(tf.make_tensor_proto(np.array([1, 0], np.int32)))
        add(f"{node.name}/in", "Transpose", [a, f"{axes.name}:output:0"], T=dtype, Tperm=int32)
        node.input[:2] = b, f"{node.name}/in:y:0"
        node.attr["transpose_b"].b = False
        node.attr.pop("_output_shapes", None)
        renamed[f"{node.name}:product:0"] = (
            add(f"{node.name}/out", "Transpose", [], T=dtype, Tperm=int32),
            axes,
        )
    if renamed:
        for node in function.node_def:
            node.input[:] = [
                f"{renamed[edge][0].name}:y:0" if edge in renamed else edge for edge in node.input
            ]
        for name, edge in list(function.ret.items()):
            function.ret[name] = f"{renamed[edge][0].name}:y:0" if edge in renamed else edge
        for edge, (transpose, axes) in renamed.items():
            transpose.input[:] = edge, f"{axes.name}:output:0"
