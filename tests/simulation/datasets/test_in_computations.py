import collections

import numpy as np
import pytest
import tensorflow as tf

from tff_lite.frontend import federated_computation, federated_map, sequence_reduce, tf_computation
from tff_lite.simulation.datasets import ClientData
from tff_lite.types import CLIENTS, FederatedType, SequenceType, to_type

CLIENTS_ARRAYS = {
    1: {"z": np.array([1, 2, 3]), "a": np.array([b"x", b"yy", b""], object)},
    2: {"z": np.array([10]), "a": np.array([b"xyz"], object)},
    3: {"z": [], "a": []},
}


def totals(element_spec):
    """Each client's sum of `z` and of the lengths of `a`."""

    @tf_computation(to_type(tf.TensorSpec([2], tf.int64)), to_type(element_spec))
    def add(total, element):
        lengths = tf.cast(tf.strings.length(element["a"]), tf.int64)
        return total + tf.stack([tf.reduce_sum(element["z"]), tf.reduce_sum(lengths)])

    @federated_computation(FederatedType(SequenceType(to_type(element_spec)), CLIENTS))
    def total(clients):
        return sequence_reduce(clients, np.zeros(2, np.int64), add)

    return total


@pytest.mark.parametrize(
    "prepare",
    [
        lambda data: data.repeat(2),
        lambda data: data.shuffle().repeat(2).batch(4),
        lambda data: data.shuffle().preprocess(lambda dataset: dataset.repeat(2).batch(4)),
        lambda data: data.map_arrays(collections.OrderedDict).preprocess(lambda dataset: dataset.repeat(2)),
    ],
)
def test_sources_datasets_and_ids_give_the_same_result(prepare):
    data = prepare(ClientData.from_arrays(CLIENTS_ARRAYS))
    total = totals(data.element_spec)

    @federated_computation(FederatedType(np.str_, CLIENTS))
    def total_by_id(ids):
        return total(federated_map(data.dataset_computation, ids))

    expected = [[12, 6], [20, 6], [0, 0]]
    np.testing.assert_equal(total([data[client] for client in data]), expected)
    np.testing.assert_equal(total([data.create_tf_dataset_for_client(client) for client in data]), expected)
    np.testing.assert_equal(total_by_id(["1", "2", "3"]), expected)


def test_dataset_computation_can_be_called_by_itself():
    data = ClientData.from_clients_and_tf_fn(["a", "b"], tf.data.Dataset.from_tensors)

    assert str(data.dataset_computation.type_signature) == "(str -> str*)"
    assert [np.asarray(element).item() for element in data.dataset_computation("b")] == [b"b"]
