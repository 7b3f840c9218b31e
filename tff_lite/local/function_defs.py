"""Reads and edits a `FunctionDef`. An edge in one reads "argument" or "node:output:index"."""

from collections.abc import Sequence
from typing import Any

import tensorflow as tf


class Shapes:
    """The shapes that a function records. An axis of unknown length has length 0."""

    def __init__(self, function: Any) -> None:
        arguments = function.signature.input_arg
        attributes = {node.name: node.attr for node in function.node_def}
        attributes |= {arguments[index].name: found.attr for index, found in function.arg_attr.items()}
        self._by_output = {
            (name, port): [max(axis.size, 0) for axis in shape.dim]
            for name, attr in attributes.items()
            if "_output_shapes" in attr
            for port, shape in enumerate(attr["_output_shapes"].list.shape)
            if not shape.unknown_rank
        }

    def of(self, edge: str) -> list[int]:
        """An unknown rank reads as a vector of unknown length."""
        name, *port = edge.split(":")
        return self._by_output.get((name, int(port[-1]) if port else 0), [0])


def add_node(function: Any, name: str, op: str, inputs: Sequence[str], **dtypes: Any) -> Any:
    node = function.node_def.add(name=name, op=op, input=inputs)
    for attribute, dtype in dtypes.items():
        node.attr[attribute].type = tf.as_dtype(dtype).as_datatype_enum
    return node


def add_integers(function: Any, name: str, values: Any) -> str:
    node = add_node(function, name, "Const", [], dtype=tf.int32)
    node.attr["value"].tensor.CopyFrom(tf.make_tensor_proto(values, tf.int32))
    return f"{name}:output:0"


def redirect(function: Any, old: str, new: str) -> None:
    for node in function.node_def:
        if old in node.input:
            node.input[:] = [new if edge == old else edge for edge in node.input]
    for name in [name for name, edge in function.ret.items() if edge == old]:
        function.ret[name] = new
