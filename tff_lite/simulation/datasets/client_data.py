"""`ClientData`: a population of clients, each with its own examples."""

import collections
import functools
import numbers
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import tensorflow as tf

from tff_lite.program.files import PathLike
from tff_lite.simulation.datasets import files, readers, splits, sqlite, steps
from tff_lite.simulation.datasets.pipeline import Pipeline
from tff_lite.simulation.datasets.population import Population, joined
from tff_lite.simulation.datasets.readers import InMemory, OnDemand, Reader, Streamed
from tff_lite.simulation.datasets.steps import Draw


class ClientData(Population):
    """Examples by client. Build one with a `from_*` method; `data[client_id]` is one client's data.

    Methods return new objects and leave this one as it is. `shuffle`, `repeat`, `take` and `batch` mean
    what they do in `tf.data`, for each client, and copy no examples.
    """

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

    @staticmethod
    def from_table(source: Any, client: str, **options: Any) -> "ClientData":
        """From a DataFrame, or a CSV or Parquet file, whose column `client` says whose each row is.

        An example is a dict of the other columns: float64 (NaN if missing) or text ("" if missing).
        `options` are `read_table`'s. `load_table` goes on to split and scale.
        """
        from tff_lite.simulation.datasets import tables

        return ClientData.from_arrays(
            tables.arrays_by_client(tables.read_table(source, client, **options), client)
        )

    @staticmethod
    def from_folder(folder: PathLike, **options: Any) -> "ClientData":
        """From one CSV, Parquet or `.npz` file for each client, named after it and read on demand.

        An example is a dict. `options` are `read_table`'s.
        """
        return ClientData(*files.open_folder(Path(folder), options))

    @staticmethod
    def from_images(
        folder: PathLike,
        size: tuple[int, int] | None = None,
        *,
        grayscale: bool = False,
        classes: Sequence[str] | None = None,
    ) -> "ClientData":
        """From `folder/client/class/image`, read on demand. An example is `(pixels in [0, 1], class)`.

        Images are resized to `size`, a height and a width. Classes are numbered in the order of `classes`:
        by default, the sorted names of all clients' folders.
        """
        return ClientData(*files.open_images(Path(folder), size, grayscale, classes))

    @staticmethod
    def from_npz(path: PathLike, client: str = "client") -> "ClientData":
        """From arrays of equal length; `client` holds the ids. An example is a dict of the others."""
        from tff_lite.simulation.datasets import partitioners

        arrays = files.read_npz(Path(path))
        if client not in arrays or len(arrays) < 2:
            raise ValueError(f"{path} needs an array {client!r} of ids and another, but has {list(arrays)}.")
        owners = arrays.pop(client)
        return partitioners.by_column(arrays, owners)

    @staticmethod
    def from_leaf(path: PathLike) -> "ClientData":
        """From a JSON file of the LEAF benchmark, or a folder of them, read now. An example is `(x, y)`."""
        return ClientData(*files.open_leaf(Path(path)))

    @staticmethod
    def from_hdf5(path: PathLike) -> "ClientData":
        """From TFF's layout, `/examples/<client>/<feature>`, read on demand. An example is a dict."""
        return ClientData(*files.open_hdf5(Path(path)))

    @staticmethod
    def from_sqlite(path: PathLike, split: str | None = None, element_spec: Any = None) -> "ClientData":
        """From a file in TFF's SQLite layout, read on demand. `split` is needed if it has several.

        `element_spec` gives the features' shapes and dtypes. Files from `save_to_sql_client_data` record it.
        """
        database = sqlite.Database(Path(path), split)
        if len(database.splits) > 1:
            raise ValueError(f"{path} has the splits {sorted(database.splits)}. Choose one with `split`.")
        return ClientData(sorted(database.counts), database.reader(element_spec))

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
        vars(view).update(self.__getstate__(), _known=self._known, _times_drawn=None)
        if self._pipeline.shuffles:
            view._round = Draw(seed or 0, f"round {round_num}")
        return view

    def select(self, client_ids: Iterable[Hashable]) -> "ClientData":
        """Keeps only these clients."""
        ids = _distinct(client_ids)
        for client in ids:
            self._require(client)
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

    def _then(self, step: steps.Step) -> "ClientData":
        return ClientData(self.client_ids, Pipeline(self._pipeline.reader, (*self._pipeline.steps, step)))

    def _with_reader(self, client_ids: Iterable[Hashable], reader: Reader) -> "ClientData":
        reader.uses_exact_statistics = self.uses_exact_statistics
        return ClientData(client_ids, Pipeline(reader, self._pipeline.steps))

    def _transform(self, method: str, fn: readers.Transform) -> "ClientData":
        return self._with_reader(self, readers.transformed(self._array_reader(method), self, fn))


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
    return joined([reader.read(client) for client in clients])
