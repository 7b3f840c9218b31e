"""A reader followed by steps, and the small object that stands for one client of it."""

import functools
import itertools
from collections.abc import Hashable, Iterator
from typing import Any

import numpy as np
import tensorflow as tf

from tff_lite.local.sources import RowForm, Rows, SequenceSource
from tff_lite.simulation.datasets import steps as steps_lib
from tff_lite.simulation.datasets.columns import leaves, map_leaves, pack
from tff_lite.simulation.datasets.readers import DropsCaches, Reader, Streamed, trace
from tff_lite.simulation.datasets.steps import Batch, Draw, Shuffle, Step

_ANY_DRAW = Draw(0, "")
_INDICES = tf.TensorSpec([None], tf.int64)


class Pipeline(DropsCaches):
    """All that clients share. Steps run on row numbers for as long as they can, and then in `tf.data`."""

    def __init__(self, reader: Reader, steps: tuple[Step, ...] = ()) -> None:
        self.reader, self.steps = reader, steps
        self.shuffles = any(isinstance(step, Shuffle) for step in steps)
        self._is_endless = steps_lib.is_endless(steps)
        indexable = 0 if isinstance(reader, Streamed) else steps_lib.count_indexable(steps)
        self._indexed, self._streamed = steps[:indexable], steps[indexable:]
        self.gives_rows = not self._streamed and not isinstance(reader, Streamed)

        batch = next((step for step in self._indexed if isinstance(step, Batch)), None)
        self._form = RowForm.BATCHES if batch else RowForm.SINGLES
        self._indexed_spec = reader.spec
        if batch:
            size = batch.size if batch.drop_remainder else None
            self._indexed_spec = map_leaves(lambda s: tf.TensorSpec([size, *s.shape], s.dtype), reader.spec)
        self.element_spec = self._indexed_spec
        if self._streamed:
            self.element_spec = self._build.structured_outputs.element_spec

    def open(self, client: Hashable, draw: Draw) -> Rows | tf.data.Dataset:
        if self.gives_rows:
            return self._rows(client, draw)
        if self._is_endless:
            raise ValueError("`repeat()` without a count never ends. Give it one, or follow it with `take`.")
        return self.dataset(client, draw)

    def dataset(self, client: Hashable, draw: Draw) -> tf.data.Dataset:
        if isinstance(self.reader, Streamed):
            dataset = self.reader.read(client)
            return self._build(self._seeds(draw), dataset) if self.steps else dataset
        return self._build(*self._graph_inputs(client, draw))

    def dataset_in_graph(self, client_id: tf.Tensor, lookup: Any) -> tf.data.Dataset:
        """Like `dataset`, for a symbolic id. `lookup` turns an id's bytes into the client and its draw."""
        if isinstance(self.reader, Streamed):
            dataset = self.reader.build(client_id)
            seeds = tf.zeros([len(self._streamed)], tf.int64)
            if self.shuffles:
                seeds = tf.numpy_function(lambda key: self._seeds(lookup(key)[1]), [client_id], tf.int64)
            return self._build(seeds, dataset)
        dtypes = [spec.dtype for spec in self._build.structured_input_signature[0]]
        return self._build(
            *tf.numpy_function(lambda key: self._graph_inputs(*lookup(key)), [client_id], dtypes)
        )

    def cost(self, client: Hashable) -> int | None:
        rows = self.reader.count(client)
        return rows if rows is None else self._layouts[rows][2]

    @functools.cached_property
    def _layouts(self) -> "_Layouts":
        return _Layouts(self._indexed)

    def _rows(self, client: Hashable, draw: Draw) -> Rows:
        columns = self.reader.read(client)
        if self.shuffles:
            shuffled, sizes = steps_lib.arrange(self._indexed, len(columns[0]), draw)
            return Rows(columns, sizes, shuffled, self._form)
        order, sizes, _ = self._layouts[len(columns[0])]
        return Rows(columns, sizes, order, self._form)

    def _seeds(self, draw: Draw) -> np.ndarray:
        keys = [
            draw.random_bytes(step, position, 4) if isinstance(step, Shuffle) else bytes(4)
            for position, step in enumerate(self._streamed, len(self._indexed))
        ]
        return np.frombuffer(b"".join(keys), "<u4").astype(np.int64)

    def _graph_inputs(self, client: Hashable, draw: Draw) -> list[np.ndarray]:
        columns, sizes, order, _ = self._rows(client, draw)
        order = np.arange(len(columns[0])) if order is None else order
        return [self._seeds(draw), order, np.array(sizes, np.int64), *columns]

    @functools.cached_property
    def _build(self) -> Any:
        """Builds any client's dataset in one graph call, so that the user's functions are traced once."""
        if isinstance(self.reader, Streamed):
            return trace(self._finish, _INDICES, tf.data.DatasetSpec(self.reader.spec))
        columns = [tf.TensorSpec([None, *spec.shape], spec.dtype) for spec in leaves(self.reader.spec)]
        return trace(self._slice, _INDICES, _INDICES, _INDICES, *columns)

    def _slice(self, seeds: tf.Tensor, order: tf.Tensor, sizes: tf.Tensor, *columns: tf.Tensor) -> Any:
        def element(start: tf.Tensor, size: tf.Tensor) -> Any:
            rows = order[start] if self._form is RowForm.SINGLES else order[start : start + size]
            pairs = zip(columns, leaves(self._indexed_spec), strict=True)
            return pack(self._indexed_spec, [tf.ensure_shape(tf.gather(c, rows), s.shape) for c, s in pairs])

        if self._indexed:
            bounds = tf.cumsum(sizes, exclusive=True), sizes
            return self._finish(seeds, tf.data.Dataset.from_tensor_slices(bounds).map(element))
        return self._finish(seeds, tf.data.Dataset.from_tensor_slices(pack(self.reader.spec, columns)))

    def _finish(self, seeds: tf.Tensor, dataset: tf.data.Dataset) -> tf.data.Dataset:
        for position, step in enumerate(self._streamed):
            dataset = steps_lib.stream(step, dataset, seeds[position])
        return dataset


