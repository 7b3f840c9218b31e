"""Edits a graph so that one CPU thread runs it quickly. None of it changes what is computed."""

import math
import re
from typing import Any

import tensorflow as tf

from tff_lite.local.graph_defs import all_nodes

# It runs ops in a fixed order on the calling thread. The default executor costs more for each op,
# and overflows the stack on a long loop when it runs inline.
EXECUTOR = "SINGLE_THREADED_EXECUTOR"

_CALLS = ("PartitionedCall", "StatefulPartitionedCall")
_FASTER_WITH_ONEDNN = re.compile(r"Conv[23]|Pool|Einsum")  # Einsum stands for attention.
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
    return bool(is_coarse or _FASTER_WITH_ONEDNN.search(node.op))


def _leave_large_matrices_untransposed(function: Any) -> None:
    """Turns `a @ b.T`, a dense layer's input gradient, into `(b @ a.T).T`: up to ten times as fast."""
    sizes, moved = _sizes(function), {}
    for node in list(function.node_def):
        if node.op != "MatMul" or node.attr["transpose_a"].b or not node.attr["transpose_b"].b:
            continue
        a, b = node.input[:2]
        if sizes.get(_output(b), 0) >= max(_LARGE_MATRIX, 2 * sizes.get(_output(a), 0)):
            node.input[:2] = b, _add_transpose(function, f"{node.name}/in", a, node.attr["T"])
            node.attr["transpose_b"].b = False
            node.attr.pop("_output_shapes", None)
            moved[f"{node.name}:product:0"] = node
    for product, node in moved.items():
        _redirect(function, product, f"{node.name}/out:y:0")
        _add_transpose(function, f"{node.name}/out", product, node.attr["T"])


def _sizes(function: Any) -> dict[tuple[str, int], int]:
    """The number of entries of each `_output`, or 0 if that is not known."""
    arguments = function.signature.input_arg
    attributes = {node.name: node.attr for node in function.node_def}
    attributes |= {arguments[index].name: found.attr for index, found in function.arg_attr.items()}
    return {
        (name, port): 0 if shape.unknown_rank else math.prod(max(axis.size, 0) for axis in shape.dim)
        for name, attr in attributes.items()
        if "_output_shapes" in attr
        for port, shape in enumerate(attr["_output_shapes"].list.shape)
    }


def _output(edge: str) -> tuple[str, int]:
    """An edge reads "argument" or "node:output:index"."""
    name, *port = edge.split(":")
    return name, int(port[-1]) if port else 0


def _add_transpose(function: Any, name: str, matrix: str, dtype: Any) -> str:
    axes = function.node_def.add(name=f"{name}/axes", op="Const")
    axes.attr["value"].tensor.CopyFrom(tf.make_tensor_proto([1, 0], tf.int32))
    node = function.node_def.add(name=name, op="Transpose", input=[matrix, f"{axes.name}:output:0"])
    node.attr["T"].CopyFrom(dtype)
    node.attr["Tperm"].type = axes.attr["dtype"].type = tf.int32.as_datatype_enum
    return f"{name}:y:0"


def _redirect(function: Any, old: str, new: str) -> None:
    for node in function.node_def:
        if old in node.input:
            node.input[:] = [new if edge == old else edge for edge in node.input]
    for name in [name for name, edge in function.ret.items() if edge == old]:
        function.ret[name] = new
