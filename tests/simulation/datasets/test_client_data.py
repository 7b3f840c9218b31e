import collections
import pickle

import numpy as np
import pytest
import tensorflow as tf

from tff_lite.local.sources import RowForm
from tff_lite.simulation.datasets import ClientData


def counting(**sizes):
    return ClientData.from_arrays({name: np.arange(size) for name, size in sizes.items()})


def streamed(size):
    return ClientData.from_clients_and_tf_fn(["a", "b"], lambda _: tf.data.Dataset.range(size))


def as_lists(elements):
    return [np.asarray(element).tolist() for element in elements]


def random_steps(rng):
    choices = [
        lambda: ("batch", int(rng.integers(1, 5)), bool(rng.integers(2))),
        lambda: ("repeat", int(rng.integers(0, 4))),
        lambda: ("take", int(rng.integers(0, 9))),
        lambda: ("repeat", None),
    ]
    chosen = [choices[i]() for i in rng.permutation(4)[: rng.integers(1, 5)]]
    return [*chosen, ("take", 11)] if ("repeat", None) in chosen else chosen


@pytest.mark.parametrize("seed", range(40))
def test_steps_in_any_order_agree_with_tf_data(seed):
    rng = np.random.default_rng(seed)
    rows = int(rng.integers(0, 9))
    data, expected = counting(a=rows), tf.data.Dataset.range(rows)
    for name, *args in random_steps(rng):
        data, expected = getattr(data, name)(*args), getattr(expected, name)(*args)

    assert data.element_spec == expected.element_spec
    assert as_lists(data["a"]) == as_lists(expected)
    assert as_lists(data.create_tf_dataset_for_client("a")) == as_lists(expected)
    assert data["a"].cost == sum(np.size(element) for element in expected)


def test_steps_copy_no_examples_and_clients_share_one_spec():
    x = np.ones((5, 3), np.float32)
    data = ClientData.from_arrays({7: (x, np.arange(5)), 8: (x, np.arange(5))}).shuffle().repeat(2).batch(4)

    rows = data[7].snapshot().open()

    assert rows.columns[0] is x
    assert (rows.sizes, rows.form) == ([4, 4, 2], RowForm.BATCHES)
    assert data[7].element_spec is data[8].element_spec
    assert (data.client_ids, data[7].client_id) == ([7, 8], "7")
    assert repr(data[7]) == "<ClientDataset 7, 5 examples, elements (float32[?,3], int64[?])>"


def test_columns_follow_the_first_clients_key_order():
    first = collections.OrderedDict(y=[1], x=["é"])
    data = ClientData.from_arrays({"empty": {"y": [], "x": []}, "a": first, "b": {"x": ["z"], "y": [2]}})

    assert [column.tolist() for column in data["b"].open().columns] == [[2], [b"z"]]
    assert list(data["a"]) == [{"y": 1, "x": "é".encode()}]
    assert data["empty"].open().columns[0].dtype == np.int32


@pytest.mark.parametrize(
    "make", [lambda: counting(a=20, b=20), lambda: streamed(20)], ids=["arrays", "stream"]
)
def test_shuffles_differ_by_epoch_use_and_client_but_repeat_in_a_rerun(make):
    def run():
        data = make().shuffle().repeat(2)
        return [as_lists(data[client]) for client in "aab"]

    uses = run()
    epochs = [tuple(use[start : start + 20]) for use in uses for start in (0, 20)]

    assert len(set(epochs)) == 6
    assert all(sorted(epoch) == list(range(20)) for epoch in epochs)
    assert run() == uses


@pytest.mark.parametrize(
    "make", [lambda: counting(a=20, b=20), lambda: streamed(20)], ids=["arrays", "stream"]
)
def test_a_rounds_order_depends_on_seed_round_and_client_alone(make):
    data, seeded = make().shuffle(), make().shuffle(seed=5)
    first = as_lists(data.for_round(3, seed=1)["a"])
    list(data["a"])

    assert as_lists(data.for_round(3, seed=1)["a"]) == first
    for other in data.for_round(4, seed=1)["a"], data.for_round(3, seed=2)["a"], data.for_round(3, 1)["b"]:
        assert as_lists(other) != first
    assert as_lists(seeded.for_round(3, seed=1)["a"]) == as_lists(seeded.for_round(3, seed=2)["a"])


def test_a_round_also_fixes_the_order_for_traced_ids():
    data = counting(a=20).shuffle()
    data.serializable_dataset_fn(tf.constant("a"))
    view = data.for_round(1)

    assert as_lists(view.serializable_dataset_fn(tf.constant("a"))) == as_lists(view["a"])


