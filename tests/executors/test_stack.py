import asyncio
import concurrent.futures
import json
import os
import signal
import sys
import threading

import keras
import numpy as np
import pytest
import tensorflow as tf

import tff_lite as tff
from tff_lite import framework
from tff_lite.backends.native import local_execution_context
from tff_lite.executors import shards
from tff_lite.structure import Struct
from tff_lite.types import SequenceType, at_clients, at_server

total = tff.federated_computation(tff.federated_sum, at_clients(np.float32))


def stack():
    return local_execution_context().executor


def fed_avg(*layers):
    network = keras.Sequential([keras.Input((3,)), *layers, keras.layers.Dense(1)])
    model = tff.learning.models.from_keras_model(
        network, "mse", (tf.TensorSpec([None, 3]), tf.TensorSpec([None, 1]))
    )
    return tff.learning.algorithms.build_weighted_fed_avg(model, tff.learning.optimizers.build_sgdm(0.1))


BATCH = np.ones((2, 3), np.float32), np.ones((2, 1), np.float32)


def test_the_protocol():
    executor = stack()
    value = executor.create_value([1, 2, 3], (np.int64, [3]))
    pair = executor.create_struct([value, value])
    selected = executor.create_selection(pair, 0)
    assert [part.tolist() for part in pair.compute()] == [[1, 2, 3]] * 2
    assert (selected.compute().tolist(), selected.type_signature) == ([1, 2, 3], value.type_signature)


def test_an_intrinsic_can_be_called_directly():
    executor = stack()
    argument = executor.create_struct(
        [executor.create_value([1, 2], at_clients(np.int32)), executor.create_value(4)]
    )
    signature = tff.FunctionType(argument.type_signature, at_server(np.int32))
    result = executor.create_call(
        executor.create_value(framework.Intrinsic("federated_secure_sum_bitwidth", signature)), argument
    )
    assert (result.compute(), result.type_signature) == (3, signature.result)


@pytest.mark.parametrize("workers", [2, 7])
def test_the_worker_count_does_not_change_a_float_sum(workers):
    values = np.random.default_rng(0).normal(size=1000)
    with local_execution_context(workers=1):
        expected = total(values)
    with local_execution_context(workers=workers):
        assert total(values) == expected != total(np.sort(values))


def test_shards_cover_the_cohort_in_order_and_merge_into_one():
    rng = np.random.default_rng(0)
    for count in 1, 2, 16, 17, 100, 5000:
        column = [type("Source", (), {"cost": cost}) for cost in rng.lognormal(2, 3, count)]
        cut = shards.cut([column], [None] * count, metered=False)
        assert [leaf for shard in cut for leaf in shard.columns[0]] == column and all(
            shard.ids for shard in cut
        )
        ready = {(index, index + 1) for index in range(len(cut))}
        for left, right in shards.merge_tree(0, len(cut)):
            assert {left, right} <= ready
            ready ^= {left, right, (left[0], right[1])}
        assert ready == {(0, len(cut))}


def test_the_tracing_executor_numbers_values():
    executor = framework.TracingExecutor(stack())
    executor.create_selection(
        executor.create_struct({"a": executor.create_value(10), "b": executor.create_value(11)}), 1
    )
    assert executor.trace[2:] == [("create_struct", Struct.named(a=1, b=2), 3), ("create_selection", 3, 1, 4)]


def test_tracing_counts_calls_and_bytes(tmp_path):
    @tff.federated_computation(at_server((np.float32, [10])), at_clients(np.float32))
    def run(weights, x):
        scaled = tff.federated_broadcast(weights) * x
        return tff.federated_among(
            tff.federated_map(tff.tf_computation(lambda x: x > 1), x), tff.federated_sum, scaled
        )

    with local_execution_context(trace=True) as context:
        assert run(np.ones(10), [1, 2, 3])[0] == 5
    summary = context.tracer.summary()
    assert (summary["calls"], summary["bytes_to_clients"], summary["bytes_to_server"]) == (1, 120, 80)
    context.tracer.export_chrome_trace(tmp_path / "trace.json")
    spans = json.loads((tmp_path / "trace.json").read_text())["traceEvents"]
    assert sorted(span["name"] for span in spans) == ["call", "pass", "shard", "shard", "shard"]


def test_the_caching_executor_names_and_reuses_values():
    executor = framework.CachingExecutor(stack())
    ten, eleven = executor.create_value(10), executor.create_value(11)
    pair = executor.create_struct([ten, eleven])
    assert (ten.identifier, eleven.identifier, pair.identifier, str(pair.compute())) == (
        "1",
        "2",
        "<1,2>",
        "<10,11>",
    )
    assert executor.create_struct((ten, eleven)) is pair and executor.create_value(10) is ten


