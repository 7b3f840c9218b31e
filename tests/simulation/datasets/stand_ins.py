"""Small files in the layouts of the public data sets."""

import collections
import contextlib
import sqlite3

import numpy as np
import tensorflow as tf


def write_like_tff(path, rows):
    """Writes (split, client, features) rows in order, without an index."""

    def serialize(features):
        example = tf.train.Example()
        for name, value in features.items():
            kind = {"f": "float_list", "i": "int64_list", "S": "bytes_list"}[np.asarray(value).dtype.kind]
            getattr(example.features.feature[name], kind).value.extend(np.ravel(value).tolist())
        return example.SerializeToString()

    counts = collections.Counter((client, split) for split, client, _ in rows)
    with contextlib.closing(sqlite3.connect(path)) as database, database:
        database.execute(
            "CREATE TABLE examples (split_name TEXT, client_id TEXT, serialized_example_proto BLOB)"
        )
        database.execute(
            "CREATE TABLE client_metadata (client_id TEXT, split_name TEXT, num_examples INTEGER)"
        )
        database.executemany(
            "INSERT INTO examples VALUES (?, ?, ?)", [(s, c, serialize(f)) for s, c, f in rows]
        )
        database.executemany(
            "INSERT INTO client_metadata VALUES (?, ?, ?)", [(*k, n) for k, n in counts.items()]
        )
    return path
