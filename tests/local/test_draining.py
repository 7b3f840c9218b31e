import numpy as np
import pytest
import tensorflow as tf

import tff_lite as tff
from tff_lite.local.draining import drained
from tff_lite.local.sources import Rows
from tff_lite.types import SequenceType, at_clients

EXAMPLES = {"x": np.arange(10).reshape(5, 2), "y": np.array(list("abcde"))}


@pytest.mark.parametrize("count", [0, 5])
def test_batches_become_rows_in_the_order_of_the_type(count):
    dataset = tf.data.Dataset.from_tensor_slices(EXAMPLES).take(count).batch(2)
    rows = drained(dataset, SequenceType({"y": (np.str_, [None]), "x": (np.int64, [None, 2])}))
    assert isinstance(rows, Rows) and rows.sizes == [2, 2, 1][:count]
    assert b"".join(rows.columns[0]) == b"abcde"[:count]
    np.testing.assert_array_equal(rows.columns[1], EXAMPLES["x"][:count])


def test_datasets_that_do_not_drain_are_still_read_whole():
    stream = iter(range(4))
    spec = tf.TensorSpec([None], tf.int64)
    clients = [
        tf.data.Dataset.from_generator(lambda: (([n], [0]) for n in stream), output_signature=(spec, spec)),
        tf.data.Dataset.from_tensors((np.ones(2**21, np.int64), np.ones(2**21, np.int64))).repeat(3),
        tf.data.Dataset.from_tensors((np.int64([1, 2]), np.int64([4]))),
    ]
    add = tff.tf_computation(lambda total, batch: total + tf.reduce_sum(tf.concat(batch, 0)))
    sums = tff.federated_computation(
        lambda data: tff.sequence_reduce(data, np.int64(0), add), at_clients(SequenceType((spec, spec)))
    )
    assert sums(clients) == [6, 6 * 2**21, 7]
