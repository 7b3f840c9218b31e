"""Packs one leaf of several clients into a few tensors, so that a graph can loop over the clients."""

import itertools
import math
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import tensorflow as tf

from tff_lite.local.graph_sequences import GraphSequence, Tensors, leaf_specs
from tff_lite.local.sources import RowForm, Rows
from tff_lite.types import SequenceType, TensorType, Type, to_type
from tff_lite.types.alignment import aligned_empty

_INDICES = tf.TensorSpec([None], tf.int32)

Reader = Callable[[tf.Tensor], Any]


def _joined(arrays: Sequence[np.ndarray]) -> np.ndarray:
    if len(arrays) == 1:
        return arrays[0]
    shape = (sum(map(len, arrays)), *arrays[0].shape[1:])
    return np.concatenate(arrays, out=aligned_empty(shape, arrays[0].dtype))


def _stacked_spec(spec: tf.TensorSpec) -> tf.TensorSpec:
    return tf.TensorSpec(tf.TensorShape([None]).concatenate(spec.shape), spec.dtype)


def _take(values: tf.Tensor, indices: tf.Tensor) -> tf.Tensor:
    return tf.raw_ops.GatherV2(params=values, indices=indices, axis=0)


@dataclass(frozen=True)
class TensorLayout:
    """Tensors of one shape, stacked."""

    def specs(self, leaf: Any) -> list[tf.TensorSpec]:
        return [_stacked_spec(leaf.spec)]

    def pack(self, values: Any) -> Tensors:
        return [_joined([value[None] for value in values]) if isinstance(values, list | tuple) else values]

    def reader(self, tensors: Tensors, leaf: Any) -> Reader:
        return lambda client: _take(tensors[0], client)


@dataclass(frozen=True)
class RowsLayout:
    """Every client's rows end to end, the order to read them in, and where elements and clients start."""

    form: RowForm

    def specs(self, leaf: Any) -> list[tf.TensorSpec]:
        specs = leaf_specs(leaf.element)
        if self.form is RowForm.ENCODED:
            specs = [tf.TensorSpec([], tf.string)] * len(specs)
        elif self.form is RowForm.BATCHES:
            specs = [tf.TensorSpec(spec.shape[1:], spec.dtype) for spec in specs]
        return [*map(_stacked_spec, specs), _INDICES, _INDICES, _INDICES]

    def pack(self, clients: Sequence[Rows]) -> Tensors:
        columns = [_joined(column) for column in zip(*(rows.columns for rows in clients), strict=True)]
        element_starts = np.cumsum(
            [0, *itertools.chain.from_iterable(rows.sizes for rows in clients)], dtype=np.int32
        )
        client_starts = np.cumsum([0, *(len(rows.sizes) for rows in clients)], dtype=np.int32)
        held = np.array([len(rows.columns[0]) if rows.columns else 0 for rows in clients], np.int32)
        first_held, first_read = np.cumsum(held) - held, element_starts[client_starts]
        order = np.arange(first_read[-1]) + np.repeat(first_held - first_read[:-1], np.diff(first_read))
        for index, rows in enumerate(clients):
            if rows.order is not None:
                order[first_read[index] : first_read[index + 1]] = rows.order + first_held[index]
        return [*columns, order.astype(np.int32), element_starts, client_starts]

    def reader(self, tensors: Tensors, leaf: Any) -> Reader:
        *columns, order, element_starts, client_starts = tensors
        starts, sizes = element_starts[:-1, None], (element_starts[1:] - element_starts[:-1])[:, None]
        client_stops = client_starts[1:]

        def read(index: tf.Tensor) -> Tensors:
            if self.form is RowForm.BATCHES:
                rows = tf.raw_ops.Slice(input=order, begin=_take(starts, index), size=_take(sizes, index))
            else:
                rows = _take(order, index)
            element = []
            for column, spec in zip(columns, leaf_specs(leaf.element), strict=True):
                taken = _take(column, rows)
                element.append(
                    tf.io.parse_tensor(taken, spec.dtype) if self.form is RowForm.ENCODED else taken
                )
                element[-1].set_shape(spec.shape)
            return element

        return lambda client: GraphSequence((_take(client_starts, client), _take(client_stops, client)), read)


@dataclass(frozen=True)
class DatasetLayout:
    """A vector of dataset handles."""

    element: Type  # Tells layouts apart, as a spec with dictionaries in it cannot be hashed.
    element_spec: Any = field(compare=False)

    def specs(self, leaf: Any) -> list[tf.TensorSpec]:
        return [tf.TensorSpec([None], tf.variant)]

    def pack(self, datasets: Sequence[tf.data.Dataset]) -> Tensors:
        return [tf.raw_ops.Pack(values=[tf.data.experimental.to_variant(dataset) for dataset in datasets])]

    def reader(self, tensors: Tensors, leaf: Any) -> Reader:
        def read(client: tf.Tensor) -> GraphSequence:
            dataset = tf.data.experimental.from_variant(_take(tensors[0], client), self.element_spec)
            return GraphSequence.of_dataset(dataset.with_options(_as_it_is()), leaf.element)

        return read


def _as_it_is() -> tf.data.Options:
    """Tuning a pipeline takes longer than reading a small client, and other clients keep the cores busy."""
    options = tf.data.Options()
    options.autotune.enabled = False
    options.experimental_optimization.apply_default_optimizations = False
    options.experimental_optimization.inject_prefetch = False
    return options


Layout = TensorLayout | RowsLayout | DatasetLayout


def layout_of(value: Any) -> Layout:
    """`value` is an array or an opened sequence."""
    if isinstance(value, Rows):
        return RowsLayout(value.form)
    if isinstance(value, tf.data.Dataset):
        return DatasetLayout(to_type(value.element_spec), value.element_spec)
    return TensorLayout()


def measure(value: Any) -> tuple[Hashable, int]:
    """Returns a key that is equal for values that can be packed together, and their size in bytes."""
    if isinstance(value, Rows):
        return (value.form, *[column.shape[1:] for column in value.columns]), sum(
            [column.nbytes for column in value.columns]
        )
    if isinstance(value, np.ndarray):
        return value.shape, value.nbytes
    return layout_of(value), 0


def is_regular(leaf: Type) -> bool:
    """Whether every value of this type has one shape, so that many clients' values stack."""
    return isinstance(leaf, TensorType) and leaf.shape is not None and None not in leaf.shape


def regular_bytes(leaves: Iterable[Any]) -> int:
    """The size of one value of each of those leaves that are regular."""
    return sum(leaf.dtype.itemsize * math.prod(leaf.shape) for leaf in leaves if is_regular(leaf))


def sequence_in_graph(opened: Any, leaf: SequenceType) -> GraphSequence:
    """One opened sequence, for TensorFlow code that is running eagerly."""
    layout = layout_of(opened)
    pairs = zip(layout.pack([opened]), layout.specs(leaf), strict=True)
    return layout.reader([tf.convert_to_tensor(value, spec.dtype) for value, spec in pairs], leaf)(
        tf.constant(0)
    )
