"""A traced function as a `GraphDef` with bindings: the form that is edited, stored and given to sessions."""

import hashlib
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, Self

import tensorflow as tf
from tensorflow.python.eager import context

from tff_lite.ir.serialization import read_array, write_array

_TABLE_DTYPES = (tf.string, tf.int64, tf.int32, tf.float32, tf.float64, tf.bool)


@dataclass
class BoundGraph:
    """A graph and the names of the tensors through which values enter and leave it."""

    graph_def: Any
    parameter: list[str]
    result: list[str]
    captures: dict[str, tf.Tensor]  # Placeholders for eager tensors that the function closed over.

    @classmethod
    def of(cls, function: Any) -> Self:
        graph = function.graph
        captures = {inner.name: outer for outer, inner in graph.captures}
        parameter = [tensor.name for tensor in graph.inputs if tensor.name not in captures]
        return cls(
            graph.as_graph_def(add_shapes=True),
            parameter,
            [tensor.name for tensor in graph.outputs],
            captures,
        )

    def to_function(self, specs: list[tf.TensorSpec]) -> Any:
        def imported(*arguments: tf.Tensor) -> list[tf.Tensor]:
            captured = {name: tf.convert_to_tensor(tensor) for name, tensor in self.captures.items()}
            inputs = dict(zip(self.parameter, arguments, strict=True)) | captured
            return tf.graph_util.import_graph_def(self.graph_def, inputs, self.result, name="") or []

        self._rename_functions()
        for function in self.graph_def.library.function:  # An import does not tell the eager runtime.
            if not context.context().has_function(function.signature.name):
                context.context().add_function_def(function)
        return tf.function(imported, autograph=False).get_concrete_function(*specs)

    def _rename_functions(self) -> None:
        """TensorFlow numbers functions by process, so two different ones may arrive with one name."""
        library = self.graph_def.library
        suffix = hashlib.sha256(library.SerializeToString(deterministic=True)).hexdigest()[:16]
        names = {function.signature.name for function in library.function}
        for node in all_nodes(self.graph_def):
            if node.op in names:
                node.op += suffix
            for attribute in node.attr.values():
                for function in (attribute.func, *attribute.list.func):
                    if function.name in names:
                        function.name += suffix
        for function in library.function:
            function.signature.name += suffix
        library.ClearField("gradient")

    def write(self, proto: Any) -> None:
        graph_def = type(self.graph_def)()
        graph_def.CopyFrom(self.graph_def)
        if any("PyFunc" in node.op for node in all_nodes(graph_def)):
            raise TypeError(
                "A computation that calls Python (tf.py_function, Dataset.from_generator) cannot be "
                "serialized. Use TensorFlow ops, or pass the data in as an argument."
            )
        by_name = {f"{node.name}:0": node for node in graph_def.node}
        for name, tensor in self.captures.items():
            if tensor.dtype == tf.resource:
                keys, values = _export_table(tensor)
                proto.tables.add(binding=name, keys=write_array(keys), values=write_array(values))
            elif tensor.dtype == tf.variant:
                raise TypeError(
                    "A computation that closes over a dataset cannot be serialized. Make it an argument."
                )
            elif by_name[name].op != "Const":  # Small tensors are captured as constants already.
                by_name[name].op = "Const"
                del by_name[name].attr["shape"]
                by_name[name].attr["value"].tensor.CopyFrom(
                    tf.make_tensor_proto(tensor.numpy(), tensor.dtype)
                )
        proto.graph_def = graph_def.SerializeToString(deterministic=True)
        proto.parameter.extend(self.parameter)
        proto.result.extend(self.result)

    @classmethod
    def read(cls, proto: Any) -> Self:
        with tf.init_scope():
            tables = {table.binding: _import_table(table) for table in proto.tables}
        return cls(
            tf.compat.v1.GraphDef.FromString(proto.graph_def),
            list(proto.parameter),
            list(proto.result),
            tables,
        )


def all_nodes(graph_def: Any) -> Iterator[Any]:
    yield from graph_def.node
    for function in graph_def.library.function:
        yield from function.node_def


def _export_table(handle: tf.Tensor) -> tuple[Any, Any]:
    for key_dtype in _TABLE_DTYPES[:3]:  # A handle does not say its dtypes.
        for value_dtype in _TABLE_DTYPES:
            try:
                # A look-up raises on a wrong guess, where an export would abort the process.
                no_keys, default = tf.zeros([0], key_dtype), tf.zeros([], value_dtype)
                tf.raw_ops.LookupTableFindV2(table_handle=handle, keys=no_keys, default_value=default)
            except tf.errors.OpError:
                continue
            keys, values = tf.raw_ops.LookupTableExportV2(
                table_handle=handle, Tkeys=key_dtype, Tvalues=value_dtype
            )
            return keys.numpy(), values.numpy()
    raise TypeError(
        "A computation that closes over a resource other than a lookup table cannot be serialized."
    )


def _import_table(table: Any) -> tf.Tensor:
    keys, values = tf.constant(read_array(table.keys)), tf.constant(read_array(table.values))
    handle = tf.raw_ops.AnonymousHashTable(key_dtype=keys.dtype, value_dtype=values.dtype)
    tf.raw_ops.LookupTableImportV2(table_handle=handle, keys=keys, values=values)
    return handle
