import numpy as np
import pytest
import tensorflow as tf

import tff_lite as tff
from tff_lite.backends.mapreduce import federated_secure_modular_sum
from tff_lite.types import SequenceType, TensorType, at_clients, at_server

pytestmark = pytest.mark.usefixtures("any_context")
add = tff.tf_computation(lambda a, b: a + b)


def on_clients(fn, *members):
    return tff.federated_computation(fn, *map(at_clients, members))


def test_sums_means_and_extremes():
    member = {"b": np.float32, "a": TensorType(np.float64, [2])}
    values = [{"b": 1.0, "a": [-1.0, -4.0]}, {"b": 5.0, "a": [-3.0, -2.0]}]

    def everything(x, w):
        return (
            tff.federated_sum(x),
            tff.federated_mean(x),
            tff.federated_mean(x, w),
            tff.federated_min(x),
            tff.federated_max(x),
        )

    results = on_clients(everything, member, np.int32)(values, [2**29, 3 * 2**29])
    assert [[result["b"], *result["a"]] for result in results] == [
        [6, -4, -6],
        [3, -2, -3],
        [4, -2.5, -2.5],
        [1, -3, -4],
        [5, -1, -2],
    ]


def test_an_empty_cohort_gives_the_zero():
    assert on_clients(lambda x: (tff.federated_sum(x), x + x), np.int32)([]) == (0, [])


def test_an_aggregate_may_grow_and_keeps_the_clients_in_order():
    vector = TensorType(np.int32, [None])
    append = tff.tf_computation(lambda so_far, x: tf.concat([so_far, [x]], 0), vector, np.int32)
    join = tff.tf_computation(lambda a, b: tf.concat([a, b], 0))
    collect = on_clients(
        lambda x: tff.federated_aggregate(x, [], append, join, tff.tf_computation(lambda a: a)), np.int32
    )
    assert collect(range(100)).tolist() == list(range(100))


def test_lambdas_capture():
    @tff.federated_computation(np.int32, at_clients(SequenceType(np.int32)))
    def run(scale, sequences):
        step = tff.federated_computation(lambda total, x: total + x * scale)
        plus = tff.federated_computation(lambda a, b: a + b + scale - scale)
        return tff.federated_aggregate(
            tff.sequence_reduce(sequences, scale, step),
            0,
            plus,
            plus,
            tff.federated_computation(lambda a: a * scale),
        )

    assert run(10, [[1, 2], [3]]) == 800


def test_a_computation_can_take_another():
    function = tff.FunctionType(np.int32, np.int32)
    twice = tff.federated_computation(lambda f, x: f(f(x)), function, np.int32)
    assert (
        tff.federated_computation(lambda x: twice(tff.tf_computation(lambda y: y * y), x), np.int32)(3) == 81
    )


def test_arithmetic_selection_and_unpacking():
    @tff.federated_computation(at_clients({"a": np.float64, "b": np.float64}), at_server(np.float32))
    def run(pair, scale):
        a, b = pair
        return (2 * a - pair.b + 1) / pair["a"], pair[-1:], (pair + pair * 2)[1], 1 / scale - scale, 1 - b

    quotient, tail, tripled, server, rest = run([(2.0, 3.0)], 2.0)
    assert (quotient, tail[0].b, tripled, server, rest) == ([1], 3, [9], -1.5, [-2])


def test_sequence_operators_plain_and_placed():
    square = tff.tf_computation(lambda x: x * x)
    sequence = SequenceType(np.int32)
    assert (
        tff.federated_computation(lambda xs: tff.sequence_sum(tff.sequence_map(square, xs)), sequence)(
            [1, 2, 3]
        )
        == 14
    )
    assert tff.federated_computation(tff.sequence_sum, at_server(sequence))([1, 2]) == 3
    mapped = on_clients(lambda xs: tff.sequence_map(square, xs), sequence)([[1, 2], []])
    assert [list(dataset.as_numpy_iterator()) for dataset in mapped] == [[1, 4], []]
    assert on_clients(lambda xs, start: tff.sequence_reduce(xs, start, add), sequence, np.int32)(
        [[1, 2], [3]], [10, 20]
    ) == [13, 23]


def test_every_kind_of_client_data_in_one_cohort():
    batch = {"y": TensorType(np.int32, [None]), "x": TensorType(np.int32, [None, None])}
    count = tff.tf_computation(lambda total, e: total + 100 * tf.reduce_sum(e["y"]) + tf.reduce_sum(e["x"]))
    arrays = {"x": np.array([[1, 2], [3, 4], [5, 6]], np.int32), "y": np.array([1, 2, 3], np.int32)}
    source = tff.simulation.datasets.ClientData.from_arrays({"a": arrays}).shuffle().batch(2).repeat(2)["a"]
    uneven = [{"y": [1], "x": [[1]]}, {"y": [1, 1], "x": [[1, 1, 1]]}]
    clients = [source, tf.data.Dataset.from_tensor_slices(arrays).batch(2), [arrays], uneven, []]
    assert (
        on_clients(lambda xs: tff.sequence_reduce(xs, 0, count), SequenceType(batch))(clients * 5)
        == [1242, 621, 621, 304, 0] * 5
    )