def test_only_calls_that_cannot_differ_are_cached():
    double = tff.tf_computation(lambda x: 2 * x, (np.float32, [2]))
    jitter = tff.tf_computation(lambda x: x + tf.random.uniform([]), np.float32)
    first = tff.tf_computation(lambda xs: next(iter(xs)), SequenceType(np.int64))
    shuffled = tf.data.Dataset.range(10**4).shuffle(10**4)
    with local_execution_context(cache=True, trace=True) as context:
        argument = np.float32([1, 2])
        double(argument)[:] = 0
        assert double(argument).tolist() == [2, 4]
        assert [event.name for event in context.tracer.events].count("server") == 1
        argument += 1
        assert double(argument).tolist() == [4, 6]
        assert len({jitter(0) for _ in range(3)}) > 1 and len({first(shuffled) for _ in range(3)}) > 1


def test_each_thread_has_its_own_context():
    count = tff.federated_computation(lambda: tff.federated_sum(tff.federated_value(1, tff.CLIENTS)))
    barrier = threading.Barrier(4)

    def in_context(clients):
        with local_execution_context(default_num_clients=clients):
            barrier.wait()
            return {count() for _ in range(10)}

    with concurrent.futures.ThreadPoolExecutor(4) as pool:
        assert list(pool.map(in_context, [1, 2, 3, 40])) == [{1}, {2}, {3}, {40}]
        tff.backends.native.set_local_execution_context(default_num_clients=9)
        try:
            assert pool.submit(count).result() == 9
        finally:
            framework.set_default_context(None)


def test_debug_mode_runs_the_models_python_for_each_batch():
    seen = []

    def spy(x):
        if tf.executing_eagerly():
            seen.append((threading.current_thread(), x.numpy().shape))
        return x

    process = fed_avg(keras.layers.Lambda(spy, output_shape=(3,)))
    state, seen[:] = process.initialize(), []
    with local_execution_context(debug=True):
        debugged = process.next(state, [[BATCH] * 2, [BATCH]]).state
    assert seen == [(threading.current_thread(), (2, 3))] * 3
    compiled = process.next(state, [[BATCH] * 2, [BATCH]]).state
    np.testing.assert_allclose(
        *(result.global_model_weights.trainable[0] for result in (debugged, compiled)), rtol=1e-6
    )


def test_a_round_runs_in_an_event_loop_with_no_port_or_subprocess():
    events, listening = [], threading.Event()
    risky = ("socket.bind", "socket.connect", "subprocess.Popen", "os.fork", "os.posix_spawn")
    sys.addaudithook(lambda event, _: events.append(event) if listening.is_set() and event in risky else None)

    async def notebook_cell():
        listening.set()
        process = fed_avg()
        metrics = process.next(process.initialize(), [[BATCH]] * 3).metrics
        listening.clear()
        return metrics["client_work"]["train"]["num_examples"]

    assert asyncio.run(notebook_cell()) == 6 and events == []


@pytest.mark.parametrize("kind", ["dataset", "arrays"])
def test_ctrl_c_stops_the_workers_and_leaves_the_state_usable(kind):
    process = fed_avg(keras.layers.Dense(2000), keras.layers.Dense(2000))
    state = process.initialize()
    if kind == "dataset":
        short = tf.data.Dataset.from_tensors(BATCH)
        long = short.repeat()
    else:
        data = tff.simulation.datasets.ClientData.from_arrays({"a": BATCH}).batch(2)
        short, long = data["a"], data.repeat(10**6)["a"]  # Hours of work.
    with local_execution_context(workers=2):
        expected = process.next(state, [short] * 2).state.global_model_weights.trainable[0]
        threading.Timer(1, os.kill, (os.getpid(), signal.SIGINT)).start()
        with pytest.raises(KeyboardInterrupt):
            process.next(state, [long] * 4)
        # This needs a worker, so it returns only once the interrupted round has let go of one.
        np.testing.assert_array_equal(
            process.next(state, [short] * 2).state.global_model_weights.trainable[0], expected
        )


def test_a_source_that_fails_to_open_is_named_and_one_may_call_a_computation():
    def load(client):
        return np.float32([total([1, 2]) / int(client)])

    data = tff.simulation.datasets.ClientData.from_function(["1", "3", "x"], load)
    sums = tff.federated_computation(tff.sequence_sum, at_clients(SequenceType(np.float32)))
    assert sums([data["1"], data["3"]] * 3) == [3, 1] * 3
    with pytest.raises(ValueError, match="'x'"):
        sums([data["1"], data["x"]])
