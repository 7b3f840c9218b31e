"""Edits a graph so that one CPU thread runs it quickly. Its results change by rounding at most."""

import collections
import math
import re
from typing import Any

import tensorflow as tf
from tensorflow.python.util._pywrap_util_port import IsMklEnabled

from tff_lite.local.graph_defs import all_nodes

# It runs ops in a fixed order on the calling thread. The default executor costs more for each op,
# and overflows the stack on a long loop when it runs inline.
EXECUTOR = "SINGLE_THREADED_EXECUTOR"

_CALLS = ("PartitionedCall", "StatefulPartitionedCall")
_FASTER_WITH_ONEDNN = re.compile(r"Conv[23]|Pool|Einsum")  # Einsum stands for attention.
_SIZEABLE_MATRIX, _LARGE_MATRIX = 2**12, 2**17
_FLOAT32 = tf.float32.as_datatype_enum

Shapes = dict[tuple[str, int], list[int]]


def tune(graph_def: Any) -> None:
    """`graph_def` needs its shapes."""
    for node in all_nodes(graph_def):
        if "_lower_using_switch_merge" in node.attr:  # Our executor runs loops as functions.
            del node.attr["_lower_using_switch_merge"]
        if node.op in _CALLS:
            node.attr["executor_type"].s = EXECUTOR.encode()
    for function in graph_def.library.function:
        _scale_factors_not_products(function)
        _leave_large_matrices_untransposed(function)
        if IsMklEnabled():
            _multiply_with_onednn(function)
        # TensorFlow swaps in oneDNN's kernels when it calls a function, but not in a loop's body.
        if any(map(_needs_onednn, function.node_def)):
            function.attr["_noinline"].b = True


def _needs_onednn(node: Any) -> bool:
    # The plain bfloat16 product has twice the rounding error of oneDNN's, which Keras's `fit` gets.
    is_coarse = "MatMul" in node.op and node.attr.get("T") and node.attr["T"].type == tf.bfloat16
    return bool(is_coarse or _FASTER_WITH_ONEDNN.search(node.op))


def _multiply_with_onednn(function: Any) -> None:
    """The plain kernel first copies both matrices, and a call costs more than a small product."""
    for node in function.node_def:
        if node.op == "MatMul" and node.attr["T"].type == _FLOAT32:
            node.op, node.attr["_kernel"].s = "_MklMatMul", b"MklNameChangeOp"


def _scale_factors_not_products(function: Any) -> None:
    """Turns `(a.T @ b) * rate`, a dense layer's step, into `a.T @ (b * rate)`: one pass less over it."""
    shapes = _shapes(function)
    reads = collections.Counter([*function.ret.values(), *(e for n in function.node_def for e in n.input)])
    products = {
        f"{node.name}:product:0": node
        for node in function.node_def
        if node.op == "MatMul" and node.attr["transpose_a"].b and node.attr["T"].type == _FLOAT32
    }
    for node in function.node_def:
        if node.op != "Mul" or (edge := node.input[0]) not in products or reads[edge] > 1:
            continue
        if _size(shapes, edge) >= _SIZEABLE_MATRIX and shapes.get(_output(node.input[1])) == []:
            scaled = f"{node.name}:z:0"
            _redirect(function, scaled, edge)
            node.input[0], products[edge].input[1] = products[edge].input[1], scaled
            node.attr.pop("_output_shapes", None)


def _leave_large_matrices_untransposed(function: Any) -> None:
    """Turns `a @ b.T`, a dense layer's input gradient, into `(b @ a.T).T`: up to ten times as fast."""
    shapes, moved = _shapes(function), {}
    for node in list(function.node_def):
        if node.op != "MatMul" or node.attr["transpose_a"].b or not node.attr["transpose_b"].b:
            continue
        a, b = node.input[:2]
        if _size(shapes, b) >= max(_LARGE_MATRIX, 2 * _size(shapes, a)):
            node.input[:2] = b, _add_transpose(function, f"{node.name}/in", a, node.attr["T"])
            node.attr["transpose_b"].b = False
            node.attr.pop("_output_shapes", None)
            moved[f"{node.name}:product:0"] = node
    for product, node in moved.items():
        _redirect(function, product, f"{node.name}/out:y:0")
        _add_transpose(function, f"{node.name}/out", product, node.attr["T"])


def _shapes(function: Any) -> Shapes:
    """The shape of each `_output` whose rank is known. An axis of unknown length has length 0."""
    arguments = function.signature.input_arg
    attributes = {node.name: node.attr for node in function.node_def}
    attributes |= {arguments[index].name: found.attr for index, found in function.arg_attr.items()}
    return {
        (name, port): [max(axis.size, 0) for axis in shape.dim]
        for name, attr in attributes.items()
        if "_output_shapes" in attr
        for port, shape in enumerate(attr["_output_shapes"].list.shape)
        if not shape.unknown_rank
    }


def _size(shapes: Shapes, edge: str) -> int:
    return math.prod(shapes.get(_output(edge), [0]))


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
