"""Splits a central data set over simulated clients. Every example goes to exactly one client.

`examples` is an array, or a tuple or dict of them. `label` is the labels' key or position: by default
position 1 of a tuple, or a dict's "label" or "y". Clients are numbered from 0.
"""

from collections.abc import Mapping
from typing import Any

import numpy as np

from tff_lite.simulation.datasets.client_data import ClientData, whole_number
from tff_lite.simulation.datasets.columns import conform, pack, spec_of
from tff_lite.simulation.datasets.readers import InMemory
from tff_lite.simulation.datasets.splits import is_missing


def iid(examples: Any, num_clients: int, *, seed: int = 0) -> ClientData:
    """Random clients of equal size, to within one example."""
    pool = _Pool(examples, seed)
    pool.require(num_clients, 1)
    return pool.deal(np.arange(pool.size) % num_clients, num_clients)


def dirichlet(
    examples: Any, num_clients: int, alpha: float, *, label: Any = None, min_size: int = 1, seed: int = 0
) -> ClientData:
    """Shares out each label in proportions drawn from Dirichlet(`alpha`): the smaller, the more skewed.

    Clients with fewer than `min_size` examples are filled up from the largest ones.
    """
    pool = _Pool(examples, seed)
    pool.require(num_clients, min_size)
    labels = pool.classes(label)
    owners = np.empty(pool.size, int)
    for rows in _rows_by_class(labels):
        owners[rows] = np.repeat(np.arange(num_clients), pool.shares(len(rows), num_clients, alpha))

    sizes = np.bincount(owners, minlength=num_clients)
    deficits = np.maximum(min_size - sizes, 0)
    by_owner = np.argsort(owners, kind="stable")
    rank_in_client = np.arange(pool.size) - np.repeat(np.cumsum(sizes) - sizes, sizes)
    spare = by_owner[np.argsort(-rank_in_client, kind="stable")[: deficits.sum()]]
    owners[spare[np.argsort(labels[spare], kind="stable")]] = np.repeat(np.arange(num_clients), deficits)
    return pool.deal(owners, num_clients)


def by_quantity(
    examples: Any, num_clients: int, alpha: float, *, min_size: int = 1, seed: int = 0
) -> ClientData:
    """Random clients of `min_size` examples, plus a share of the rest drawn from Dirichlet(`alpha`)."""
    pool = _Pool(examples, seed)
    pool.require(num_clients, min_size)
    sizes = min_size + pool.shares(pool.size - num_clients * min_size, num_clients, alpha)
    return pool.deal(np.repeat(np.arange(num_clients), sizes), num_clients)


