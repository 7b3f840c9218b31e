"""Edits a graph so that one CPU thread runs it quickly. Its results change by rounding at most."""

import collections
import math
from typing import Any

import tensorflow as tf
from tensorflow.python.util._pywrap_util_port import IsMklEnabled

from tff_lite.local import onednn
from tff_lite.local.function_defs import Shapes, add_integers, add_node, redirect
from tff_lite.local.graph_defs import all_nodes

# It runs ops in a fixed order on the calling thread. The default executor costs more for each op,
# and overflows the stack on a long loop when it runs inline.
EXECUTOR = "SINGLE_THREADED_EXECUTOR"

_CALLS = ("PartitionedCall", "StatefulPartitionedCall")
_SIZEABLE_MATRIX, _LARGE_MATRIX = 2**12, 2**17
_FLOAT32 = tf.float32.as_datatype_enum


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
        # Where oneDNN is on, `Model.fit` has its bfloat16 product, with half the rounding error.
        # TensorFlow swaps that in when it calls a function, but not in a loop's body.
        if IsMklEnabled() and any(map(_is_coarse_product, function.node_def)):
            function.attr["_noinline"].b = True
    onednn.name_kernels(graph_def)


def _is_coarse_product(node: Any) -> bool:
    return "MatMul" in node.op and "T" in node.attr and node.attr["T"].type == tf.bfloat16


def _scale_factors_not_products(function: Any) -> None:
    """Turns `(a.T @ b) * rate`, a dense layer's step, into `a.T @ (b * rate)`: one pass less over it."""
    shapes = Shapes(function)
    reads = collections.Counter([*function.ret.values(), *(e for n in function.node_def for e in n.input)])
    products = {
        f"{node.name}:product:0": node
        for node in function.node_def
        if node.op == "MatMul" and node.attr["transpose_a"].b and node.attr["T"].type == _FLOAT32
    }
    for node in function.node_def:
        if node.op != "Mul" or (edge := node.input[0]) not in products or reads[edge] > 1:
            continue
        if math.prod(shapes.of(edge)) >= _SIZEABLE_MATRIX and shapes.of(node.input[1]) == []:
            scaled = f"{node.name}:z:0"
            redirect(function, scaled, edge)
            node.input[0], products[edge].input[1] = products[edge].input[1], scaled
            node.attr.pop("_output_shapes", None)


def _leave_large_matrices_untransposed(function: Any) -> None:
    """Turns `a @ b.T`, a dense layer's input gradient, into `(b @ a.T).T`: up to ten times as fast."""
    shapes, moved = Shapes(function), {}
    for node in list(function.node_def):
        if node.op != "MatMul" or node.attr["transpose_a"].b or not node.attr["transpose_b"].b:
            continue
        a, b = node.input[:2]
        if math.prod(shapes.of(b)) >= max(_LARGE_MATRIX, 2 * math.prod(shapes.of(a))):
            node.input[:2] = b, _add_transpose(function, f"{node.name}/in", a, node.attr["T"])
            node.attr["transpose_b"].b = False
            node.attr.pop("_output_shapes", None)
            moved[f"{node.name}:product:0"] = node
    for product, node in moved.items():
        redirect(function, product, f"{node.name}/out:y:0")
        _add_transpose(function, f"{node.name}/out", product, node.attr["T"])


def _add_transpose(function: Any, name: str, matrix: str, dtype: Any) -> str:
    axes = add_integers(function, f"{name}/axes", [1, 0])
    add_node(function, name, "Transpose", [matrix, axes], T=dtype.type, Tperm=tf.int32)
    return f"{name}:y:0"
