import numpy as np
import pytest
import tensorflow as tf

import tff_lite as tff
from tff_lite.compiler import plan_of
from tff_lite.types import at_clients

FLOATS = at_clients(np.float32)
square = tff.tf_computation(lambda x: x * x, np.float32)
noise = tff.tf_computation(lambda: tf.random.uniform([]))


def kept_by_pass(body):
    return [len(client_pass.kept) for client_pass in plan_of(tff.federated_computation(body, FLOATS)).passes]


def test_aggregates_of_one_map_share_a_pass_whatever_their_order():
    def body(x):
        squares = tff.federated_map(square, x)
        first = tff.federated_map(square, tff.federated_sum(squares))
        return first, tff.federated_max(squares), tff.federated_mean(squares, x)

    assert kept_by_pass(body) == [0]


def test_only_values_that_cross_passes_or_are_returned_are_kept():
    def centred(x):
        return x - tff.federated_broadcast(tff.federated_mean(x))

    assert kept_by_pass(lambda x: tff.federated_sum(centred(x))) == [0, 0]
    assert kept_by_pass(lambda x: tff.federated_sum(centred(tff.federated_map(square, x)))) == [1, 0]
    assert kept_by_pass(lambda x: tff.federated_sum(tff.federated_map(square, x) + centred(x))) == [0, 0]
    assert kept_by_pass(centred) == [0, 1]


def test_dead_steps_are_dropped():
    assert kept_by_pass(lambda x: (tff.federated_sum(x), x)[1]) == []


def test_a_random_call_is_neither_duplicated_nor_merged():
    @tff.federated_computation(FLOATS)
    def draws(_):
        first, second = tff.federated_eval(noise, tff.CLIENTS), tff.federated_eval(noise, tff.CLIENTS)
        total = tff.federated_sum(first)
        return total, tff.federated_sum(first + 0 * tff.federated_broadcast(total)), tff.federated_sum(second)

    first, again, second = draws([0.0] * 5)
    assert first == again != second


def test_explain_says_what_is_kept(capsys):
    tff.explain(
        tff.federated_computation(lambda x: tff.federated_stack(tff.federated_map(square, x)), FLOATS)
    )
    text = capsys.readouterr().out
    assert "1 pass over the clients, keeping 1 client value." in text
    assert "Server holds, for every client: float32" in text


@pytest.mark.parametrize("clients", [1, 3, 400])  # The last has shards of several graph calls.
def test_large_values_aggregate_right_though_a_shards_first_is_taken_as_it_is(clients):
    vector = tff.TensorType(np.float32, [2**16])
    add = tff.tf_computation(lambda a, b: a + b)
    add_double = tff.tf_computation(lambda a, b: a + 2 * b)
    zero, report = np.zeros(vector.shape, np.float32), tff.federated_computation(lambda total: total)

    @tff.federated_computation(at_clients(vector), at_clients(np.bool_))
    def run(x, keep):
        doubled = tff.federated_aggregate(x, zero, add_double, add, report)
        return tff.federated_sum(x), tff.federated_among(keep, tff.federated_max, x), doubled

    rng = np.random.default_rng(0)
    x = rng.integers(-9, 0, (clients, 2**16)).astype(np.float32)
    keep = np.arange(clients) % 3 == (clients > 1)

    results = run(list(x), keep)

    [client_pass] = plan_of(run).passes
    assert [step.accumulates_by_merging for step in client_pass.aggregates] == [False, True, True]
    np.testing.assert_array_equal(results, [x.sum(0), x[keep].max(0), 2 * x.sum(0)])


@pytest.mark.parametrize("through_the_server", [False, True])
def test_five_thousand_chained_operators(through_the_server):
    @tff.federated_computation(at_clients(np.int32))
    def chain(x):
        for _ in range(2500 if through_the_server else 5000):
            x = (
                tff.federated_broadcast(tff.federated_max(x))
                if through_the_server
                else tff.federated_map(increment, x)
            )
        return x

    stored = tff.framework.deserialize_computation(tff.framework.serialize_computation(chain))
    assert len(plan_of(stored).passes) == (2500 if through_the_server else 1)
    if not through_the_server:
        assert chain([0, 1]) == [5000, 5001]


increment = tff.tf_computation(lambda x: x + 1, np.int32)
