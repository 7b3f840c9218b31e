"""Reads TFF's SQLite files: a row of `examples` is a `tf.train.Example` of one client and split."""

import collections
import contextlib
import functools
import json
import sqlite3
import threading
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import tensorflow as tf
from google.protobuf.message import DecodeError

from tff_lite.simulation.datasets.readers import DropsCaches, OnDemand, trace

FORMAT_VERSION = 1
# An Example's floats have 32 bits, so a float64's bits are stored beside it, under this suffix.
EXACT = "/float64 bits"

_PROTOS = "SELECT serialized_example_proto FROM examples"
_SCANNING = threading.Lock()


class DatabaseFormatError(ValueError):
    """A file is damaged, or is not in TFF's layout."""


class Database(DropsCaches):
    """One split of a file, or all of them. Each read has its own connection, so any thread may read.

    Attributes:
        counts: The number of examples by client, in the order in which the file lists them.
    """

    def __init__(self, path: Path, split: str | None) -> None:
        path.stat()
        self.path, self._uri = path, f"{path.absolute().as_uri()}?mode=ro"
        with self._connect() as connection:
            splits = [
                name for (name,) in connection.execute("SELECT DISTINCT split_name FROM client_metadata")
            ]
            if not splits or split not in (*splits, None):
                raise ValueError(
                    f"{path} has no clients in split {split!r}. Its splits are {sorted(splits)}."
                )
            self.splits = splits if split is None else [split]
            self._in_splits = f"split_name IN ({', '.join('?' * len(self.splits))})"
            query = (
                f"SELECT CAST(client_id AS TEXT), num_examples FROM client_metadata WHERE {self._in_splits}"
            )
            self.counts: dict[str, int] = {}
            for client, count in connection.execute(query, self.splits):
                self.counts[client] = self.counts.get(client, 0) + count
            self._query = f"{_PROTOS} WHERE {self._in_splits} AND client_id = ?"
            plan = connection.execute(f"EXPLAIN QUERY PLAN {self._query}", [*self.splits, ""]).fetchall()
            self._is_indexed = "client_id=" in str(plan)

    def protos(self, client: str) -> np.ndarray:
        """The client's serialized examples, in the order in which they were written."""
        arguments = [*self.splits, client]
        with self._connect() as connection:
            if self._is_indexed:
                rows = connection.execute(f"{self._query} ORDER BY rowid", arguments).fetchall()
            else:
                # TFF writes no index, but it writes clients one after another, as its metadata lists them.
                with _SCANNING:
                    start = self._starts[client]
                # The range takes in one more row, to notice a client that has more than is listed.
                query = f"{self._query} AND rowid BETWEEN ? AND ? ORDER BY rowid"
                rows = connection.execute(query, [*arguments, start, start + self.counts[client]]).fetchall()
                if len(rows) != self.counts[client]:
                    with _SCANNING:
                        rowids = self._scanned_rowids.get(client, "[]")
                    query = f"{_PROTOS} WHERE rowid IN (SELECT value FROM json_each(?)) ORDER BY rowid"
                    rows = connection.execute(query, [rowids]).fetchall()
        return np.array([proto for (proto,) in rows], object)

    def reader(self, spec: Any = None) -> OnDemand:
        """Parses with `spec`, else with the spec that the file records, else as its first example looks."""
        recorded = self._recorded_spec()
        spec = spec or recorded or self._guessed_spec()
        exact = [name for name, leaf in features_of(recorded or {}).items() if leaf.dtype == tf.float64]
        reader = OnDemand(spec, _Parser(self, spec, exact), self.counts)
        reader.read(next(iter(self.counts)))
        return reader

    @functools.cached_property
    def _starts(self) -> dict[str, int]:
        ends = np.cumsum([1, *self.counts.values()])
        return dict(zip(self.counts, ends.tolist(), strict=False))

    @functools.cached_property
    def _scanned_rowids(self) -> dict[str, str]:
        """One scan, for a file without an index whose clients are in another order."""
        query = (
            "SELECT CAST(client_id AS TEXT), json_group_array(rowid) FROM examples "
            f"WHERE {self._in_splits} GROUP BY client_id"
        )
        with self._connect() as connection:
            return dict(connection.execute(query, self.splits))

    def _recorded_spec(self) -> Any:
        with self._connect() as connection:
            if not connection.execute(
                "SELECT 1 FROM sqlite_master WHERE name = 'tff_lite_format'"
            ).fetchone():
                return None
            [(version, text)] = connection.execute("SELECT version, element_spec FROM tff_lite_format")
        if version != FORMAT_VERSION:
            raise DatabaseFormatError(
                f"{self.path} has format {version}; this tff_lite reads {FORMAT_VERSION}."
            )
        spec = json.loads(text)
        if isinstance(spec, list):
            return tuple(tf.TensorSpec(**leaf) for leaf in spec)
        return collections.OrderedDict((name, tf.TensorSpec(**leaf)) for name, leaf in spec.items())

    def _guessed_spec(self) -> Any:
        """Examples record no shapes, so a feature is a scalar or a flat vector."""
        protos = (proto for client, count in self.counts.items() if count for proto in self.protos(client))
        dtypes = {"float_list": tf.float32, "int64_list": tf.int64, "bytes_list": tf.string}
        try:
            features = tf.train.Example.FromString(next(protos)).features.feature
        except (StopIteration, DecodeError, TypeError):
            raise DatabaseFormatError(f"{self.path} holds no readable tf.train.Example.") from None
        spec = collections.OrderedDict()
        for name in sorted(features):
            kind = features[name].WhichOneof("kind") or "float_list"
            length = len(getattr(features[name], kind).value)
            spec[name] = tf.TensorSpec([] if length == 1 else [length], dtypes[kind])
        return spec

    @contextlib.contextmanager
    def _connect(self) -> Iterator[sqlite3.Connection]:
        try:
            with contextlib.closing(sqlite3.connect(self._uri, uri=True)) as connection:
                yield connection
        except sqlite3.Error as error:
            raise DatabaseFormatError(
                f"{self.path} is not a readable database of clients: {error}."
            ) from None