def test_shuffles_are_uniform():
    data = counting(a=3).shuffle()

    counts = collections.Counter(tuple(data["a"].snapshot().open().order) for _ in range(6000))

    assert len(counts) == 6
    assert all(880 < count < 1120 for count in counts.values())


def test_shuffling_after_batching_moves_whole_batches():
    batches = as_lists(counting(a=19).batch(2).shuffle()["a"])

    assert batches != sorted(batches) == as_lists(tf.data.Dataset.range(19).batch(2))


def test_preprocess_is_traced_once_and_reshuffles_under_a_global_seed():
    traces = []

    def prepare(dataset):
        traces.append(1)
        return dataset.map(lambda x: x if x > 0 else -x - 1).shuffle(20).batch(20)

    tf.random.set_seed(0)
    try:
        data = counting(a=20, b=20).preprocess(prepare)
        first, second = as_lists(data["a"].open()), as_lists(data["a"].open())
    finally:
        tf.random.set_seed(None)

    assert first != second
    assert sorted(first[0]) == [-1, *range(1, 20)]
    assert (len(traces), data.is_batched) == (1, True)


def halve(dataset):
    return dataset.map(lambda x: x // 2)


def test_a_snapshot_pickles_with_its_order():
    source = counting(a=9).shuffle().preprocess(halve).shuffle().batch(2)["a"].snapshot()

    assert as_lists(pickle.loads(pickle.dumps(source)).open()) == as_lists(source.open())


def test_a_function_is_called_only_for_the_clients_read():
    calls = []
    data = ClientData.from_function(range(1000), lambda i: calls.append(i) or np.full(2, i))
    source = data.map_arrays(lambda x: x + 1).batch(2)[500].snapshot()

    assert set(calls) == {0}
    assert as_lists(source) == [[501, 501]]


@pytest.mark.parametrize(
    "data",
    [
        lambda: ClientData.from_arrays({1: np.arange(1), 3: np.arange(3)}),
        lambda: ClientData.from_function([1, 3], tf.data.Dataset.range),
        lambda: ClientData.from_clients_and_tf_fn(
            [1, 3], lambda name: tf.data.Dataset.range(tf.strings.to_number(name, tf.int64))
        ),
    ],
)
def test_whole_population_views(data):
    data = data().shuffle().batch(4)

    assert sorted(map(sorted, as_lists(data.create_tf_dataset_from_all_clients(seed=0)))) == [[0], [0, 1, 2]]
    assert [sorted(batch) for batch in as_lists(data.pooled()["pooled"])] == [[0, 0, 1, 2]]
    assert [data.num_examples(client) for client in data] == [1, 3]
    assert len(list(data.datasets(limit_count=1))) == 1


def test_fingerprint_sees_values_ids_and_steps():
    changed = ClientData.from_arrays({"a": np.array([0, 1, 3])})
    all_data = [counting(a=3), counting(b=3), counting(a=3).batch(2), counting(a=3).batch(3), changed]

    assert len({data.fingerprint() for data in all_data}) == 5
    assert counting(a=3).fingerprint() == counting(a=3).fingerprint()


@pytest.mark.parametrize(
    ("clients", "message"),
    [
        ({}, "no clients"),
        ({1: [1], "1": [1]}, "several are '1'"),
        ({"a": ([1, 2], [1])}, r"client 'a'.*rows.*\[1, 2\]"),
        ({"a": np.ones((1, 2)), "b": np.ones((1, 3))}, r"client 'b'.*float64\[3\].*float64\[2\]"),
        ({"a": {"x": [1]}, "b": {"x": [1.5]}}, r"client 'b'.*\['x'\] is float32"),
        ({"a": {"x": [1]}, "b": {"z": [1]}}, r"client 'b'.*dict of \['x'\]"),
        ({"a": [np.ones((2, 3)), np.ones(2)]}, "tuple or dict"),
        ({"a": 3}, "one row for each example"),
        ({"a": ["x", None]}, "only text"),
    ],
)
def test_bad_arrays_name_the_client_and_the_fault(clients, message):
    with pytest.raises(ValueError, match=message):
        ClientData.from_arrays(clients)


@pytest.mark.parametrize(
    ("use", "message"),
    [
        (lambda data: data["z"], "no client 'z'. The ids are 'a'"),
        (lambda data: data.batch(0), "`batch_size`"),
        (lambda data: data.repeat().batch(2)["a"].open(), "never ends"),
        (lambda data: data.repeat().shuffle(), "before `repeat`"),
        (lambda data: data.batch(2).map_arrays(abs), "before"),
        (lambda data: data.leave_out("a"), "none to train on"),
    ],
)
def test_misuse_is_explained(use, message):
    with pytest.raises(ValueError, match=message):
        use(counting(a=3))
