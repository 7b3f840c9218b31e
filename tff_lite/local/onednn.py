"""Names oneDNN's kernels in a graph. TensorFlow's own switch may be off, and never reaches a loop's body."""

import functools
import os
import platform
from collections.abc import Iterator
from typing import Any

import tensorflow as tf
from tensorflow.python.framework import kernels

from tff_lite.local.function_defs import Shapes, add_integers, add_node, redirect

_PRODUCTS = ("MatMul", "BatchMatMulV2", "Einsum")
_NORMALIZATIONS = ("FusedBatchNormV3", "FusedBatchNormGradV3")
_POOLS = ("AvgPool", "AvgPoolGrad", "AvgPool3D", "AvgPool3DGrad", "MaxPool", "MaxPool3D")
_DEPTHWISE = tuple(f"DepthwiseConv2dNative{part}" for part in ("", "BackpropInput", "BackpropFilter"))
# Where each finds its images and its filter: among its inputs, or (-1) in its result.
_CONVOLUTIONS = {
    "Conv2D": (0, 1), "Conv2DBackpropInput": (-1, 1), "Conv2DBackpropFilter": (0, -1),
    "Conv3D": (0, 1), "Conv3DBackpropInputV2": (-1, 1), "Conv3DBackpropFilterV2": (0, -1),
}  # fmt: skip


@functools.cache
def is_available() -> bool:
    is_wanted = os.environ.get("TF_ENABLE_ONEDNN_OPTS", "").lower() not in ("0", "false")
    is_x86 = platform.machine().lower() in ("x86_64", "amd64")
    return is_wanted and is_x86 and bool(kernels.get_registered_kernels_for_op("_MklMatMul").kernel)


def name_kernels(graph_def: Any) -> None:
    """`graph_def` needs its shapes."""
    if not is_available():
        return
    compiled = _compiled_by_xla(graph_def)
    for function in graph_def.library.function:
        if function.signature.name not in compiled:
            _name_kernels_of(function)


def _name_kernels_of(function: Any) -> None:
    shapes = Shapes(function)
    nodes = [node for node in function.node_def if "T" in node.attr and node.attr["T"].type == tf.float32]
    for node in nodes:
        if node.op in _PRODUCTS or (node.op == "Transpose" and len(shapes.of(node.input[0])) > 2):
            _rename(node, "_Mkl")
        elif node.op in _NORMALIZATIONS and b"D" not in _data_format(node):  # No depth axis.
            _rename(node, "_MklNative")
    for node in [node for node in nodes if _is_supported_window(node, shapes)]:  # Before any edge moves.
        if node.op == "Conv2D" and shapes.of(f"{node.name}:output:0")[0] <= 1:
            _pad_a_single_image(function, node)
        elif node.op.startswith("MaxPool"):
            _pass_maxima_to_gradients(function, node)
        _rename(node, "_MklNative")


def _rename(node: Any, prefix: str) -> None:
    node.op, node.attr["_kernel"].s = prefix + node.op, b"MklNameChangeOp"


def _data_format(node: Any) -> bytes:
    return node.attr["data_format"].s if "data_format" in node.attr else b""


def _is_supported_window(node: Any, shapes: Shapes) -> bool:
    if node.op not in (*_CONVOLUTIONS, *_DEPTHWISE, *_POOLS) or node.attr["padding"].s == b"EXPLICIT":
        return False
    channels = 1 if _data_format(node).startswith(b"NC") else -1
    if node.op in _POOLS:
        return all(
            node.attr[name].list.i[axis] == 1 for name in ("ksize", "strides") for axis in (0, channels)
        )
    if node.op in _DEPTHWISE:
        return True
    edges = [*node.input, f"{node.name}:output:0"]
    images, weights = (shapes.of(edges[position]) for position in _CONVOLUTIONS[node.op])
    return len(images) == len(weights) > 1 and images[channels] == weights[-2] > 0  # Not in groups.


def _pass_maxima_to_gradients(function: Any, pool: Any) -> None:
    """oneDNN's gradient reads where the maxima were from a second result of the pool."""
    result, op = f"{pool.name}:output:0", f"{pool.op}Grad"
    gradients = [node for node in function.node_def if node.op == op and node.input[1] == result]
    for node in (pool, *gradients):
        node.attr["workspace_enabled"].b = bool(gradients)
    pool.attr.pop("_output_shapes", None)
    for node in gradients:
        node.input.insert(3, f"{pool.name}:workspace:0")
        _rename(node, "_MklNative")


def _pad_a_single_image(function: Any, convolution: Any) -> None:
    """A batch of one gets a kernel that, without AVX-512, is 50 times slower. Others pass uncopied."""

    def add(op: str, *inputs: str, output: str = "output", **dtypes: Any) -> str:
        return f"{add_node(function, f'{convolution.name}/{op}', op, inputs, **dtypes).name}:{output}:0"

    def integers(name: str, values: Any) -> str:
        return add_integers(function, f"{convolution.name}/{name}", values)

    images, result = convolution.input[0], f"{convolution.name}:output:0"
    redirect(function, result, f"{convolution.name}/Slice:output:0")
    one = integers("one", [1, -1, -1, -1])  # As a size, -1 takes all; as a shape, it matches nothing.
    is_one = add("Equal", add("Shape", images, T=tf.float32), one, output="z", T=tf.int32)
    column = add("ExpandDims", is_one, integers("axis", 1), T=tf.bool)
    margins = add("SelectV2", column, integers("after", [0, 1]), integers("none", 0), T=tf.int32)
    convolution.input[0] = add("Pad", images, margins, T=tf.float32)
    convolution.attr.pop("_output_shapes", None)
    size = add("Select", is_one, one, integers("all", [-1] * 4), T=tf.int32)
    add("Slice", result, integers("start", [0] * 4), size, T=tf.float32, Index=tf.int32)


def _compiled_by_xla(graph_def: Any) -> set[str]:
    """The names of functions with `jit_compile`, and of all that they call. XLA has its own kernels."""
    functions = {function.signature.name: function for function in graph_def.library.function}
    waiting = [name for name, found in functions.items() if _must_compile(found)]
    compiled = set()
    while waiting:
        if (name := waiting.pop()) in functions and name not in compiled:
            compiled.add(name)
            waiting.extend(_callees(functions[name]))
    return compiled


def _must_compile(function: Any) -> bool:
    return "_XlaMustCompile" in function.attr and function.attr["_XlaMustCompile"].b


def _callees(function: Any) -> Iterator[str]:
    for node in function.node_def:
        yield node.op
        for attribute in node.attr.values():
            yield from (called.name for called in (attribute.func, *attribute.list.func))