def features_of(spec: Any) -> dict[str, tf.TensorSpec]:
    """Each feature's spec by name. A tuple's features are named by position."""
    fields = (
        spec.items() if isinstance(spec, Mapping) else enumerate(spec) if isinstance(spec, tuple) else None
    )
    features = {str(name): leaf for name, leaf in fields or ()}
    if fields is None or not all(_is_storable(leaf) for leaf in features.values()):
        raise TypeError(
            f"An example must be a flat dict or tuple of real tensors of known shapes, not {spec}."
        )
    return features


def stored_dtype(dtype: tf.DType) -> tf.DType:
    return tf.string if dtype == tf.string else tf.float32 if dtype.is_floating else tf.int64


def _is_storable(leaf: Any) -> bool:
    return isinstance(leaf, tf.TensorSpec) and leaf.shape.is_fully_defined() and not leaf.dtype.is_complex


class _Parser(DropsCaches):
    """Parses all of a client's examples in one op."""

    def __init__(self, database: Database, spec: Any, exact: list[str]) -> None:
        self._database, self._spec, self._exact = database, spec, exact

    def __call__(self, client: str) -> Any:
        protos = self._database.protos(client)
        try:
            columns = [column.numpy() for column in self._parse(tf.constant(protos, tf.string))]
        except tf.errors.InvalidArgumentError as error:
            problem = error.message.rpartition("\n\n")[2].partition("[[")[0].strip()
            raise DatabaseFormatError(
                f"{self._database.path}: the examples of client {client!r} do not fit {self._spec}: {problem}"
            ) from None
        return (
            dict(zip(self._spec, columns, strict=True)) if isinstance(self._spec, Mapping) else tuple(columns)
        )

    @functools.cached_property
    def _parse(self) -> Any:
        features = features_of(self._spec)
        exact = [name for name in features if name in self._exact]
        wanted = {name: tf.io.FixedLenFeature(s.shape, stored_dtype(s.dtype)) for name, s in features.items()}
        wanted |= {name + EXACT: tf.io.FixedLenFeature(features[name].shape, tf.int64) for name in exact}

        def parse(protos: tf.Tensor) -> list[tf.Tensor]:
            parsed = tf.io.parse_example(protos, wanted)
            parsed |= {name: tf.bitcast(parsed[name + EXACT], tf.float64) for name in exact}
            return [tf.cast(parsed[name], leaf.dtype) for name, leaf in features.items()]

        return trace(parse, tf.TensorSpec([None], tf.string))
