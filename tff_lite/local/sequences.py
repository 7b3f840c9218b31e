"""Sequences outside a graph. One is held as a `SequenceSource` or a `tf.data.Dataset`."""

import dataclasses
import itertools
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, TypeAlias

import numpy as np
import tensorflow as tf

from tff_lite import types
from tff_lite.ir.serialization import read_array, write_array
from tff_lite.local.graph_sequences import check_element_spec
from tff_lite.local.sources import RowForm, Rows, SequenceSource
from tff_lite.types import SequenceType, Type
from tff_lite.types.values import describe

Opened: TypeAlias = Rows | tf.data.Dataset


@dataclasses.dataclass(frozen=True)
class Listed(SequenceSource):
    """Elements that are already in memory, each as its flat list of arrays."""

    element: Type
    elements: list[list[np.ndarray]]

    @property
    def element_spec(self) -> Any:
        return self.element

    @property
    def cost(self) -> int:
        return sum(len(leaves[0]) if leaves and leaves[0].ndim else 1 for leaves in self.elements)

    def open(self) -> Rows:
        columns = list(zip(*self.elements, strict=True))
        ones = [1] * len(self.elements)
        if (
            columns
            and all(len({array.shape for array in column}) == 1 for column in columns)
            and not self._is_batched()
        ):
            return Rows([np.stack(column) for column in columns], ones, form=RowForm.SINGLES)
        if (
            columns
            and self._is_batched()
            and all(len({array.shape[1:] for array in column}) == 1 for column in columns)
        ):
            return Rows([np.concatenate(column) for column in columns], list(map(len, columns[0])))
        encoded = [
            [write_array(leaves[index]) for leaves in self.elements]
            for index in range(len(self.element.leaf_types))
        ]
        return Rows([np.array(column, object) for column in encoded], ones, form=RowForm.ENCODED)

    def _is_batched(self) -> bool:
        has_rows = types.is_structure_of_tensors(self.element, lambda leaf: bool(leaf.shape))
        return has_rows and all(len(set(map(len, leaves))) == 1 for leaves in self.elements)


@dataclasses.dataclass(frozen=True)
class Reordered(SequenceSource):
    """A source whose fields are named as the computation's are, in another order."""

    source: SequenceSource
    positions: list[int]

    @property
    def element_spec(self) -> Any:
        return self.source.element_spec

    @property
    def client_id(self) -> str | None:
        return self.source.client_id

    @property
    def cost(self) -> int | None:
        return self.source.cost

    def open(self) -> Opened:
        opened = self.source.open()
        if isinstance(opened, Rows):
            return opened._replace(columns=[opened.columns[position] for position in self.positions])
        return opened


class SequenceChecker:
    """Converts users' sequences to one type, checking a spec that clients share only once."""

    def __init__(self, expected: SequenceType) -> None:
        self._expected = expected
        self._spec: Any = self
        self._positions: list[int] | None = None

    def __call__(self, value: Any) -> SequenceSource | tf.data.Dataset:
        if isinstance(value, SequenceSource):
            if value.element_spec is not self._spec:
                positions = check_element_spec(value.element_spec, self._expected)
                self._spec, self._positions = (
                    value.element_spec,
                    None if positions == sorted(positions) else positions,
                )
            return (
                value.snapshot() if self._positions is None else Reordered(value.snapshot(), self._positions)
            )
        if isinstance(value, tf.data.Dataset):
            check_element_spec(value.element_spec, self._expected)
            return value
        if not isinstance(value, Iterable) or isinstance(value, Mapping | str | bytes):
            raise types.MismatchError(
                f"{self._expected} (a dataset, or a list of its elements)", describe(value)
            )
        element, elements = self._expected.element, []
        for index, item in enumerate(value):
            try:
                elements.append(
                    types.flatten_as(item, element, lambda leaf, found: [types.to_array(leaf, found)])
                )
            except types.MismatchError as error:
                raise error.within(index) from None
        return Listed(element, elements)


def open_sequence(sequence: SequenceSource | tf.data.Dataset) -> Opened:
    return sequence.open() if isinstance(sequence, SequenceSource) else sequence


def iterate(sequence: SequenceSource | tf.data.Dataset, element: Type) -> Iterator[list[np.ndarray]]:
    """Yields the arrays of each element."""
    opened = open_sequence(sequence)
    if not isinstance(opened, Rows):
        for item in opened:
            yield [to_host(tensor) for tensor in types.leaves_of(item, element)]
        return
    order = np.arange(sum(opened.sizes)) if opened.order is None else opened.order
    for start, stop in itertools.pairwise([0, *itertools.accumulate(opened.sizes)]):
        if opened.form is RowForm.ENCODED:
            yield [read_array(column[order[start]]) for column in opened.columns]
        else:
            rows = order[start:stop] if opened.form is RowForm.BATCHES else order[start]
            yield [np.asarray(column[rows], column.dtype) for column in opened.columns]


def to_host(value: Any) -> np.ndarray:
    """A tensor or NumPy scalar as an array; a lone string must not become a fixed-width one."""
    if isinstance(value, tf.Tensor):
        value = value.numpy()
    return np.asarray(value, object if isinstance(value, bytes) else None)