class _Layouts(dict[int, tuple[np.ndarray | None, list[int], int]]):
    """Order, sizes and cost by number of rows: without a shuffle, they depend on nothing else."""

    def __init__(self, steps: tuple[Step, ...]) -> None:
        self._steps = steps

    def __missing__(self, rows: int) -> tuple[np.ndarray | None, list[int], int]:
        order, sizes = steps_lib.arrange(self._steps, rows, _ANY_DRAW)
        self[rows] = None if np.array_equal(order, np.arange(rows)) else order, sizes, len(order)
        return self[rows]


class ClientDataset(SequenceSource):
    """One client's data, as `data[client_id]` returns it. Pass it to a computation, or iterate over it.

    Attributes:
        origin: The picklable reader and steps that it shares with the other clients.
        draw: Decides the order of its examples.
    """

    __slots__ = ("_client", "_times_drawn", "draw", "origin")

    def __init__(
        self, origin: Pipeline, client: Hashable, draw: Draw, times_drawn: dict[Hashable, int] | None
    ) -> None:
        self.origin = origin
        self._client = client
        self.draw = draw
        self._times_drawn = times_drawn  # None once the order is fixed.

    @property
    def element_spec(self) -> Any:
        return self.origin.element_spec

    @property
    def client_id(self) -> str:
        return str(self._client)

    @property
    def cost(self) -> int | None:
        return self.origin.cost(self._client)

    def snapshot(self) -> "ClientDataset":
        if self._times_drawn is None:
            return self
        times = self._times_drawn[self._client] = self._times_drawn.get(self._client, 0) + 1
        return ClientDataset(self.origin, self._client, Draw(0, f"{self._client}/draw {times}"), None)

    def open(self) -> Rows | tf.data.Dataset:
        return self.origin.open(self._client, self.draw)

    def to_tf_dataset(self) -> tf.data.Dataset:
        return self.origin.dataset(self._client, self.snapshot().draw)

    def __iter__(self) -> Iterator[Any]:
        """Yields the elements as NumPy values."""
        if not self.origin.gives_rows:
            yield from self.to_tf_dataset().as_numpy_iterator()
            return
        columns, sizes, order, form = self.snapshot().open()
        order = np.arange(len(columns[0])) if order is None else order
        for start, end in itertools.pairwise([0, *itertools.accumulate(sizes)]):
            rows = order[start:end] if form is RowForm.BATCHES else order[start]
            yield pack(self.element_spec, [np.take(column, rows, axis=0) for column in columns])

    def __repr__(self) -> str:
        rows = self.origin.reader.count(self._client)
        size = "" if rows is None else f", {rows:,} examples"
        return f"<ClientDataset {self._client!r}{size}, elements {describe(self.element_spec)}>"


def describe(element_spec: Any) -> str:
    """Such as `(float32[?,784], int32[?])`."""

    class Bare(str):
        __repr__ = str.__str__

    def leaf(spec: Any) -> Any:
        if not isinstance(spec, tf.TensorSpec) or spec.shape.rank is None:
            return spec
        shape = ",".join("?" if size is None else str(size) for size in spec.shape)
        return Bare(f"{spec.dtype.name}[{shape}]" if shape else spec.dtype.name)

    return repr(map_leaves(leaf, element_spec))
