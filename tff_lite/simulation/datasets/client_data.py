"""`ClientData`: a population of clients, each with its own examples."""

import collections
import functools
import hashlib
import numbers
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from tff_lite.simulation.datasets import readers, splits, steps
from tff_lite.simulation.datasets.columns import pack
from tff_lite.simulation.datasets.pipeline import ClientDataset, Pipeline, describe
from tff_lite.simulation.datasets.readers import InMemory, OnDemand, Reader, Streamed
from tff_lite.simulation.datasets.steps import Draw

_FINGERPRINTED_CLIENTS = 16


class UnknownClientError(KeyError, ValueError):
    __str__ = ValueError.__str__


class ClientData(readers.DropsCaches):
    """Examples by client. Build one with a `from_*` method; `data[client_id]` is one client's data.

    Methods return new objects and leave this one as it is. `shuffle`, `repeat`, `take` and `batch` mean
    what they do in `tf.data`, for each client, and copy no examples.

    Attributes:
        client_ids: The clients' ids. Treat the list as read-only.
    """

    def __init__(self, client_ids: Iterable[Hashable], reader: Reader | Pipeline) -> None:
        self.client_ids: list[Any] = list(client_ids)
        self._pipeline = reader if isinstance(reader, Pipeline) else Pipeline(reader)
        self._times_drawn: dict[Hashable, int] | None = {} if self._pipeline.shuffles else None
        self._round = Draw(0, "")

    @staticmethod
    def from_arrays(clients: Mapping[Any, Any]) -> "ClientData":
        """From `{client_id: arrays}`: an array, or a tuple or dict of them, with examples on axis 0."""
        if not isinstance(clients, Mapping):
            raise TypeError(f"`clients` must map client ids to arrays, but is a {type(clients).__name__}.")
        return ClientData(_distinct(clients), InMemory.of(clients))

    @staticmethod
    def from_function(client_ids: Iterable[Hashable], fn: Callable[[Any], Any]) -> "ClientData":
        """Calls `fn(client_id)` for arrays or a `tf.data.Dataset` each time a worker needs that client."""
        ids = _distinct(client_ids)
        if isinstance(first := fn(ids[0]), tf.data.Dataset):
            return ClientData(ids, Streamed(first.element_spec, fn))
        return ClientData(ids, OnDemand.of(ids, fn))

    @staticmethod
    def from_clients_and_tf_fn(
        client_ids: Iterable[str], serializable_dataset_fn: Callable[[tf.Tensor], tf.data.Dataset]
    ) -> "ClientData":
        """From a traceable function of the client's id, which it gets as a string tensor."""
        return ClientData.from_function(client_ids, readers.TracedOnce(serializable_dataset_fn))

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

    def __getitem__(self, client_id: Hashable) -> ClientDataset:
        if client_id not in self._known:
            raise self._unknown(client_id)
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
        if client_id not in self._known:
            raise self._unknown(client_id)
        return pack(reader.spec, reader.read(client_id))

    def num_examples(self, client_id: Hashable) -> int:
        """Counts before `batch` and the other steps. Reads the client if its source keeps no count."""
        if client_id not in self._known:
            raise self._unknown(client_id)
        reader = self._pipeline.reader
        if isinstance(reader, Streamed):
            return sum(1 for _ in reader.read(client_id))
        count = reader.count(client_id)
        return len(reader.read(client_id)[0]) if count is None else count

    def batch(self, batch_size: int, drop_remainder: bool = False) -> "ClientData":
        return self._then(steps.Batch(whole_number("batch_size", batch_size, 1), drop_remainder))

    def shuffle(self, buffer_size: int | None = None, seed: int | None = None) -> "ClientData":
        """Shuffles anew for each epoch and each use of a client, in orders that a rerun repeats.

        Arrays are always shuffled whole. `buffer_size` bounds the memory for data in `tf.data`.
        """
        if buffer_size is not None:
            buffer_size = whole_number("buffer_size", buffer_size, 1)
        elif steps.is_endless(self._pipeline.steps):
            raise ValueError("Endless data cannot be shuffled whole. Call `shuffle` before `repeat`.")
        return self._then(steps.Shuffle(buffer_size, seed))

    def repeat(self, count: int | None = None) -> "ClientData":
        """Makes `count` epochs. Without a count it never ends, so `take` must follow."""
        return self._then(steps.Repeat(None if count in (None, -1) else whole_number("count", count, 0)))

    def take(self, count: int) -> "ClientData":
        """Keeps each client's first `count` elements, or all for -1."""
        return self if count == -1 else self._then(steps.Take(whole_number("count", count, 0)))

    def preprocess(self, preprocess_fn: Callable[[tf.data.Dataset], tf.data.Dataset]) -> "ClientData":
        """Passes each client's dataset through any `tf.data` code, which is traced once."""
        return self._then(steps.Preprocess(preprocess_fn))

    def map_arrays(self, fn: Callable[..., Any], *, with_id: bool = False) -> "ClientData":
        """Replaces each client's arrays by `fn(arrays)`, or `fn(client_id, arrays)` if `with_id`.

        Data in memory is converted now; other data, whenever it is read. Call it before `batch` and the
        other steps. It keeps clients as arrays, which train faster than `preprocess`'s datasets.
        """
        if self._pipeline.steps:
            raise ValueError(
                "Call `map_arrays` before `shuffle`, `repeat`, `take`, `batch` and `preprocess`."
            )
        return self._transform("map_arrays", fn if with_id else functools.partial(_without_id, fn))

    def cache(self) -> "ClientData":
        """Reads every client into memory."""
        reader = self._array_reader("cache")
        return self._with_reader(
            self, InMemory(reader.spec, {client: reader.read(client) for client in self})
        )

    def for_round(self, round_num: int, seed: int | None = None) -> "ClientData":
        """A view whose shuffles depend on the seed, the round and the client alone, for resumable runs.

        `seed` serves the `shuffle` steps that were given none.
        """
        view = object.__new__(ClientData)  # Shares the ids: there may be millions.
        vars(view).update(vars(self), _known=self._known, _times_drawn=None)
        if self._pipeline.shuffles:
            view._round = Draw(seed or 0, f"round {round_num}")
        return view

    def select(self, client_ids: Iterable[Hashable]) -> "ClientData":
        """Keeps only these clients."""
        ids = _distinct(client_ids)
        for client in ids:
            if client not in self._known:
                raise self._unknown(client)
        return ClientData(ids, self._pipeline)

    def pooled(self) -> "ClientData":
        """All examples as the one client "pooled", with the same steps. Arrays are joined in memory."""
        reader = self._pipeline.reader
        if isinstance(reader, Streamed):
            return self._with_reader(
                ["pooled"], Streamed(reader.spec, functools.partial(_chain, reader, self))
            )
        columns = [np.concatenate(parts) for parts in zip(*map(reader.read, self), strict=True)]
        return self._with_reader(["pooled"], InMemory(reader.spec, {"pooled": columns}))

    def leave_out(self, *client_ids: Hashable) -> tuple["ClientData", "ClientData"]:
        """Returns the other clients, and these."""
        test = self.select(client_ids)
        if len(test) == len(self):
            raise ValueError("Leaving out every client leaves none to train on.")
        return ClientData((client for client in self if client not in test), self._pipeline), test

    def train_test_client_split(
        self, num_test_clients: int, seed: int | None = None
    ) -> tuple["ClientData", "ClientData"]:
        """Holds out whole clients, chosen at random. The training side keeps a client with examples."""
        if not 0 < whole_number("num_test_clients", num_test_clients, 1) < len(self):
            raise ValueError(f"`num_test_clients` is {num_test_clients}, but there are {len(self)} clients.")
        shuffled = self._shuffled_ids(seed or 0)
        kept = next((client for client in reversed(shuffled) if self.num_examples(client)), None)
        if kept is None:
            raise ValueError("No client has any examples.")
        shuffled.remove(kept)
        chosen = set(shuffled[:num_test_clients])
        return self.leave_out(*(client for client in self if client in chosen))

    def train_test_split(
        self, test_fraction: float = 0.2, *, stratify: Any = None, group: Any = None, seed: int = 0
    ) -> tuple["ClientData", "ClientData"]:
        """Holds out a share of every client's examples.

        Args:
            test_fraction: The share of examples, or of groups, to hold out.
            stratify: The column, or position in a tuple, whose classes keep their proportions.
            group: The column whose rows stay on one side, such as a patient's id, even across clients.
            seed: With the client's id, decides the split.
        """
        if not 0 < test_fraction < 1:
            raise ValueError(f"`test_fraction` must be between 0 and 1, but is {test_fraction}.")
        reader = self._array_reader("train_test_split")
        keys = list(range(len(reader.spec)) if isinstance(reader.spec, tuple) else [])
        keys = list(reader.spec) if isinstance(reader.spec, Mapping) else keys
        for name, key in ("stratify", stratify), ("group", group):
            if key is not None and key not in keys:
                raise ValueError(f"`{name}` is {key!r}, but the examples' columns are {keys}.")
        shared = None
        if group is not None and isinstance(reader, InMemory):
            sites = collections.Counter(name for c in self for name in set(self.arrays(c)[group].tolist()))
            shared = frozenset(name for name, count in sites.items() if count > 1)
        side = splits.HoldOut(test_fraction, stratify, group, seed, shared).side
        train, test = (self._transform("train_test_split", functools.partial(side, t)) for t in (False, True))
        return train, test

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
            return _joined([self.create_tf_dataset_for_client(client) for client in ids])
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

    def _unknown(self, client_id: Hashable) -> UnknownClientError:
        some = ", ".join(map(repr, self.client_ids[:5])) + (", ..." if len(self) > 5 else "")
        return UnknownClientError(f"There is no client {client_id!r}. The ids are {some}.")

    def _shuffled_ids(self, seed: int | None) -> list[Any]:
        return [self.client_ids[i] for i in np.random.default_rng(seed).permutation(len(self)).tolist()]

    def _then(self, step: steps.Step) -> "ClientData":
        return ClientData(self.client_ids, Pipeline(self._pipeline.reader, (*self._pipeline.steps, step)))

    def _with_reader(self, client_ids: Iterable[Hashable], reader: Reader) -> "ClientData":
        return ClientData(client_ids, Pipeline(reader, self._pipeline.steps))

    def _transform(self, method: str, fn: readers.Transform) -> "ClientData":
        return self._with_reader(self, readers.transformed(self._array_reader(method), self, fn))

    def _array_reader(self, method: str) -> InMemory | OnDemand:
        if isinstance(reader := self._pipeline.reader, Streamed):
            raise TypeError(f"`{method}` needs arrays, but these clients are datasets. Use `preprocess`.")
        return reader


def whole_number(name: str, value: Any, least: int) -> int:
    if not isinstance(value, numbers.Integral) or value < least:
        raise ValueError(f"`{name}` must be a whole number of at least {least}, but is {value!r}.")
    return int(value)


def _distinct(client_ids: Iterable[Hashable]) -> list[Any]:
    if isinstance(client_ids, str):
        raise TypeError(f"`client_ids` must be a list of ids, but is the one string {client_ids!r}.")
    ids = list(client_ids)
    if not ids:
        raise ValueError("There are no clients.")
    if len(set(map(str, ids))) < len(ids):
        [(name, _)] = collections.Counter(map(str, ids)).most_common(1)
        raise ValueError(f"Client ids must differ, also as text, but several are {name!r}.")
    return ids


def _without_id(fn: Callable[[Any], Any], client: Hashable, examples: Any) -> Any:
    return fn(examples)


def _chain(reader: Streamed, clients: Iterable[Hashable], _: Any) -> tf.data.Dataset:
    return _joined([reader.read(client) for client in clients])


def _joined(datasets: Sequence[tf.data.Dataset]) -> tf.data.Dataset:
    return tf.data.Dataset.from_tensor_slices(datasets).flat_map(lambda dataset: dataset)
