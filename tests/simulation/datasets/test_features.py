import json
import pickle
import subprocess
import sys

import keras
import numpy as np
import pandas as pd
import pytest

from tff_lite.simulation.datasets import ClientData, TableError, TablePreprocessing, load_table


@pytest.fixture(scope="module")
def frame():
    rng = np.random.default_rng(0)
    site = rng.choice(["007", "b", "c"], 300, p=[0.6, 0.3, 0.1])
    return pd.DataFrame(
        {
            "site": site,
            "patient": rng.integers(150, size=300),
            "time": 1.7e9 + 2**16 * (rng.integers(9, size=300) + (site == "b")),
            "mg/dl": np.where(site == "c", 0.1, rng.normal(200, 40, 300)),
            "rare": np.where((site == "b") | (rng.random(300) < 0.3), np.nan, rng.normal(size=300)),
            "stack": 0.1,
            "stage": rng.choice([1, 2.5, 3, np.nan], 300),
            "region": np.where(site == "c", "Zürich", rng.choice(["north", "south", "?"], 300)),
            "outcome": rng.choice(["ill", "well"], 300),
        }
    )


NUMERIC = ["time", "mg/dl", "rare"]


def fit(frame, **options):
    data = ClientData.from_table(frame, "site", exclude="patient")
    return data, TablePreprocessing.fit(data, "outcome", categorical=["stage"], client="site", **options)


def test_federated_statistics_and_features_equal_the_pooled_ones(frame):
    data, preprocessing = fit(frame)
    x, y = preprocessing.apply(data).pooled().arrays("pooled")

    pooled = frame.sort_values("site", kind="stable")
    mean, deviation = pooled[NUMERIC].mean(), pooled[NUMERIC].std(ddof=0)
    found = np.array([preprocessing.numeric[name] for name in NUMERIC])
    np.testing.assert_allclose(found[:, 0], mean, rtol=1e-13)
    np.testing.assert_allclose(found[:, 1], deviation, rtol=1e-11)
    assert preprocessing.categories == {"stage": [1, 2.5, 3], "region": ["Zürich", "north", "south"]}
    expected = [
        ((pooled[NUMERIC] - mean.astype(np.float32)) / deviation).fillna(0),  # As Keras holds it.
        np.zeros((300, 1)),
        pd.get_dummies(pooled["stage"]),
        pd.get_dummies(pooled["region"]).drop(columns="?"),
    ]
    np.testing.assert_allclose(x, np.hstack(expected), atol=1e-5)
    np.testing.assert_equal(y, pooled["outcome"] == "well")


def test_per_site_scaling_copes_with_constant_and_absent_columns(frame):
    data, preprocessing = fit(frame, scaling="per_site")

    x = {site: preprocessing.apply(data).arrays(site)[0] for site in data}

    np.testing.assert_allclose([x["b"][:, 1].mean(), *x["b"][:, :2].std(0)], [0, 1, 1], atol=1e-5)
    np.testing.assert_allclose(x["c"][:, 1], 0, atol=1e-9)
    assert not x["b"][:, 2].any()


def test_held_out_rows_do_not_touch_the_statistics(frame):
    table = load_table(frame, "site", "outcome", group="patient")
    left_out = load_table(frame, "site", "outcome", test_clients=["c"], exclude=["patient"])

    train, test = (part.pooled().arrays("pooled")[0][:, 1] for part in table[:2])
    assert len(train) + len(test) == 300
    assert abs(train.mean()) < 1e-6 < 1e-3 < abs(test.mean())
    assert "patient" not in table.preprocessing.numeric
    assert (left_out.test.client_ids, left_out.preprocessing.categories["region"]) == (
        ["c"],
        ["north", "south"],
    )
    assert not left_out.test.arrays("c")[0][:, -2:].any()


def test_a_class_that_only_held_out_rows_have_is_known():
    frame = pd.DataFrame({"site": [1, 1, 2], "x": [1, 2, 3], "y": ["a", "c", "b"]})

    table = load_table(frame, "site", "y", test_clients=["2"])

    assert (table.preprocessing.classes, table.test.arrays(2)[1].tolist()) == (["a", "b", "c"], [1])
    assert table.preprocessing.numeric == {"x": [1.5, 0.5]}


