"""The paths that a GPU takes, on four logical CPU devices. test_devices.py runs this file."""

import threading

import numpy as np
import pytest
import tensorflow as tf

import tff_lite as tff
from tests.executors import training
from tff_lite.executors import devices, lockstep

tf.config.set_logical_device_configuration(
    tf.config.list_physical_devices("CPU")[0], [tf.config.LogicalDeviceConfiguration()] * 4
)
DEVICES = [f"CPU:{number}" for number in range(4)]


def on_four(**options):
    return tff.backends.native.local_execution_context(client_devices=DEVICES, **options)


@pytest.fixture
def steps(monkeypatch):
    """Gathers (whether compiled, clients stacked, batch size) of each step that runs in lockstep."""
    ran, run = set(), lockstep.run_on_device
    earlier = set(threading.enumerate())  # Those of a call that failed may still be finishing a step.

    def noting(function, device, arguments):
        results = run(function, device, arguments)
        library = function.graph.as_graph_def().library.function
        is_compiled = any("_XlaMustCompile" in f.attr and f.attr["_XlaMustCompile"].b for f in library)
        if threading.current_thread() not in earlier:
            ran.add((is_compiled, *arguments[2].shape[1:]))
        return results

    monkeypatch.setattr(lockstep, "run_on_device", noting)
    return ran


def batches(sizes, value=1.0):
    return [np.full(size, value, np.float32) for size in sizes]


@pytest.mark.parametrize("name", ["plain", "compressed", "private"])
def test_four_devices_give_the_same_bits_as_one(name):
    context = on_four(server_device="CPU:3", trace=True)
    np.testing.assert_array_equal(training.train(name, context), training.on_threads(name))
    assert {event.details["device"] for event in context.tracer.events if event.name == "shard"} == set(
        DEVICES
    )
    assert context.describe().endswith("CPU:0, CPU:1, CPU:2, CPU:3; server on CPU:3")


@pytest.mark.parametrize(
    ("name", "options", "expected"),
    [
        ("plain", {"xla": True}, (True, 1, 4)),
        ("plain", {"xla": True, "stack_clients": 2}, (True, 2, 4)),
        ("private", {"stack_clients": 2}, (False, 2, 4)),
        ("convolutional", {"stack_clients": 2}, (False, 2, 4)),
        ("compressed", {"xla": True, "stack_clients": 2}, (False, 2, 4)),  # Its dropout rules XLA out.
    ],
)
def test_xla_and_stacking_agree_with_the_plain_path(steps, name, options, expected):
    found = training.train(name, on_four(**options))
    # Quantization turns a last bit into a whole level, now and then.
    np.testing.assert_allclose(found, training.on_threads(name), atol=1e-4 if name == "compressed" else 1e-5)
    assert expected in steps


def test_stacks_of_ragged_clients_match_numpy_in_few_shapes(steps):
    rng = np.random.default_rng(0)
    sizes = [[3] * rng.integers(5) + rng.integers(1, 9, rng.integers(3)).tolist() for _ in range(200)]
    data = [[rng.normal(size=size).astype(np.float32) for size in own] for own in sizes]
    with on_four(xla=True, stack_clients=4):
        totals, total = training.client_sums(lambda total, value: 0.5 * total + value)(data)
    expected = [sum(batch.sum() * 0.5**age for age, batch in enumerate(reversed(own))) for own in data]
    np.testing.assert_allclose([*totals, total], [*expected, sum(expected)], atol=1e-4)
    assert (True, 4, 3) in steps
    assert {lanes for _, lanes, _ in steps} <= {1, 2, 4}


def test_batch_sizes_beyond_a_few_are_not_compiled(steps):
    with on_four(xla=True):
        totals, _ = training.client_sums()([batches([size] * 2) for size in range(1, 11)])
    assert totals == list(range(2, 22, 2))
    assert len(steps) == 4


def test_weights_reach_each_device_once_and_accumulators_stay_there(monkeypatch):
    seen, fold_shard = [], devices.DeviceExecutor.fold_shard

    def noting(executor, client_pass, shared, zero, shard):
        folded = fold_shard(executor, client_pass, shared, zero, shard)
        seen.append((executor.device, shared, folded.partial))
        return folded

    monkeypatch.setattr(devices.DeviceExecutor, "fold_shard", noting)
    process, data = training.process("plain"), training.population()
    with on_four(xla=True, stack_clients=2):
        process.next(process.initialize(), [data[client] for client in data])
    assert len(seen) > len({id(shared[0]) for _, shared, _ in seen}) == 4
    for device, shared, partial in seen:
        assert all(tensor.device.endswith(device) for tensor in shared + partial)


def test_a_failing_client_in_a_stack_is_named():
    data = {f"site {number}": batches([2, 2], -1.0 if number == 37 else 1.0) for number in range(64)}
    with on_four(xla=True, stack_clients=4), pytest.raises(tf.errors.InvalidArgumentError, match="'site 37'"):
        training.client_sums(training.unless_negative)(data)


def through_a_variable(total, value):
    variable = tf.Variable(total)
    variable.assign_add(value)
    return variable.read_value()


def through_text(total, value):
    return total + tf.strings.to_number(tf.strings.as_string(value))


@pytest.mark.parametrize("step", [through_a_variable, through_text])
def test_steps_that_xla_cannot_take_still_run(steps, step):
    with on_four(xla=True, stack_clients=4):
        totals, _ = training.client_sums(step)([batches([1, 1], number) for number in range(64)])
    assert totals == list(range(0, 128, 2))
    assert steps == ({(False, 4, 1)} if step is through_text else set())


def test_stacked_clients_draw_their_own_random_numbers():
    with on_four(xla=True, stack_clients=4):
        noisy = training.client_sums(lambda total, _: total + tf.random.normal([]))
        totals, _ = noisy([batches([1, 1])] * 64)
    assert len(set(totals)) == 64


def test_datasets_run_on_devices_too():
    data = [tf.data.Dataset.range(number, output_type=tf.float32).batch(2) for number in range(6)]
    with on_four(xla=True, stack_clients=4):
        assert training.client_sums()(data) == ([0, 0, 1, 3, 6, 10], 20)