def shards(
    examples: Any, num_clients: int, shards_per_client: int = 2, *, label: Any = None, seed: int = 0
) -> ClientData:
    """Sorts by label, cuts into equal shards and deals them at random, as in the FedAvg paper."""
    pool = _Pool(examples, seed)
    pool.require(num_clients, whole_number("shards_per_client", shards_per_client, 1))
    count = num_clients * shards_per_client
    owner_of_shard = pool.rng.permutation(count) % num_clients
    owners = np.empty(pool.size, int)
    by_label = np.argsort(pool.classes(label), kind="stable")
    owners[by_label] = owner_of_shard[np.arange(pool.size) * count // pool.size]
    return pool.deal(owners, num_clients)


def k_labels(
    examples: Any, num_clients: int, labels_per_client: int, *, label: Any = None, seed: int = 0
) -> ClientData:
    """Gives every client exactly `labels_per_client` labels. A label's holders share it equally."""
    pool = _Pool(examples, seed)
    pool.require(num_clients, whole_number("labels_per_client", labels_per_client, 1))
    classes = _rows_by_class(pool.classes(label))
    if not labels_per_client <= len(classes) <= num_clients * labels_per_client:
        raise ValueError(
            f"{num_clients} clients with {labels_per_client} labels each cannot hold exactly the "
            f"{len(classes)} labels. Change `labels_per_client` or `num_clients`."
        )
    holders: list[list[int]] = [[] for _ in classes]
    times_held, room = np.zeros(len(classes)), np.array([len(rows) for rows in classes])
    for client in range(num_clients):
        priority = np.where(times_held < room, times_held + pool.rng.random(len(classes)), np.inf)
        for chosen in np.argsort(priority)[:labels_per_client]:
            if times_held[chosen] == room[chosen]:
                raise ValueError(
                    f"The rarer labels have too few examples to give {num_clients} clients "
                    f"{labels_per_client} labels each. Lower `labels_per_client` or `num_clients`."
                )
            times_held[chosen] += 1
            holders[chosen].append(client)
    owners = np.empty(pool.size, int)
    for rows, clients in zip(classes, holders, strict=True):
        owners[rows] = np.resize(clients, len(rows))
    return pool.deal(owners, num_clients)


def by_column(examples: Any, column: Any) -> ClientData:
    """One client for each value, which is its id. `column` is a key or position, or an array of ids."""
    pool = _Pool(examples, None)
    values = pool.column(column) if np.isscalar(column) else _Pool(column, None).columns[0]
    if values.shape != (pool.size,) or is_missing(values).any():
        raise ValueError(f"`column` must have one id for each of the {pool.size} examples, and none missing.")
    ids, owners = np.unique(values, return_inverse=True)
    return pool.deal(owners, [id_.decode() if isinstance(id_, bytes) else id_ for id_ in ids.tolist()])


def label_counts(data: ClientData, label: Any = None) -> Any:
    """A DataFrame with a row for each client and a column for each label."""
    import pandas as pd

    columns = [_pick(data.arrays(client), label) for client in data]
    labels, codes = np.unique(_as_classes(np.concatenate(columns)), return_inverse=True)
    counts = np.zeros((len(data), len(labels)), int)
    np.add.at(counts, (np.repeat(np.arange(len(data)), list(map(len, columns))), codes), 1)
    names = [name.decode() if isinstance(name, bytes) else name for name in labels.tolist()]
    return pd.DataFrame(counts, pd.Index(data.client_ids, name="client"), pd.Index(names, name="label"))


def plot_labels(data: ClientData, label: Any = None, *, max_clients: int = 50, ax: Any = None) -> Any:
    """Draws a stacked bar of labels for each of the first `max_clients` clients, and returns the axes."""
    counts = label_counts(data.select(data.client_ids[:max_clients]), label)
    ax = counts.plot.bar(stacked=True, width=0.9, ax=ax, ylabel="examples", legend=False, cmap="turbo")
    if len(counts) < len(data):
        ax.set_title(f"The first {len(counts)} of {len(data):,} clients")
    if len(counts.columns) <= 20:
        ax.legend(title="label", loc="upper left", bbox_to_anchor=(1, 1))
    ax.figure.tight_layout()
    return ax


class _Pool:
    """The examples, seen in one random order (or in their own, without a seed)."""

    def __init__(self, examples: Any, seed: int | None) -> None:
        self.spec = spec_of("all", examples)
        self.columns = conform("all", examples, self.spec)
        self.size = len(self.columns[0])
        self.rng = np.random.default_rng(seed)
        self._order = np.arange(self.size) if seed is None else self.rng.permutation(self.size)

    def require(self, num_clients: int, each: int) -> None:
        needed = whole_number("num_clients", num_clients, 1) * whole_number("min_size", each, 0)
        if needed > self.size:
            raise ValueError(
                f"{num_clients:,} clients of at least {each:,} examples need {needed:,}, "
                f"but there are only {self.size:,}."
            )

    def column(self, key: Any) -> np.ndarray:
        return _pick(pack(self.spec, self.columns), key)[self._order]

    def classes(self, label: Any) -> np.ndarray:
        return np.unique(_as_classes(self.column(label)), return_inverse=True)[1]

    def shares(self, total: int, count: int, alpha: float) -> np.ndarray:
        """`count` whole numbers that add up to `total`. A random offset keeps the rounding unbiased."""
        if not 0 < alpha < np.inf:
            raise ValueError(f"`alpha` must be a positive number, but is {alpha}.")
        ends = np.cumsum(self.rng.dirichlet(np.full(count, alpha)))[:-1] * total + self.rng.random()
        return np.diff(np.minimum(ends.astype(int), total), prepend=0, append=total)

    def deal(self, owners: np.ndarray, clients: int | list[Any]) -> ClientData:
        ids = clients if isinstance(clients, list) else list(range(clients))
        rows = self._order[np.argsort(owners, kind="stable")]
        cuts = np.cumsum(np.bincount(owners, minlength=len(ids)))[:-1]
        parts = zip(*(np.split(column[rows], cuts) for column in self.columns), strict=True)
        return ClientData(ids, InMemory(self.spec, dict(zip(ids, map(list, parts), strict=True))))


def _pick(examples: Any, key: Any) -> np.ndarray:
    if isinstance(examples, Mapping):
        keys, defaults = list(examples), ["label", "y"]
    else:
        keys, defaults = list(range(len(examples))) if isinstance(examples, tuple) else [], [1]  # type: ignore[list-item]
    for candidate in defaults if key is None else [key]:
        if candidate in keys:
            return examples[candidate]
    raise ValueError(f"The examples have no column {defaults[0] if key is None else key!r}, only {keys}.")


def _as_classes(labels: np.ndarray) -> np.ndarray:
    if labels.ndim == 1:
        return labels
    if labels.shape[1:] == (1,):
        return labels[:, 0]
    if labels.ndim == 2 and labels.dtype != object and np.allclose(labels.sum(axis=1), 1):
        return labels.argmax(axis=1)
    raise ValueError(f"A label must be one value or a one-hot vector, but has shape {labels.shape[1:]}.")


def _rows_by_class(classes: np.ndarray) -> list[np.ndarray]:
    return np.split(np.argsort(classes, kind="stable"), np.cumsum(np.bincount(classes))[:-1])