def test_known_text_columns_stay_text_in_a_small_file():
    stated = TablePreprocessing("y", categories={"grade": ["3", "3a"]}, classes=["0", "1", "1+"])
    frame = pd.DataFrame({"site": ["a"], "grade": ["3"], "y": ["1"]})

    table = load_table(frame, "site", "y", test_fraction=0, preprocessing=stated)

    assert [part.tolist() for part in table.train.arrays("a")] == [[[1, 0]], [1]]


LOAD = """
import sys, keras, numpy as np, pandas as pd
model, frame = keras.saving.load_model("model.keras"), pd.read_parquet("rows.parquet")
np.save("predictions.npy", model.predict({name: frame[name].to_numpy() for name in model.input}, verbose=0))
assert "tff_lite" not in sys.modules
"""


def test_a_saved_model_takes_raw_columns_without_tff_lite(frame, tmp_path):
    _, preprocessing = fit(frame[frame["site"] != "c"], scaling="per_site")
    model = keras.Sequential([keras.Input([preprocessing.num_features]), keras.layers.Dense(2)])
    preprocessing.attach(model).save(tmp_path / "model.keras")
    frame.sort_values("site", kind="stable").to_parquet(tmp_path / "rows.parquet")

    subprocess.run([sys.executable, "-c", LOAD], cwd=tmp_path, check=True)

    x, _ = preprocessing.apply(ClientData.from_table(frame, "site")).pooled().arrays("pooled")
    np.testing.assert_allclose(np.load(tmp_path / "predictions.npy"), model(x), atol=1e-6)


def test_supplied_statistics_are_used_as_they_are(tmp_path):
    (tmp_path / "a.csv").write_text("age,sex,other,y\n60,f,1,2\n?,x,1,0\n")
    stated = TablePreprocessing("y", numeric={"age": (50, 5)}, categories={"sex": ["m", "f"]})
    restored = TablePreprocessing.from_config(json.loads(json.dumps(stated.get_config())))

    table = load_table(tmp_path, None, "y", test_fraction=0, preprocessing=restored)

    assert table.test is None
    assert [part.tolist() for part in table.train.arrays("a")] == [[[2, 0, 1], [0, 0, 0]], [2, 0]]
    lazy = pickle.loads(pickle.dumps(stated.apply(ClientData.from_folder(tmp_path), raw=True)))
    np.testing.assert_equal(stated.to_keras()(lazy.arrays("a")[0]).numpy(), table.train.arrays("a")[0])


@pytest.mark.parametrize(
    ("change", "options", "message"),
    [
        ({"outcome": lambda f: f["outcome"].mask(f.index == 4)}, {}, "row 4: 'outcome' is missing"),
        ({"name": lambda f: "n" + f.index.astype(str)}, {}, "'name' has over 100.*`exclude`"),
        ({}, {"preprocessing": TablePreprocessing("outcome", {"time": (0, 1)}, classes=["ill"])}, "'well'"),
        ({}, {"test_clients": ["c"], "group": "patient"}, "both in `test_clients`"),
        ({"time": lambda f: 1.7e9 + f.index}, {}, "'time' varies by only.*Subtract"),
        ({}, {"categorical": ["stages"]}, "Did you mean 'stage'"),
        (
            {},
            {"preprocessing": TablePreprocessing("outcome", {"region": (0, 1)})},
            "'region' must hold numbers",
        ),
    ],
)
def test_bad_tables_are_explained(frame, change, options, message):
    with pytest.raises(TableError, match=message):
        load_table(frame.assign(**change), "site", "outcome", **options)


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"label": "y", "numeric": {"x": [0, 0]}}, "positive standard deviation"),
        ({"label": "y", "numeric": {"y": [0, 1]}}, "also be a feature"),
        ({"label": "y", "numbers": {}}, "'numbers'"),
        ({"label": "y", "categories": {"x": [2**24, 2**24 + 1]}}, "differ in float32"),
        ({"version": 2}, "format 2"),
    ],
)
def test_bad_statistics_are_explained(config, message):
    with pytest.raises(ValueError, match=message):
        TablePreprocessing.from_config(config)
