import datetime
from asyncio import run

import numpy as np
import pytest
import tensorflow as tf

from tff_lite import program
from tff_lite.learning.models import ModelWeights


def release_all(manager, values, first=1):
    for key, value in enumerate(values, first):
        run(manager.release(value, key))


@pytest.mark.parametrize("mode", program.CSVSaveMode)
def test_csv_gains_columns_and_keeps_text_as_text(tmp_path, mode):
    path = tmp_path / "new/metrics.csv"
    values = [
        {"a": {"b": np.float32(0.1)}},
        {"a": {"b": -2}, "note": "=1+1"},
        {"note": b"x,\ny", "a": {"b": np.arange(2)}},
    ]

    release_all(program.CSVFileReleaseManager(path, mode), values)

    assert path.read_text() == 'key,a/b,note\n1,0.1,\n2,-2,\'=1+1\n3,"[0, 1]","x,\ny"\n'


@pytest.mark.parametrize(("key", "expected"), [(2, "1,10\n2,0\n"), (3, "1,10\n2,20\n3,0\n")])
def test_csv_drops_later_rows_and_a_torn_line(tmp_path, key, expected):
    path = tmp_path / "metrics.csv"
    path.write_text("key,x\n1,10\n2,20\n1")

    run(program.CSVFileReleaseManager(path).release({"x": 0}, key))

    assert path.read_text() == f"key,x\n{expected}"


def test_csv_refuses_another_programs_file(tmp_path):
    (tmp_path / "patients.csv").write_text("age,sex\n61,1\n")
    with pytest.raises(program.CSVKeyFieldnameNotFoundError, match="no column 'key'"):
        program.CSVFileReleaseManager(tmp_path / "patients.csv")


def test_tensorboard_gets_scalars_and_histograms(tmp_path):
    value = {"train": {"loss": 0.5}, "norms": np.array([1, 3, np.nan]), "unit": "client"}

    run(program.TensorBoardReleaseManager(tmp_path).release(value, 7))

    *_, event = tf.compat.v1.train.summary_iterator(str(next(tmp_path.iterdir())))
    loss, norms = event.summary.value
    assert (event.step, loss.tag, loss.simple_value) == (7, "train/loss", 0.5)
    assert (norms.tag, norms.histo.num, norms.histo.sum, sum(norms.histo.bucket)) == ("norms", 2, 4, 2)


def test_a_saved_model_gives_its_value_back(tmp_path):
    manager, weights = program.SavedModelFileReleaseManager(tmp_path), ModelWeights((np.eye(2),), (3,))

    run(manager.release(weights, "best"))

    np.testing.assert_equal(run(manager.get_value("best", weights)), weights)


@pytest.mark.parametrize(
    ("wrap", "keys"),
    [
        (lambda inner: program.PeriodicReleaseManager(inner, 2), [2, 4]),
        (lambda inner: program.PeriodicReleaseManager(inner, datetime.timedelta(days=1)), []),
        (lambda inner: program.DelayedReleaseManager(inner, 4), [4, 5]),
        (
            lambda inner: program.GroupingReleaseManager([program.LoggingReleaseManager(), inner]),
            [1, 2, 3, 4, 5],
        ),
    ],
)
def test_wrappers_choose_what_to_pass_on(wrap, keys):
    memory = program.MemoryReleaseManager()
    release_all(wrap(memory), range(1, 6))
    assert memory.values() == {key: key for key in keys}


def test_filtering_goes_by_path():
    memory = program.MemoryReleaseManager()
    manager = program.FilteringReleaseManager(memory, lambda path: path[-1] in ("loss", 1))

    release_all(
        manager, [{"train": {"loss": 1, "size": 2}, "pair": [3, 4], "other": {"size": 5}}, {"size": 6}]
    )

    assert memory.values() == {1: {"train": {"loss": 1}, "pair": [4]}}
    with pytest.raises(program.NotFilterableError):
        run(manager.release(ModelWeights((1, 2), (3,)), 3))
