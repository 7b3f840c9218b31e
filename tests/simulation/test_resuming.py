import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import filelock
import keras
import numpy as np
import pytest
import tensorflow as tf

import tff_lite as tff
from tests.simulation.small_runs import clients, fit, kernel, linear, read_csv, timeless
from tff_lite.executors.serialization import serialize_value
from tff_lite.simulation.fitting.settings import describe

KILLED_WHILE_SAVING_ROUND_6 = """
import os, signal, sys
from tests.simulation.test_resuming import stateful_run
from tff_lite.program import checkpoint_files

serialize = checkpoint_files.serialize_value

def die(part):
    if os.path.exists(f"{sys.argv[1]}/checkpoints/.partial.{os.getpid()}.round_6"):
        os.kill(os.getpid(), signal.SIGKILL)
    return serialize(part)

checkpoint_files.serialize_value = die
stateful_run(sys.argv[1], seed=5)
"""


def stateful_run(folder, seed, rounds=9):
    """Has random layers, dropouts, shuffles, and state in the clients, the aggregator and the server."""
    keras.utils.set_random_seed(0)
    model = keras.Sequential([keras.Input((3,)), keras.layers.Dropout(0.2), keras.layers.Dense(1)])
    model.compile(keras.optimizers.SGD(0.05), "mse")
    return fit(
        model,
        clients(),
        rounds,
        5,
        batch_size=2,
        algorithm="scaffold",
        server_optimizer=tff.learning.optimizers.build_adam(0.1),
        aggregator=tff.learning.robust_aggregator(zeroing=False),
        dropout_rate=0.2,
        folder=folder,
        resume=True,
        checkpoint_every=3,
        seed=seed,
    )


def test_a_run_killed_while_it_saves_ends_as_an_unbroken_one(tmp_path):
    command = [sys.executable, "-c", KILLED_WHILE_SAVING_ROUND_6, tmp_path / "broken"]
    killed = subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True, text=True)
    assert killed.returncode == -signal.SIGKILL, killed.stderr
    assert len(read_csv(tmp_path / "broken/metrics.csv")) == 5

    resumed, unbroken = stateful_run(tmp_path / "broken", seed=None), stateful_run(tmp_path / "whole", seed=5)

    assert serialize_value(resumed.state)[0] == serialize_value(unbroken.state)[0]
    assert timeless(resumed.rows) == timeless(unbroken.rows)
    tables = [timeless(read_csv(tmp_path / name / "metrics.csv")) for name in ("broken", "whole")]
    assert tables[0] == tables[1] and [row["round"] for row in tables[0]] == list("123456789")
    [events] = (tmp_path / "broken/tensorboard").iterdir()
    steps = [event.step for event in tf.compat.v1.train.summary_iterator(str(events)) if event.summary.value]
    assert steps == list(range(1, 10))


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    folder, model = tmp_path_factory.mktemp("run"), linear()
    history = fit(model, clients(), 4, 3, folder=folder, checkpoint_every=1)
    return folder, kernel(model), history


@pytest.fixture
def folder(original, tmp_path):
    return shutil.copytree(original[0], tmp_path / "run")


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("[!.]*") if path.is_file()}


def test_a_damaged_checkpoint_falls_back_and_says_so(original, folder):
    os.truncate(folder / "checkpoints/round_4", 100)

    with pytest.warns(UserWarning, match="round_4 is damaged .* Falling back to round_3"):
        history = fit(model := linear(), clients(), 4, 3, folder=folder, resume=True)

    np.testing.assert_array_equal(kernel(model), original[1])
    assert [row["round"] for row in read_csv(folder / "metrics.csv")] == list("1234")
    assert history.baselines(clients()).equals(original[2].baselines(clients()))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"resume": False}, "already holds a run"),
        ({"clients_per_round": 4}, "`clients_per_round` was 3, and is now 4"),
        ({"seed": 2}, "`seed` was 1, and is now 2"),
        ({"model": linear(0.5)}, "`optimizer.learning_rate` was 0.1.*, and is now 0.5"),
        ({"data": clients(seed=1)}, "`data` was"),
        ({"rounds": 2}, "`rounds` is 2, but the run .* is already at round 4"),
    ],
)
def test_another_run_is_refused_and_changes_nothing(folder, change, message):
    before = contents(folder)
    same = {"model": linear(), "data": clients(), "rounds": 6, "clients_per_round": 3, "resume": True}

    with pytest.raises((ValueError, FileExistsError), match=message):
        fit(folder=folder, **same | change)

    assert contents(folder) == before


def test_a_folder_in_use_or_with_other_files_is_refused(folder):
    with filelock.FileLock(folder / ".lock"), pytest.raises(FileExistsError, match="right now"):
        fit(linear(), clients(), 6, 3, folder=folder, resume=True)
    with pytest.raises(FileExistsError, match="holds other files"):
        fit(linear(), clients(), 6, 3, folder=folder.parent, resume=True)
    shutil.rmtree(folder / "checkpoints")
    with pytest.raises(FileExistsError, match="results but no checkpoint"):
        fit(linear(), clients(), 6, 3, folder=folder, resume=True)


def test_settings_tell_like_objects_from_unlike():
    clipping, quantile = (
        tff.aggregators.clipping_factory,
        tff.aggregators.PrivateQuantileEstimationProcess.no_noise,
    )
    optimizers, learning = tff.learning.optimizers, tff.learning
    makers = [
        lambda: optimizers.build_adam(0.1),
        lambda: optimizers.build_yogi(0.1, epsilon=1e-7, initial_preconditioner_value=0.0),
        lambda: optimizers.build_adam(0.1, beta_1=0.5),
        lambda: optimizers.schedule_learning_rate(optimizers.build_sgdm(0.1), lambda n: 0.1 * 0.9**n),
        lambda: optimizers.schedule_learning_rate(optimizers.build_sgdm(0.1), lambda n: 0.1 * 0.8**n),
        lambda: keras.optimizers.Adam(0.1),
        lambda: clipping(quantile(1.0, 0.8, 0.2), tff.aggregators.MeanFactory()),
        lambda: clipping(quantile(1.0, 0.6, 0.2), tff.aggregators.MeanFactory()),
        lambda: learning.dp_aggregator(1.0, 100),
        lambda: learning.dp_aggregator(2.0, 100),
        lambda: learning.compression_aggregator(zeroing=False, clipping=False, quantization_bits=4),
        lambda: learning.compression_aggregator(zeroing=False, clipping=False, quantization_bits=8),
    ]

    descriptions = [str(describe(make())) for make in makers]

    assert descriptions == [str(describe(make())) for make in makers]
    assert len(set(descriptions)) == len(makers)
