import concurrent.futures
import contextlib
import pickle
import sqlite3

import numpy as np
import pytest
import tensorflow as tf

from tests.simulation.datasets.stand_ins import write_like_tff
from tff_lite.simulation import datasets
from tff_lite.simulation.datasets import ClientData, DatabaseFormatError, save_to_sql_client_data

ODD_ID = "O'Neil\"; DROP TABLE examples; --"


def execute(path, statement):
    with contextlib.closing(sqlite3.connect(path)) as database, database:
        database.execute(statement)


@pytest.mark.parametrize("container", [dict, lambda columns: tuple(columns.values())])
def test_a_round_trip_loses_nothing(tmp_path, container):
    columns = {
        "x": np.array([0.1, np.nan, 1e300]),
        "image": np.arange(12, dtype=np.uint8).reshape(3, 2, 2),
        "text": [b"a\0", b"", "é".encode()],
        "flag": np.array([True, False, True]),
        "half": np.array([0.5, 1, 2], np.float16),
    }
    data = ClientData.from_arrays(
        {ODD_ID: container(columns), "none": container({name: [] for name in columns})}
    )
    path = tmp_path / "new folder?" / "50% #1.sqlite"

    save_to_sql_client_data(data.client_ids, data.arrays, path)

    loaded = pickle.loads(pickle.dumps(ClientData.from_sqlite(path)))
    assert loaded.element_spec == data.element_spec
    for client in data:
        np.testing.assert_equal(loaded.arrays(client), data.arrays(client))
        assert loaded[client].cost == data.num_examples(client)


def test_tffs_calls_write_plain_examples(tmp_path):
    data = datasets.TestClientData({"a": {"x": np.array([[1.0, 2.0]])}})

    save_to_sql_client_data(data.client_ids, data.create_tf_dataset_for_client, tmp_path / "t")

    [proto] = datasets.SqlClientData(tmp_path / "t", "default_split").create_tf_dataset_for_client("a")
    assert tf.train.Example.FromString(proto.numpy()).features.feature["x"].float_list.value == [1, 2]
    parsed = datasets.load_and_parse_sql_client_data(tmp_path / "t", {"x": tf.TensorSpec([2, 1])})
    assert parsed.arrays("a")["x"].tolist() == [[[1], [2]]]


@pytest.mark.parametrize("layout", ["in turn", "interleaved", "indexed"])
def test_clients_are_read_in_order_from_any_thread_without_scans(tmp_path, monkeypatch, layout):
    rows = [("train", f"c{i // 4 if layout == 'in turn' else i % 500}", {"i": i}) for i in range(2000)]
    path = write_like_tff(tmp_path / "t", [*rows, ("test", "c0", {"i": -1})])
    if layout == "indexed":
        execute(path, "CREATE INDEX by_client ON examples (split_name, client_id)")
    data = ClientData.from_sqlite(path, "train")
    work, connect = [], sqlite3.connect

    def counted(*args, **kwargs):
        connection = connect(*args, **kwargs)
        connection.set_progress_handler(lambda: work.append(1), 1)
        return connection

    monkeypatch.setattr(sqlite3, "connect", counted)
    clients = data.client_ids[:10]
    with concurrent.futures.ThreadPoolExecutor(3) as pool:
        found = [arrays["i"].tolist() for arrays in pool.map(data.arrays, clients)]

    assert found == [[row["i"] for _, owner, row in rows if owner == client] for client in clients]
    assert 0 < len(work) < 2000 * 3  # One scan alone takes over three instructions for each row.
    assert datasets.SqlClientData(path).arrays("c0").shape == (5,)


def test_a_failed_or_repeated_save_leaves_the_old_file(tmp_path):
    path = tmp_path / "t"
    save_to_sql_client_data(["a"], lambda _: {"x": [1]}, path)
    before = path.read_bytes()

    with pytest.raises(FileExistsError):
        save_to_sql_client_data(["a"], lambda _: {"x": [2]}, path)
    with pytest.raises(ValueError, match="client 'b'"):
        save_to_sql_client_data(["a", "b"], lambda client: {client: [2]}, path, allow_overwrite=True)

    assert (path.read_bytes(), list(tmp_path.iterdir())) == (before, [path])


def test_bad_databases_are_explained(tmp_path):
    path = write_like_tff(tmp_path / "t", [("train", "a", {"x": [1, 2]}), ("test", "a", {"x": [1, 2]})])

    with pytest.raises(ValueError, match="Choose one with `split`"):
        ClientData.from_sqlite(path)
    with pytest.raises(ValueError, match=r"'dev'.*\['test', 'train'\]"):
        ClientData.from_sqlite(path, "dev")
    with pytest.raises(DatabaseFormatError, match="client 'a' do not fit.*Key: x"):
        ClientData.from_sqlite(path, "test", {"x": tf.TensorSpec([3], tf.int64)})
    execute(path, "CREATE TABLE tff_lite_format AS SELECT 99 AS version, '' AS element_spec")
    with pytest.raises(DatabaseFormatError, match="format 99"):
        ClientData.from_sqlite(path, "test")
    path.write_bytes(path.read_bytes()[:-4096])
    with pytest.raises(DatabaseFormatError, match="malformed"):
        ClientData.from_sqlite(path, "test")
