import errno
import json
import os
import re
import runpy
import subprocess
import sys
from pathlib import Path

import keras
import numpy as np
import pandas as pd
import pytest

from tff_lite.cli import models
from tff_lite.cli.main import main
from tff_lite.simulation.baselines.shakespeare import CharacterAccuracy

TABLE = ["--client", "hospital", "--label", "outcome"]
MAIN = "import sys; from tff_lite.cli.main import main; sys.exit(main())"


def patients(rows=240):
    rng = np.random.default_rng(0)
    age, smoker = rng.integers(30, 80, rows), rng.choice(["yes", "no"], rows)
    is_ill = age + 15 * (smoker == "yes") > 62
    hospital = rng.choice(["007", "north", "=west"], rows)
    outcome = np.where(is_ill, "ill", "well")
    return pd.DataFrame({"hospital": hospital, "age": age + 0.5, "smoker": smoker, "outcome": outcome})


@pytest.fixture
def command(tmp_path, monkeypatch, capsys):
    """Runs the command beside patients.csv, and returns its output, or its error if it must fail."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(os, "environ", os.environ.copy())
    patients().to_csv("patients.csv", index=False)

    def run(*arguments, status=0):
        found, (out, err) = main(arguments), capsys.readouterr()
        assert found == status, err
        return err if status else out

    return run


def pooled(path, metric):
    return pd.read_csv(path, index_col="client").loc["(pooled)", metric]


def test_help_does_not_import_tensorflow():
    shown = subprocess.run(
        [sys.executable, "-X", "importtime", "-c", MAIN, "train", "--help"], capture_output=True, text=True
    )
    assert shown.returncode == 0 and "--rounds" in shown.stdout and "argparse" in shown.stderr
    assert "tensorflow" not in shown.stderr and "numpy" not in shown.stderr


def test_digits_reaches_94_percent_with_no_noise(tmp_path):
    quiet = {name: value for name, value in os.environ.items() if name != "TF_CPP_MIN_LOG_LEVEL"}

    done = subprocess.run(
        [sys.executable, "-c", MAIN, "train", "digits"],
        capture_output=True,
        text=True,
        cwd=tmp_path,
        env=quiet,
    )

    assert (done.returncode, done.stderr) == (0, "")
    accuracy = pooled(tmp_path / "runs/digits-1/clients.csv", "accuracy")
    assert accuracy >= 0.94 and f"{accuracy:.4f}" in done.stdout and "Devices: " in done.stdout
    assert keras.saving.load_model(tmp_path / "runs/digits-1/model.keras").output_shape == (None, 10)


def test_a_tables_model_carries_its_preprocessing(command):
    command("train", "patients.csv", *TABLE, "--optimizer", "adam", "--learning-rate", "0.02", "--baselines")
    shown = command(
        "evaluate",
        "runs/patients-1/model.keras",
        "patients.csv",
        "--client",
        "hospital",
        "--output",
        "all.csv",
    )

    frame, model = patients(), keras.saving.load_model("runs/patients-1/model.keras")
    predicted = model(
        {"age": keras.ops.array(frame["age"].to_numpy()), "smoker": keras.ops.array(list(frame["smoker"]))}
    )
    accuracy = np.mean(np.array(["ill", "well"])[np.argmax(predicted, 1)] == frame["outcome"])
    assert accuracy > 0.9 and pooled("all.csv", "accuracy") == pytest.approx(accuracy)
    assert "whether trained on or not" in shown
    baselines = pd.read_csv("runs/patients-1/baselines.csv", index_col="client")
    assert (
        set(baselines.index) == {"007", "north", "'=west", "(unweighted)"} and "accuracy_local" in baselines
    )


def test_a_spreadsheets_file_trains_to_the_same_figures_and_overwrites_nothing(command):
    Path("excel").mkdir()
    patients().to_csv(
        "excel/patients.csv", index=False, sep=";", decimal=",", encoding="utf-8-sig", lineterminator="\r\n"
    )

    for path in "patients.csv", "excel/patients.csv":
        command("train", path, *TABLE, "--rounds", "2")

    assert Path("runs/patients-1/clients.csv").read_text() == Path("runs/patients-2/clients.csv").read_text()


def test_resuming_names_the_flag_that_changed(command):
    train = "train", "patients.csv", *TABLE, "--output", "run", "--patience", "5"
    command(*train, "--rounds", "2")

    assert "already holds a run" in command(*train, status=1)
    assert "--batch-size was 32, and is now 8" in command(*train, "--resume", "--batch-size", "8", status=1)
    assert "Resuming after round 2" in command(*train, "--resume", "--rounds", "3")
    assert list(pd.read_csv("run/metrics.csv")["round"]) == [1, 2, 3]


def test_a_large_label_is_learned_in_its_own_units(command):
    frame = patients()
    frame.assign(outcome=300_000 + 2_000.25 * frame["age"]).to_csv("costs.csv", index=False)

    command("train", "costs.csv", *TABLE, "--model", "linear", "--local-epochs", "4")

    assert pooled("runs/costs-1/clients.csv", "mae") < 300


def test_arrays_train_a_saved_model(command):
    x = np.random.default_rng(0).normal(size=(120, 4)).astype(np.float32)
    np.savez("data.npz", x=x, y=(x[:, 0] > 0).astype(int), client=np.arange(120) % 3)
    model = keras.Sequential([keras.Input((4,)), keras.layers.Dense(1, "sigmoid")])
    model.compile(keras.optimizers.SGD(1e-6, momentum=0.5), "binary_crossentropy", metrics=["accuracy"])
    model.save("start.keras")

    command("train", "data.npz", "--model", "start.keras", "--learning-rate", "1", "--test-clients", "2")

    assert pooled("runs/data-1/clients.csv", "accuracy") > 0.9
    assert keras.saving.load_model("runs/data-1/model.keras").optimizer.momentum == 0.5


def test_a_model_with_one_of_our_metrics_loads_with_keras_alone(tmp_path):
    model = keras.Sequential([keras.Input((2, 3)), keras.layers.Dense(90)])
    model.compile("adam", "sparse_categorical_crossentropy", metrics=[CharacterAccuracy()])

    models.save(model, None, tmp_path / "model.keras")

    assert b"tff_lite" not in (tmp_path / "model.keras").read_bytes()
    assert keras.saving.load_model(tmp_path / "model.keras").compiled
    assert model.get_compile_config()["metrics"][0]["class_name"] == "CharacterAccuracy"


def test_a_private_run_on_a_table_releases_only_what_has_noise(command):
    public = {"label": "outcome", "classes": ["ill", "well"], "numeric": {"age": [55, 15]}}
    Path("public.json").write_text(json.dumps(public))

    shown = command(
        "train",
        "patients.csv",
        *TABLE,
        "--preprocessing",
        "public.json",
        "--algorithm",
        "dp_sgd",
        "--epsilon",
        "3",
        "--rounds",
        "2",
        "--allow-duplicates",
    )

    assert "Privacy for each record: epsilon at most 3" in shown and "loss" not in shown
    assert list(pd.read_csv("runs/patients-1/metrics.csv")) == ["round", "epsilon", "delta", "privacy_unit"]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("train digit", "Did you mean digits?"),
        ("train digits --label x", "--label does not apply to a named data set"),
        ("train digits --clients-per-round 21", "--clients-per-round is 21"),
        ("train digits --model cnn", "needs images"),
        ("train digits --resume", "--resume needs --output"),
        ("train digits --output patients.csv", "patients.csv: Not a directory"),
        ("train patients.csv --client hospital", "with --label"),
        ("train patients.csv --label outcome", "--client must name"),
        ("train patients.csv --client hospital --label outcom", "'outcom'.*'outcome'"),
        ("train patients.csv --client hospital --label outcome --epsilon 1", "give it to --preprocessing"),
        ("train patients.csv --client hospital --preprocessing corrupt.npz", "corrupt.npz does not describe"),
        ("train typo.csv --client hospital --label outcome", "[Ll]ine 4.*'5o'.*--text"),
        *(
            (f"train corrupt.{kind} --client a --label b", f"corrupt.{kind}")
            for kind in ("parquet", "npz", "sqlite", "h5", "json")
        ),
        ("evaluate corrupt.keras digits", "corrupt.keras is not a whole .keras file"),
        ("evaluate any.keras digits --output patients.csv", "already exists"),
    ],
)
def test_bad_input_gets_one_line_and_leaves_no_run(command, arguments, message):
    frame = patients().astype(str)
    frame.loc[2, "age"] = "5o"
    frame.to_csv("typo.csv", index=False)
    for kind in "parquet", "npz", "sqlite", "h5", "json", "keras":
        Path(f"corrupt.{kind}").write_bytes(b"PK\3\4" + bytes(range(256)))

    [line] = command(*arguments.split(), status=1).splitlines()

    assert line.startswith("tff-lite: error: ") and re.search(message, line)
    assert not list(Path().glob("runs/*"))


def test_a_full_disk_gets_one_line(command, monkeypatch):
    def full(_):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(os, "fsync", full)

    error = command("train", "digits", "--output", "run", status=1)

    assert error == f"tff-lite: error: {Path('run/run.json')}: No space left on device\n"


def test_the_hospitals_example_learns_a_stand_in(tmp_path, monkeypatch, capsys):
    rng = np.random.default_rng(0)
    frame = pd.DataFrame({name: rng.integers(1, 4, 400) for name in ("cp", "restecg", "slope", "thal")})
    frame = frame.assign(
        hospital=list("abcd") * 100,
        chol=rng.choice(["0", "?", "210", "260"], 400),
        num=2 * (frame["cp"] == 3),
    )
    frame.to_csv(tmp_path / "heart.csv", index=False)
    monkeypatch.setattr(sys, "argv", ["hospitals.py", f"--csv={tmp_path / 'heart.csv'}"])

    with pytest.raises(SystemExit) as done:
        runpy.run_path(Path(__file__).parents[2] / "examples/hospitals.py", run_name="__main__")

    assert not done.value.code and re.search(r"\(worst\) +1\.0", capsys.readouterr().out)
