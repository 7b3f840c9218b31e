"""Nodes as protocol buffers: a flat table, children first, with the root as the outer message."""

from collections.abc import Callable
from typing import Any

import numpy as np
import tensorflow as tf

from tff_lite.ir import nodes
from tff_lite.ir.nodes import Node
from tff_lite.types import ClientStates, ClientStatesType, FunctionType, TensorType
from tff_lite.types.schema import FormatError, new_message
from tff_lite.types.serialization import read_type, write_type


def write_array(array: Any) -> bytes:
    dtype = TensorType(array.dtype).spec.dtype
    return tf.make_tensor_proto(np.asarray(array), dtype).SerializeToString()


def read_array(data: bytes) -> np.ndarray:
    return tf.make_ndarray(type(tf.make_tensor_proto(0)).FromString(data))


def write_node(root: Node) -> Any:
    table = new_message("Computation")
    numbers: dict[Node, int] = {}

    def number(node: Node) -> int:
        if node not in numbers:
            children = list(map(number, node.children))
            _write_one(node, table.nodes.add(children=children))
            numbers[node] = len(numbers)
        return numbers[node]

    table.children.extend(list(map(number, root.children)))
    _write_one(root, table)
    return table


def _write_one(node: Node, proto: Any) -> None:
    if not node.children:
        write_type(node.type_signature, proto.type)
    match node:
        case nodes.Reference():
            proto.reference.uri = node.name
        case nodes.Selection():
            proto.selection.index = node.index
        case nodes.Struct():
            proto.struct.SetInParent()
            proto.struct.names.extend(name or "" for name in node.names)
        case nodes.Call():
            proto.call.SetInParent()
        case nodes.Lambda():
            getattr(proto, "lambda").uri = node.parameter_name or ""
            if node.parameter_type is not None:
                write_type(node.parameter_type, proto.type)
        case nodes.Block():
            proto.block.SetInParent()
            proto.block.names.extend(name for name, _ in node.locals)
        case nodes.Intrinsic():
            proto.intrinsic.uri = node.uri
        case nodes.Data():
            proto.data.uri = node.uri
        case nodes.Literal():
            proto.literal = write_array(node.value) if isinstance(node.value, np.ndarray) else b""
        case nodes.CompiledComputation():
            node.graph.write(proto.tensorflow)


def read_node(root: Any, read_graph: Callable[[Any, FunctionType], nodes.Graph]) -> Node:
    table: list[Node] = []
    for proto in (*root.nodes, root):
        if any(index >= len(table) for index in proto.children):
            raise FormatError("A stored computation is malformed: a node comes before its parts.")
        table.append(_read_one(proto, [table[index] for index in proto.children], read_graph))
    return table[-1]


def _read_one(
    proto: Any, children: list[Node], read_graph: Callable[[Any, FunctionType], nodes.Graph]
) -> Node:
    found = read_type(proto.type) if proto.HasField("type") else None
    match proto.WhichOneof("computation"), children:
        case "reference", []:
            return nodes.Reference(proto.reference.uri, found)
        case "selection", [source]:
            return nodes.Selection(source, index=proto.selection.index)
        case "struct", _:
            return nodes.Struct(zip((name or None for name in proto.struct.names), children, strict=True))
        case "call", [_] | [_, _]:
            return nodes.Call(*children)
        case "lambda", [result]:
            return nodes.Lambda(getattr(proto, "lambda").uri or None, found, result)
        case "block", [*values, result]:
            return nodes.Block(zip(proto.block.names, values, strict=True), result)
        case "intrinsic", []:
            return nodes.Intrinsic(proto.intrinsic.uri, found)
        case "data", []:
            return nodes.Data(proto.data.uri, found)
        case "literal", []:
            value = ClientStates(found) if isinstance(found, ClientStatesType) else read_array(proto.literal)
            return nodes.Literal(value, found)
        case "tensorflow", [] if isinstance(found, FunctionType):
            return nodes.CompiledComputation(read_graph(proto.tensorflow, found))
    raise FormatError("A stored computation is malformed: a node is of no known kind.")
