import functools

import matplotlib.figure
import numpy as np
import pytest

from tff_lite.simulation.datasets import digits, partitioners, synthetic

EXAMPLES = np.arange(1003), np.arange(1003) % 10

PARTITIONERS = [
    partitioners.iid,
    partitioners.shards,
    functools.partial(partitioners.k_labels, labels_per_client=3),
    *(
        functools.partial(partitioner, alpha=alpha, min_size=5)
        for partitioner in (partitioners.dirichlet, partitioners.by_quantity)
        for alpha in (0.01, 0.5, 1e4)
    ),
]


@pytest.mark.parametrize("partition", PARTITIONERS)
@pytest.mark.parametrize("num_clients", [4, 200])
def test_each_example_lands_in_exactly_one_client_reproducibly(partition, num_clients):
    data = partition(EXAMPLES, num_clients, seed=1)

    rows, labels = data.pooled().arrays("pooled")
    assert sorted(rows) == list(range(1003))
    np.testing.assert_equal(labels, rows % 10)
    assert len(data) == num_clients
    assert min(map(data.num_examples, data)) >= getattr(partition, "keywords", {}).get("min_size", 1)
    assert data.fingerprint() == partition(EXAMPLES, num_clients, seed=1).fingerprint()
    assert data.fingerprint() != partition(EXAMPLES, num_clients, seed=2).fingerprint()


@pytest.mark.parametrize("alpha", [0.1, 1, 100])
def test_dirichlet_shares_have_the_distributions_variance(alpha):
    labels = np.arange(200_000) % 200

    shares = partitioners.label_counts(partitioners.dirichlet({"y": labels}, 10, alpha)).to_numpy() / 1000

    assert shares.var() == pytest.approx(0.1 * 0.9 / (10 * alpha + 1), rel=0.15)


def test_label_limits_hold():
    even = np.arange(1000), np.eye(10)[np.arange(1000) % 10]

    assert (partitioners.label_counts(partitioners.shards(even, 20)) > 0).sum(axis=1).max() == 2
    assert set((partitioners.label_counts(partitioners.k_labels(even, 7, 3)) > 0).sum(axis=1)) == {3}


def test_by_column_counts_and_plot():
    data = partitioners.by_column({"site": ["b", "a", "b"], "label": ["cat", "dog", "dog"]}, "site")

    ax = partitioners.plot_labels(data, ax=matplotlib.figure.Figure().subplots())

    assert partitioners.label_counts(data).to_dict("index") == {
        "a": {"cat": 0, "dog": 1},
        "b": {"cat": 1, "dog": 1},
    }
    assert [bar.get_height() for bar in ax.patches] == [0, 1, 1, 1]


@pytest.mark.parametrize(
    ("partition", "message"),
    [
        (lambda: partitioners.dirichlet(EXAMPLES, 100, 0.1, min_size=11), "need 1,100.*only 1,003"),
        (lambda: partitioners.dirichlet(EXAMPLES, 10, 0), "`alpha`"),
        (lambda: partitioners.iid(EXAMPLES, 0), "`num_clients`"),
        (lambda: partitioners.k_labels(EXAMPLES, 3, 3), "10 labels"),
        (lambda: partitioners.k_labels({"y": [0, 0, 0, 1]}, 2, 2), "too few examples"),
        (lambda: partitioners.shards({"x": [1, 2]}, 1), "no column 'label'"),
    ],
)
def test_impossible_settings_fail_at_once(partition, message):
    with pytest.raises(ValueError, match=message):
        partition()


def test_digits_are_uneven_with_held_out_clients():
    train, test = digits.load_data()

    sizes = [part.num_examples(client) for part in (train, test) for client in part]
    assert (len(train), len(test), sum(sizes)) == (20, 5, 1797)
    assert max(sizes) > 4 * min(sizes)
    assert not set(train) & set(test)


@pytest.mark.parametrize(("iid", "least", "most"), [(True, 0, 0.2), (False, 1, 2)])
def test_synthetic_clients_differ_unless_iid(iid, least, most):
    train, _ = synthetic.load_data(iid=iid)

    features = [train.arrays(client)[0] for client in train]
    assert least < np.std([x.mean(axis=0) for x in features]) < most
    np.testing.assert_allclose(max(features, key=len).var(axis=0), np.arange(1, 61) ** -1.2, rtol=0.25)
