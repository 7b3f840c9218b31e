import numpy as np
import pytest
import tensorflow as tf

import tff_lite as tff
from tff_lite.types import SequenceType, at_clients, at_server

add = tff.tf_computation(lambda a, b: a + b, np.int32, np.int32)
FLOATS, INTS, AT_SERVER = at_clients(np.float32), at_clients(np.int32), at_server(np.float32)


@pytest.mark.parametrize(
    ("body", "parameter", "complaint"),
    [
        (lambda x: tff.federated_sum(x), AT_SERVER, "must be at CLIENTS.*federated_broadcast"),
        (lambda x: tff.federated_broadcast(x), FLOATS, "must be at SERVER.*federated_sum"),
        (lambda x: tff.federated_sum(x), np.int32, "federated_value"),
        (lambda x: tff.federated_mean(x), INTS, "floating point.*tf.cast"),
        (lambda x: tff.federated_mean(x, x), at_clients((np.float32, [2])), "`weight` to be one number"),
        (lambda x: tff.federated_sum(x), at_clients(np.str_), "numbers of known shape"),
        (lambda x: tff.federated_max(x), at_clients(np.bool_), "numbers of known shape"),
        (lambda x: tff.federated_sum(x), at_clients(tf.SparseTensorSpec([2])), "numbers of known shape"),
        (lambda x: tff.federated_map(add, (x, x)), FLOATS, "`fn` takes <a=int32,b=int32>.*<float32,float32>"),
        (lambda x: tff.federated_map(abs, x), FLOATS, "tf_computation"),
        (lambda x: tff.federated_zip([x, tff.federated_sum(x)]), FLOATS, r"`value\[1\]` must be at CLIENTS"),
        (lambda x: tff.federated_secure_sum(x, 1), FLOATS, "integers"),
        (lambda x: tff.federated_secure_sum_bitwidth(x, [1, 2]), INTS, "the bound"),
        (lambda x: tff.sequence_map(add, x), INTS, "a sequence"),
        (lambda x: tff.sequence_reduce(x, 0, add), SequenceType(np.float32), "`op` takes"),
        (lambda x: tff.sequence_sum(x), SequenceType(np.str_), "a sequence of numbers"),
        (lambda x: x + "a", np.int32, "the right operand to be int32"),
        (lambda x: x / 2, np.int32, "floating point"),
        (lambda x: x[0], FLOATS, "Only a struct has fields"),
        (lambda x: 1 if x else 0, np.bool_, "tf.cond"),
        (lambda x: 1 if x == 1 else 0, np.int32, "Compare it in a tf_computation"),
        (lambda x: 1 if x != x + 1 else 0, np.int32, "Compare it in a tf_computation"),
        (lambda x: tff.tf_computation(lambda y: y + x, np.int32), np.int32, "pass the value to it"),
        (lambda x: tf.abs(x), np.int32, "tf_computation"),
        (lambda x: None, np.int32, "returned None"),
    ],
)
def test_a_tracing_error_gives_the_remedy_and_the_users_line(body, parameter, complaint):
    with pytest.raises(TypeError, match=complaint) as caught:
        tff.federated_computation(body, parameter)
    assert f"called at {__file__}:" in caught.value.__notes__[-1]


def test_the_line_is_that_of_the_operator():
    body = lambda x: tff.federated_sum(x)  # noqa: E731
    with pytest.raises(tff.types.PlacementError) as caught:
        tff.federated_computation(body, AT_SERVER)
    assert caught.value.__notes__ == [
        f"In federated_sum, called at {__file__}:{body.__code__.co_firstlineno}."
    ]


def test_misplaced_code():
    outside = tf.Variable(1, name="outside")
    with pytest.raises(TypeError, match="created outside it: outside"):
        tff.tf_computation(lambda: outside + 1)
    with pytest.raises(TypeError, match="only inside"):
        tff.federated_value(1, tff.SERVER)
    with pytest.raises(TypeError, match="federated_map"):
        tff.tf_computation(lambda x: x, FLOATS)
    with pytest.raises(TypeError, match="@tf.function"):
        tff.tf_computation(lambda x: 1 if x else 0, np.bool_)


BATCH = {"x": (np.float32, [None, 2]), "y": (np.int32, [None])}
GOOD = {"x": np.zeros((1, 2), np.float32), "y": np.zeros(1, np.int32)}
WIDE = {**GOOD, "x": np.zeros((1, 3), np.float32)}


@pytest.mark.parametrize(
    ("data", "counts", "complaint"),
    [
        (
            [[GOOD], [GOOD, WIDE]],
            [1, 2],
            r"`data\[1\].x` of client 1 to be float32\[\?,2\], but got float32\[1,3\]",
        ),
        ({"a": tf.data.Dataset.from_tensors(WIDE)}, [1], r"`data.x` of client 'a' to be float32\[\?,2\]"),
        ([[{"x": GOOD["x"]}]], [1], r"`data\[0\]` of client 0 to be <x=.*,y=.*>, but got <x=float32\[1,2\]>"),
        (tf.data.Dataset.from_tensors(GOOD), [1], "`data` to be a list with one .* for each client"),
        ([GOOD], [1], "a dataset, or a list of its elements"),
        ([[GOOD]] * 2, [1, 2.5], "`counts` of client 1 to be int32, but got float32"),
        ([[GOOD]], [2**40], "out of its range"),
        ([[GOOD]], [None], "but got None"),
        ([[GOOD]], 1, "`counts` to be a list"),
        ([[GOOD]], [1, 2], "`data` has 1 and `counts` has 2"),
    ],
)
def test_a_bad_argument_is_named_with_its_client(data, counts, complaint):
    run = tff.federated_computation(
        lambda data, counts: tff.federated_sum(counts), at_clients(SequenceType(BATCH)), INTS
    )
    with pytest.raises((TypeError, ValueError), match=complaint):
        run(data, counts)


def test_the_number_of_clients_is_never_guessed():
    count = tff.federated_computation(lambda: tff.federated_sum(tff.federated_value(1, tff.CLIENTS)))
    with pytest.raises(ValueError, match="default_num_clients"):
        count()
    with tff.backends.native.local_execution_context(default_num_clients=7):
        assert count() == 7
