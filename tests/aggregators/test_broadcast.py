from collections import OrderedDict

import numpy as np
import pytest
import tensorflow as tf
from numpy.testing import assert_allclose, assert_array_equal

from tests.aggregators.helpers import vectors
from tests.aggregators.stateful_stage import shifting_encoder
from tff_lite import learning
from tff_lite.aggregators import encoders, tensor_encoding
from tff_lite.backends.native import local_execution_context

library = tensor_encoding.encoders


class CountSame(learning.models.VariableModel):
    """Counts the entries of the data that equal its weights exactly."""

    input_spec = property(lambda self: OrderedDict(temp=tf.TensorSpec([None])))
    trainable_variables = property(lambda self: [self.given])
    non_trainable_variables = ()
    local_variables = property(lambda self: [self.same])

    def __init__(self):
        self.given, self.same = tf.Variable(tf.zeros(4)), tf.Variable(0.0, trainable=False)

    def predict_on_batch(self, x, training=True):
        return tf.zeros_like(x)

    def forward_pass(self, batch_input, training=True):
        self.same.assign_add(tf.reduce_sum(tf.cast(batch_input["temp"] == self.given, tf.float32)))
        return learning.models.BatchOutput(
            tf.constant(0.0), batch_input["temp"], tf.shape(batch_input["temp"])[0]
        )

    def report_local_unfinalized_metrics(self):
        return OrderedDict(num_same=self.same)

    def metric_finalizers(self):
        return OrderedDict(num_same=lambda total: total)


def library_quantization(bits):
    return lambda spec: library.as_simple_encoder(library.uniform_quantization(bits), spec)


def count_same(broadcast):
    clients = [[[1, 10, 2, 7], [6, 11, 5, 8]], [[9, 12, 13, 7]], [[1, 22, 23, 24], [5, 10, 5, 7]]]
    data = [[{"temp": np.float32(batch)} for batch in client] for client in clients]
    evaluate = learning.build_federated_evaluation(CountSame, broadcast)
    assert evaluate.type_signature == learning.build_federated_evaluation(CountSame).type_signature
    result = evaluate(OrderedDict(trainable=[np.float32([5, 10, 5, 7])], non_trainable=[]), data)
    assert list(result) == ["eval"]
    return result["eval"]["num_same"]


@pytest.mark.parametrize("quantization", [library_quantization, encoders.uniform_quantization])
def test_twelve_bits_carry_the_weights_exactly_and_two_do_not(quantization):
    fine, coarse = (
        learning.build_encoded_broadcast_process_from_model(CountSame, quantization(n)) for n in (12, 2)
    )

    assert count_same(fine) == 8
    assert count_same(coarse) < 8


def test_a_stateless_encoder_has_an_empty_state_and_no_measurements():
    process = learning.build_encoded_broadcast_process_from_model(CountSame, library_quantization(8))

    assert isinstance(process, learning.templates.DistributionProcess)
    assert str(process.state_type) == "<trainable=<<>>,non_trainable=<>>@SERVER"
    assert str(process.next.type_signature.result.measurements) == "<>@SERVER"


def test_every_client_gets_the_same_payload_which_differs_by_round_and_tensor():
    [vector] = vectors(1, 512)
    process = learning.build_encoded_broadcast_process(
        [tf.TensorSpec([512])] * 2, encoders.rotated_quantization(8)
    )

    with local_execution_context(default_num_clients=2):
        first = process.counted_next(process.initialize(), [vector, vector])
        second = process.next(first.state, [vector, vector])

    assert first.measurements["encoded_bytes"] == 2 * (
        512 + 8 + 16
    )  # Levels, their range, the rotation's key.
    assert_array_equal(*first.result)
    assert_allclose(second.result[0], [vector, vector], atol=0.05)
    assert not np.array_equal(first.result[0], second.result[0])
    assert not np.array_equal(*first.result[0])


def test_a_stateful_encoder_advances():
    process = learning.build_encoded_broadcast_process(tf.TensorSpec([2]), shifting_encoder())

    with local_execution_context(default_num_clients=1):
        state = process.next(process.initialize(), [1.0, 2.0]).state
        output = process.next(state, [4.0, 1.0])

    assert (state[-1], output.state[-1]) == (3, 5)
    assert_array_equal(output.result, [[4, 1]])
