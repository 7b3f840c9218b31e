"""Writes TFF's SQLite layout, with an index and a record of the examples' spec."""

import contextlib
import json
import sqlite3
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import tensorflow as tf

from tff_lite.program.files import PathLike, replacing
from tff_lite.simulation.datasets import sqlite
from tff_lite.simulation.datasets.client_data import ClientData

_SCHEMA = """
PRAGMA journal_mode = OFF;
CREATE TABLE examples (
    split_name TEXT NOT NULL, client_id TEXT NOT NULL, serialized_example_proto BLOB NOT NULL
);
CREATE TABLE client_metadata (
    client_id TEXT NOT NULL, split_name TEXT NOT NULL, num_examples INTEGER NOT NULL
);
CREATE TABLE tff_lite_format (version INTEGER NOT NULL, element_spec TEXT NOT NULL);
"""


def save_to_sql_client_data(
    client_ids: Iterable[Hashable],
    dataset_fn: Callable[[Any], Any],
    database_filepath: PathLike,
    allow_overwrite: bool = False,
    split_name: str = "default_split",
) -> None:
    """Writes a file for `ClientData.from_sqlite`. It appears whole or not at all.

    Args:
        client_ids: The clients, whose ids are stored as text.
        dataset_fn: Gives a client's examples as a flat dict or tuple of arrays, as `data.arrays` does, or
            as a `tf.data.Dataset`.
        database_filepath: The file to write.
        allow_overwrite: Whether an existing file may be replaced.
        split_name: The name of the file's one split.
    """
    path = Path(database_filepath)
    if path.exists() and not allow_overwrite:
        raise FileExistsError(f"{path} exists. Pass `allow_overwrite=True` to replace it.")
    data = ClientData.from_function(client_ids, dataset_fn)
    features = sqlite.features_of(data.element_spec)
    record = {name: {"shape": s.shape.as_list(), "dtype": s.dtype.name} for name, s in features.items()}
    spec_json = json.dumps(record if isinstance(data.element_spec, Mapping) else list(record.values()))
    path.parent.mkdir(parents=True, exist_ok=True)
    try:
        with replacing(path) as partial, contextlib.closing(sqlite3.connect(partial)) as database:
            database.executescript(_SCHEMA)
            database.execute("INSERT INTO tff_lite_format VALUES (?, ?)", (sqlite.FORMAT_VERSION, spec_json))
            for client in data:
                rows = ((split_name, str(client), proto) for proto in _serialize(features, data[client]))
                count = database.executemany("INSERT INTO examples VALUES (?, ?, ?)", rows).rowcount
                database.execute(
                    "INSERT INTO client_metadata VALUES (?, ?, ?)", (str(client), split_name, count)
                )
            database.execute("CREATE INDEX examples_by_client ON examples (split_name, client_id)")
            database.commit()
    except sqlite3.OperationalError as error:
        raise OSError(f"Could not write {path}: {error}.") from None


def _serialize(features: Mapping[str, tf.TensorSpec], examples: Iterable[Any]) -> Iterator[bytes]:
    for example in examples:
        proto = tf.train.Example()
        stored = proto.features.feature
        for name, spec in features.items():
            value = example[name if isinstance(example, Mapping) else int(name)]
            if spec.dtype == tf.string:
                stored[name].bytes_list.value.extend(np.array(value, object).ravel())
            elif not spec.dtype.is_floating:
                stored[name].int64_list.value.extend(np.ravel(value).astype(np.int64).tolist())
            else:
                stored[name].float_list.value.extend(np.ravel(value).tolist())
                if spec.dtype == tf.float64:
                    stored[name + sqlite.EXACT].int64_list.value.extend(
                        np.ravel(value).view(np.int64).tolist()
                    )
        yield proto.SerializeToString()
