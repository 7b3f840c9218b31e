import numpy as np
import pytest

from tff_lite.simulation.datasets import ClientData


def rows(data, client):
    return set(data.arrays(client)["row"].tolist())


@pytest.mark.parametrize("seed", range(10))
def test_each_client_and_class_gives_its_share(seed):
    rng = np.random.default_rng(seed)
    sizes = dict(enumerate([0, 1, 2, *rng.integers(3, 200, 3)]))
    data = ClientData.from_arrays(
        {c: {"row": np.arange(n), "y": rng.poisson(1, n)} for c, n in sizes.items()}
    )

    train, test = data.train_test_split(0.3, stratify="y", seed=seed)

    for client, size in sizes.items():
        assert sorted([*rows(train, client), *rows(test, client)]) == list(range(size))
        assert abs(test.num_examples(client) - 0.3 * size) < 1
        counts = [np.bincount(part.arrays(client)["y"], minlength=12) for part in (test, data)]
        assert np.abs(counts[0] - 0.3 * counts[1]).max() < 1
    assert test.fingerprint() == data.train_test_split(0.3, stratify="y", seed=seed)[1].fingerprint()
    assert test.fingerprint() != data.train_test_split(0.3, stratify="y", seed=seed + 1)[1].fingerprint()


@pytest.mark.parametrize("lazy", [False, True])
def test_a_patient_stays_on_one_side_even_across_clients(lazy):
    def visits(client):
        return {"patient": np.random.default_rng(client).integers(100 * client, 100 * client + 200, 400)}

    data = ClientData.from_function(range(3), visits)

    parts = (data if lazy else data.cache()).train_test_split(0.25, group="patient")

    train, test = (part.pooled().arrays("pooled")["patient"] for part in parts)
    assert not set(train) & set(test)
    assert len(train) + len(test) == 1200
    assert 0.18 < len(test) / 1200 < 0.32


def test_splits_keep_the_steps():
    data = ClientData.from_arrays({"a": (np.arange(10), np.arange(10) % 2)}).batch(8)

    train, test = data.train_test_split(0.2, stratify=1)

    assert [len(x) for x, _ in train["a"]] == [8]
    assert [sorted(y) for _, y in test["a"]] == [[0, 1]]


@pytest.mark.parametrize("seed", range(5))
def test_holding_out_clients_leaves_one_to_train_on(seed):
    data = ClientData.from_arrays({"a": [], "b": [1], "c": [], "d": []})

    train, test = ClientData.train_test_client_split(data, 3, seed)

    assert (train.client_ids, test.client_ids) == (["b"], ["a", "c", "d"])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"test_fraction": 20}, "between 0 and 1"),
        ({"stratify": "z"}, "columns are"),
        ({"group": "g"}, "1 rows"),
    ],
)
def test_bad_splits_are_explained(options, message):
    with pytest.raises(ValueError, match=message):
        ClientData.from_arrays({"a": {"g": [1.0, np.nan]}}).train_test_split(**options)