@pytest.mark.parametrize("select", [tff.federated_select, tff.federated_secure_select])
def test_select(select):
    @tff.federated_computation(at_clients((np.int32, [2])), at_server((np.float32, [3])))
    def run(keys, table):
        return tff.sequence_sum(
            select(
                keys,
                tff.federated_value(3, tff.SERVER),
                table,
                tff.tf_computation(lambda rows, key: rows[key]),
            )
        )

    assert run([[0, 1], [2, 2]], [1, 10, 100]) == [11, 200]
    for key in -1, 3:
        with pytest.raises(tf.errors.InvalidArgumentError, match=r"(?s)Client 1 failed.*Keys must be"):
            run([[0, 1], [key, 2]], [1, 10, 100])


@pytest.mark.parametrize("dtype", [np.int8, np.uint8, np.int32, np.uint32, np.int64, np.uint64])
def test_the_modular_sum_wraps_any_integer(dtype):
    limits = np.iinfo(dtype)
    values = np.random.default_rng(0).integers(limits.min, limits.max, 9, dtype, endpoint=True)
    run = tff.federated_computation(federated_secure_modular_sum, at_clients(dtype), np.int64)
    for modulus in 7, min(limits.max + 1, 2**63 - 1):
        assert run(values, modulus) == sum(values.tolist()) % modulus
    with pytest.raises(tf.errors.InvalidArgumentError, match="modulus must be positive"):
        run(values, 0)


def test_bounded_secure_sums_take_one_bound_or_one_for_each_tensor():
    def sums(x):
        return tff.federated_secure_sum(x, {"a": 9, "b": 2**61}), tff.federated_secure_sum_bitwidth(x, 62)

    run = on_clients(sums, {"a": np.int32, "b": np.int64})
    assert run([(9, 2**61 - 1), (1, 2**61), (0, 5)]) == ({"a": 10, "b": 2**62 + 4},) * 2


@pytest.mark.parametrize(
    ("operator", "bound", "values", "complaint"),
    [
        (tff.federated_secure_sum, 9, np.int32([1, 10]), r"(?s)Client 1 failed.*takes values from 0"),
        (tff.federated_secure_sum, 9, np.int32([-1, 1]), r"(?s)Client 0 failed.*takes values from 0"),
        (tff.federated_secure_sum_bitwidth, 3, np.int32([8]), "takes values from 0"),
        (tff.federated_secure_sum_bitwidth, 63, np.int64([1]), "bitwidth must be from 1 to 62"),
        (tff.federated_secure_sum, 2**30, np.int32([2**30] * 2), "overflows int32"),
        (tff.federated_secure_sum, 2**62, np.int64([2**62] * 4), "overflows int64"),
    ],
)
def test_bounded_secure_sums_check_range_and_overflow(operator, bound, values, complaint):
    with pytest.raises(tf.errors.InvalidArgumentError, match=complaint):
        on_clients(lambda x: operator(x, bound), values.dtype)(values)


def test_among_restricts_every_aggregation_inside_it():
    even, small = tff.tf_computation(lambda x: x % 2 == 0), tff.tf_computation(lambda x: x < 5)

    def run(x):
        def inner(x):
            return tff.federated_stack(x), tff.federated_among(
                tff.federated_map(small, x), tff.federated_sum, x
            )

        return tff.federated_among(tff.federated_map(even, x), inner, x), tff.federated_sum(x)

    (stacked, nested), everyone = on_clients(run, np.int32)(range(8))
    assert (stacked.tolist(), nested, everyone) == ([0, 2, 4, 6], 6, 28)


def test_client_state_follows_ids_and_survives_skipped_rounds():
    start = tff.federated_computation(lambda: tff.federated_client_states(np.int32))

    @tff.federated_computation(start.type_signature.result, at_clients(np.int32))
    def count(table, x):
        return tff.federated_store(
            table, tff.federated_load(table, tff.federated_value(100, tff.SERVER)) + x
        ), tff.federated_client_ids()

    first, ids = count(start(), {"a": 1, "b": 2})
    second, _ = count(count(first, {"c": 3})[0], {"b": 10, "c": 20})
    assert ids == [b"a", b"b"]
    assert {key: second[key] for key in second} == {"a": 101, "b": 112, "c": 123}
    assert {key: first[key] for key in first} == {"a": 101, "b": 102}
    with pytest.raises(ValueError, match="client 0 has no id"):
        count(first, [1, 2])
