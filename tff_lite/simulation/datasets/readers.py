"""Where examples come from: memory, a function that loads arrays, or one that builds a dataset."""

import dataclasses
import functools
from collections.abc import Callable, Hashable, Iterable, Mapping
from typing import Any, Self

import tensorflow as tf

from tff_lite.simulation.datasets.columns import Columns, conform, leaves, pack, spec_of

# Takes a client's id and arrays, and returns other arrays.
Transform = Callable[[Hashable, Any], Any]


class DropsCaches:
    """Pickles without its cached properties, which hold graphs and can be rebuilt."""

    def __getstate__(self) -> dict[str, Any]:
        return {
            name: value
            for name, value in vars(self).items()
            if not isinstance(getattr(type(self), name, None), functools.cached_property)
        }


class _Origin:
    uses_exact_statistics = False


@dataclasses.dataclass(eq=False)
class InMemory(_Origin):
    spec: Any
    clients: dict[Hashable, Columns]

    @classmethod
    def of(cls, clients: Mapping[Any, Any]) -> Self:
        spec = first_spec(clients.items())
        return cls(spec, {client: conform(client, examples, spec) for client, examples in clients.items()})

    def read(self, client: Hashable) -> Columns:
        return self.clients[client]

    def count(self, client: Hashable) -> int:
        return len(self.clients[client][0])


@dataclasses.dataclass(eq=False)
class OnDemand(_Origin):
    """Calls `load(client)` for arrays whenever a client is read, and keeps nothing."""

    spec: Any
    load: Callable[[Any], Any]
    counts: Mapping[Any, int] | None = None

    @classmethod
    def of(
        cls, clients: Iterable[Hashable], load: Callable[[Any], Any], counts: Mapping[Any, int] | None = None
    ) -> Self:
        return cls(first_spec((client, load(client)) for client in clients), load, counts)

    def read(self, client: Hashable) -> Columns:
        return conform(client, self.load(client), self.spec)

    def count(self, client: Hashable) -> int | None:
        return None if self.counts is None else self.counts[client]


@dataclasses.dataclass(eq=False)
class Streamed(_Origin):
    """Calls `build(client)` for a `tf.data.Dataset`."""

    spec: Any
    build: Callable[[Any], tf.data.Dataset]

    def read(self, client: Hashable) -> tf.data.Dataset:
        dataset = self.build(client)
        if not tf.data.DatasetSpec(self.spec).is_compatible_with(dataset):
            raise ValueError(
                f"The elements of client {client!r} are {dataset.element_spec}, "
                f"but the other clients' are {self.spec}."
            )
        return dataset

    def count(self, client: Hashable) -> None:
        return None


Reader = InMemory | OnDemand | Streamed


def first_spec(clients: Iterable[tuple[Hashable, Any]]) -> Any:
    """The spec of the first client that has examples: an empty list tells neither shape nor dtype."""
    spec = None
    for client, examples in clients:
        spec = spec_of(client, examples)
        if any(len(column) for column in leaves(examples)):
            break
    if spec is None:
        raise ValueError("There are no clients.")
    return spec


def transformed(reader: InMemory | OnDemand, clients: Iterable[Hashable], fn: Transform) -> Reader:
    """Applies `fn` once to data in memory, and at each read to other data."""
    load = functools.partial(_load_transformed, reader, fn)
    if isinstance(reader, InMemory):
        return InMemory.of({client: load(client) for client in clients})
    return OnDemand.of(clients, load)


def _load_transformed(reader: InMemory | OnDemand, fn: Transform, client: Hashable) -> Any:
    return fn(client, pack(reader.spec, reader.read(client)))


@dataclasses.dataclass(eq=False)
class TracedOnce(DropsCaches):
    """A function from a string tensor to a dataset. Building datasets eagerly would trace for each client."""

    fn: Callable[[tf.Tensor], tf.data.Dataset]

    @functools.cached_property
    def _traced(self) -> Any:
        return trace(functools.partial(with_autograph, self.fn), tf.TensorSpec((), tf.string))

    def __call__(self, client: Any) -> tf.data.Dataset:
        return self._traced(client if tf.is_tensor(client) else tf.constant(str(client)))


def trace(fn: Callable[..., Any], *specs: Any) -> Any:
    """A concrete function in which the user's random ops draw afresh on every call."""

    @tf.autograph.experimental.do_not_convert
    def unseeded(*args: Any) -> Any:
        # With a global seed in the graph, every call would replay one "random" order.
        tf.compat.v1.get_default_graph().seed = None
        return fn(*args)

    return tf.function(unseeded).get_concrete_function(*specs)


def with_autograph(fn: Callable[..., Any], *args: Any) -> Any:
    """Calls the user's `fn` inside `trace`. Converting our own code too would only cost time."""
    return tf.function(lambda: fn(*args))()
