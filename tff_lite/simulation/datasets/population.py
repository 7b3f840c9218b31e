"""What can be asked of a `ClientData`, TFF's methods included. `client_data` builds and derives them."""

import functools
import hashlib
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from tff_lite.simulation.datasets import readers, steps
from tff_lite.simulation.datasets.columns import pack
from tff_lite.simulation.datasets.pipeline import ClientDataset, Pipeline, describe
from tff_lite.simulation.datasets.readers import InMemory, OnDemand, Reader, Streamed
from tff_lite.simulation.datasets.steps import Draw

_FINGERPRINTED_CLIENTS = 16


class UnknownClientError(KeyError, ValueError):
    __str__ = ValueError.__str__


class Population(readers.DropsCaches):
    """Client ids, and the pipeline that reads them.

    Attributes:
        client_ids: The clients' ids. Treat the list as read-only.
    """

    def __init__(self, client_ids: Iterable[Hashable], reader: Reader | Pipeline) -> None:
        self.client_ids: list[Any] = list(client_ids)
        self._pipeline = reader if isinstance(reader, Pipeline) else Pipeline(reader)
        self._times_drawn: dict[Hashable, int] | None = {} if self._pipeline.shuffles else None
        self._round = Draw(0, "")

    @property
    def element_spec(self) -> Any:
        """The `tf.TensorSpec`s of one element, which after `batch` is a batch."""
        return self._pipeline.element_spec

    @property
    def is_batched(self) -> bool:
        """Whether `batch` was applied, or else every tensor of an element starts with an unknown axis."""
        if any(isinstance(step, steps.Batch) for step in self._pipeline.steps):
            return True
        return all(spec.shape.rank and spec.shape[0] is None for spec in tf.nest.flatten(self.element_spec))

    @property
    def uses_exact_statistics(self) -> bool:
        """Whether the examples were scaled and encoded with statistics of the data, which are not private."""
        return self._pipeline.reader.uses_exact_statistics

    def __getitem__(self, client_id: Hashable) -> ClientDataset:
        self._require(client_id)
        draw = self._round
        if draw.label:
            draw = Draw(draw.default_seed, f"{client_id}/{draw.label}")
        return ClientDataset(self._pipeline, client_id, draw, self._times_drawn)

    def __len__(self) -> int:
        return len(self.client_ids)

    def __iter__(self) -> Iterator[Any]:
        return iter(self.client_ids)

    def __contains__(self, client_id: Hashable) -> bool:
        return client_id in self._known

    def __repr__(self) -> str:
        return f"<ClientData of {len(self):,} clients, elements {describe(self.element_spec)}>"

    def arrays(self, client_id: Hashable) -> Any:
        """All of a client's examples as NumPy arrays, as they are before `batch` and the other steps."""
        reader = self._array_reader("arrays")
        self._require(client_id)
        return pack(reader.spec, reader.read(client_id))

    def num_examples(self, client_id: Hashable) -> int:
        """Counts before `batch` and the other steps. Reads the client if its source keeps no count."""
        self._require(client_id)
        reader = self._pipeline.reader
        if isinstance(reader, Streamed):
            return sum(1 for _ in reader.read(client_id))
        count = reader.count(client_id)
        return len(reader.read(client_id)[0]) if count is None else count

    def fingerprint(self) -> str:
        """A digest of ids, sizes, steps and examples, to tell whether a resumed run has the same data.

        It covers every example in memory, those of 16 clients of a lazy source, none of a source of
        `tf.data.Dataset`s, and not the code given to `preprocess`.
        """
        reader, ids = self._pipeline.reader, self.client_ids
        summary = list(map(str, ids)), list(map(reader.count, ids)), self._pipeline.steps, self.element_spec
        digest = hashlib.sha256(repr(summary).encode())
        if not isinstance(reader, Streamed):
            stride = 1 if isinstance(reader, InMemory) else -(-len(ids) // _FINGERPRINTED_CLIENTS)
            for column in (column for client in ids[::stride] for column in reader.read(client)):
                digest.update(repr(column.tolist()).encode() if column.dtype == object else column.tobytes())
        return digest.hexdigest()[:32]

    @property
    def element_type_structure(self) -> Any:
        """TFF's name for `element_spec`."""
        return self.element_spec

    def create_tf_dataset_for_client(self, client_id: Hashable) -> tf.data.Dataset:
        """The client's data as a `tf.data.Dataset`. Computations run faster on `data[client_id]`."""
        return self[client_id].to_tf_dataset()

    def create_tf_dataset_from_all_clients(self, seed: int | None = None) -> tf.data.Dataset:
        """Every client's elements, one client after another in a shuffled order."""
        ids = self._shuffled_ids(seed)
        reader = self._pipeline.reader
        if isinstance(reader, Streamed) and not isinstance(reader.build, readers.TracedOnce):
            return joined([self.create_tf_dataset_for_client(client) for client in ids])
        return tf.data.Dataset.from_tensor_slices(list(map(str, ids))).flat_map(self.serializable_dataset_fn)

    def datasets(self, limit_count: int | None = None, seed: int | None = None) -> Iterator[tf.data.Dataset]:
        """Yields the datasets of up to `limit_count` clients, in a shuffled order."""
        return map(self.create_tf_dataset_for_client, self._shuffled_ids(seed)[:limit_count])

    @functools.cached_property
    def serializable_dataset_fn(self) -> Callable[[tf.Tensor], tf.data.Dataset]:
        """A traceable function from an id to a dataset. For arrays and files it calls into this process."""
        by_name = {str(client).encode(): client for client in self}

        def lookup(name: bytes) -> tuple[Hashable, Draw]:
            client = by_name.get(name, name.decode())
            return client, self[client].snapshot().draw

        return readers.trace(
            lambda client_id: self._pipeline.dataset_in_graph(client_id, lookup), tf.TensorSpec((), tf.string)
        )

    @functools.cached_property
    def dataset_computation(self) -> Any:
        """`serializable_dataset_fn` as a computation of type `(str -> T*)`."""
        from tff_lite.frontend import tf_computation

        return tf_computation(lambda client_id: self.serializable_dataset_fn(client_id), np.str_)

    @functools.cached_property
    def _known(self) -> frozenset[Hashable]:
        return frozenset(self.client_ids)

    def _require(self, client_id: Hashable) -> None:
        if client_id not in self._known:
            some = ", ".join(map(repr, self.client_ids[:5])) + (", ..." if len(self) > 5 else "")
            raise UnknownClientError(f"There is no client {client_id!r}. The ids are {some}.")

    def _shuffled_ids(self, seed: int | None) -> list[Any]:
        return [self.client_ids[i] for i in np.random.default_rng(seed).permutation(len(self)).tolist()]

    def _array_reader(self, method: str) -> InMemory | OnDemand:
        if isinstance(reader := self._pipeline.reader, Streamed):
            raise TypeError(f"`{method}` needs arrays, but these clients are datasets. Use `preprocess`.")
        return reader


def joined(datasets: Sequence[tf.data.Dataset]) -> tf.data.Dataset:
    return tf.data.Dataset.from_tensor_slices(datasets).flat_map(lambda dataset: dataset)
