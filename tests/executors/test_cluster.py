"""The Dask executor, on one cluster of worker processes on the loopback interface."""

import collections
import contextlib
import gc
import os
import signal
import socket
import threading
import time

import numpy as np
import pytest
import tensorflow as tf
from tensorflow.python.util import _pywrap_util_port

import tff_lite as tff
from tests.executors import training

distributed = pytest.importorskip("distributed")
dask = pytest.importorskip("dask")

native, ClientData = tff.backends.native, tff.simulation.datasets.ClientData
pytestmark = pytest.mark.filterwarnings("ignore:Port 8787")


def local_cluster(workers, **options):
    return distributed.LocalCluster(
        n_workers=workers, threads_per_worker=1, host="127.0.0.1", dashboard_address=None, **options
    )


@pytest.fixture(scope="module")
def cluster():
    # Workers are forked with TensorFlow imported, so one that is killed comes back at once.
    with dask.config.set({"distributed.worker.multiprocessing-method": "forkserver"}):
        distributed.utils.get_mp_context().set_forkserver_preload(["tff_lite.executors.cluster", "keras"])
        with local_cluster(2) as cluster:
            yield cluster


@pytest.fixture(scope="module")
def client(cluster):
    with distributed.Client(cluster, set_as_default=False) as client:
        yield client


@pytest.fixture
def context(client):
    client.wait_for_workers(2, timeout=60)
    return native.dask_execution_context(client, timeout=60)


@pytest.fixture(scope="module")
def sums():
    return training.client_sums()


def loaded_by(load, count=20):
    """Clients whose one example is their number. `load(client)` runs first, if on a worker."""
    driver = os.getpid()

    def read(client):
        if os.getpid() != driver:
            load(client)
        return np.float32([client])

    data = ClientData.from_function(range(count), read).batch(1)
    return [data[client] for client in data]


def parcels(cluster, client):
    return {name for name in cluster.scheduler.worker_plugins if name.startswith(client.id)}


def eventually(condition):
    deadline = time.monotonic() + 30
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.05)


@pytest.mark.parametrize("name", ["plain", "compressed", "private", "convolutional"])
def test_training_gives_the_same_bits_as_threads(context, name):
    np.testing.assert_array_equal(training.train(name, context), training.on_threads(name))


def test_a_worker_killed_in_mid_round_changes_nothing(context, tmp_path):
    trap, arrays = tmp_path / "trap", [training.examples(client) for client in range(training.CLIENTS)]

    def load(client):
        if client == 25 and trap.exists():
            trap.unlink()
            os.kill(os.getpid(), signal.SIGKILL)
        return arrays[client]

    data = ClientData.from_function(range(training.CLIENTS), load).shuffle().batch(4)
    expected = training.train("plain", native.local_execution_context(), data)
    trap.touch()
    np.testing.assert_array_equal(training.train("plain", context, data), expected)
    assert not trap.exists()


def test_a_worker_that_joins_is_used(cluster, client, context, sums, tmp_path):
    def load(_):
        (tmp_path / str(os.getpid())).touch()
        time.sleep(0.05)

    clients = loaded_by(load)
    with context:
        sums(clients)
        cluster.scale(3)
        client.wait_for_workers(3, timeout=60)
        assert sums(clients)[1] == 190
    assert len(list(tmp_path.iterdir())) == 3


def test_a_clients_error_names_it_and_is_not_retried(context, sums, tmp_path):
    def load(client):
        if client == 7:
            with (tmp_path / "tries").open("a") as file:
                file.write("x")
            raise FileNotFoundError("no such table")

    with context:
        with pytest.raises(OSError, match="Client '7' failed: .*no such table") as caught:
            sums(loaded_by(load))
        assert sums([[[1.0]], [[2.0]]])[1] == 3
    assert caught.value.client == "7"
    assert (tmp_path / "tries").read_text() == "x"


def test_an_error_in_a_graph_names_the_client(context):
    data = {f"site {number}": [[-1.0 if number == 31 else 1.0]] for number in range(50)}
    with context, pytest.raises(tf.errors.InvalidArgumentError, match="'site 31'(?s:.*)negative") as caught:
        training.client_sums(training.unless_negative)(data)
    assert caught.value.client == "site 31"


def test_a_client_that_kills_every_worker_ends_the_round(context, sums):
    def load(_):
        os.kill(os.getpid(), signal.SIGKILL)

    with context, pytest.raises(RuntimeError, match="Every worker that was given client '0' died"):
        sums(loaded_by(load, count=1))


def test_ctrl_c_frees_the_workers(client, context):
    @tff.tf_computation(np.int64)
    def count_to(stop):
        return tf.data.Dataset.range(stop)

    last = tff.tf_computation(lambda _, number: number)
    walk = tff.federated_computation(lambda stop: tff.sequence_reduce(count_to(stop), np.int64(0), last))
    run = tff.federated_computation(
        lambda stops: tff.federated_map(walk, stops), tff.types.at_clients(np.int64)
    )
    workers = len(client.nthreads())
    with context:
        run([3] * 2 * workers)
        threading.Timer(1, os.kill, [os.getpid(), signal.SIGINT]).start()
        with pytest.raises(KeyboardInterrupt):
            run([2**60] * 2 * workers)
        eventually(
            lambda: not any(client.run(lambda dask_worker: dask_worker.state.executing_count).values())
        )
        assert run([3, 4]) == [2, 3]


def test_a_pass_and_its_data_are_sent_once_and_dropped_with_them(cluster, client, context, sums):
    data = ClientData.from_arrays({number: np.float32([number] * 3) for number in range(20)})
    batched = data.batch(2)
    with context:
        sums([[[1.0]]])
        before = parcels(cluster, client)
        sums([batched[number] for number in data])
        for_data = parcels(cluster, client) - before
        sums([batched[number] for number in range(5)])
        assert parcels(cluster, client) - before == for_data
        rebatched = data.batch(3)
        sums([rebatched[0]])
        assert len(parcels(cluster, client) - before - for_data) == 1  # The steps, but not the examples.
        del data, batched, rebatched
        gc.collect()
        sums([[[1.0]]])
    assert len(for_data) == 2
    assert not parcels(cluster, client) & for_data


def test_workers_drop_what_a_departed_driver_sent(cluster, sums):
    with distributed.Client(cluster, set_as_default=False) as other:
        with native.dask_execution_context(other, timeout=60) as context:
            sums([[[1.0]]])
        assert parcels(cluster, other)
    eventually(lambda: not parcels(cluster, other))
    with context, pytest.raises(ConnectionError, match="is closed"):
        sums([[[1.0]]])


def test_lists_and_datasets_give_what_they_give_on_threads(context):
    rng = np.random.default_rng(0)
    batches = [[rng.normal(size=size).astype(np.float32) for size in (300, 7)] for _ in range(5)]
    spec = tf.TensorSpec([None], tf.float32)
    datasets = [tf.data.Dataset.from_generator(own.__iter__, output_signature=spec) for own in batches]
    decayed = training.client_sums(lambda total, value: 0.5 * total + value)

    def results():
        shuffled = [tf.data.Dataset.range(9, output_type=tf.float32).shuffle(9, seed=1).batch(1)]
        return [decayed(data) for data in (batches, datasets, shuffled, shuffled)]

    expected = results()
    with context:
        assert results() == expected
    assert expected[2] != expected[3]


def test_a_dataset_of_unknown_length_stays_so(context):
    length = tff.tf_computation(lambda numbers: numbers.cardinality(), tff.SequenceType(np.int64))
    lengths = tff.federated_computation(
        lambda data: tff.federated_map(length, data), tff.types.at_clients(tff.SequenceType(np.int64))
    )
    numbers = tf.data.Dataset.range(3)
    with context:
        assert lengths([numbers, numbers.filter(lambda n: n > 0)]) == [3, tf.data.UNKNOWN_CARDINALITY]


def test_sequences_go_to_the_clients_and_come_back(context):
    @tff.tf_computation(tff.SequenceType(np.int64), np.int64)
    def paired(numbers, own):
        return numbers.map(lambda number: collections.OrderedDict(b=number, a=own))

    @tff.federated_computation(
        tff.types.at_server(tff.SequenceType(np.int64)), tff.types.at_clients(np.int64)
    )
    def run(numbers, own):
        return tff.federated_map(paired, (tff.federated_broadcast(numbers), own))

    with context:
        results = run(tf.data.Dataset.range(2), [5, 6, 7])
    assert list(results[0].element_spec) == ["b", "a"]
    assert [list(map(dict, result.as_numpy_iterator())) for result in results] == [
        [{"b": 0, "a": own}, {"b": 1, "a": own}] for own in (5, 6, 7)
    ]


def test_unseeded_privacy_noise_is_drawn_by_the_driver(context):
    factory = tff.aggregators.DifferentiallyPrivateFactory.gaussian_fixed(0.01, 2, 10.0)
    mean = factory.create(tff.TensorType(np.float32))
    with context:
        first, second = (mean.next(mean.initialize(), [1.0, 3.0]).result for _ in range(2))
    assert first != second
    assert first == pytest.approx(2, abs=0.5)


def test_what_cannot_be_sent_is_refused_with_the_way_out(context, sums):
    lock, ready = threading.Lock(), tf.data.Dataset.from_tensors([1.0])
    calls_python = training.client_sums(lambda _, x: tf.reshape(tf.numpy_function(abs, [x], tf.float32), []))
    with context:
        with pytest.raises(TypeError, match="cannot be sent to a cluster.*lock.*open its own"):
            sums(loaded_by(lambda _: lock))
        with pytest.raises(TypeError, match="holds a tf.data.Dataset"):
            sums([ClientData.from_function([0], lambda _: ready)[0]])
        with pytest.raises(ValueError, match="Client 1 failed.*endless"):
            sums([ready, ready.repeat()])
        with pytest.raises(TypeError, match="cannot run on a cluster's workers.*calls Python"):
            calls_python([[[1.0]]])


def test_an_address_will_do_and_the_context_describes_itself(cluster, sums):
    try:
        context = native.set_dask_execution_context(cluster.scheduler_address, timeout=60)
        assert sums([[[1.0]], [[2.0]]]) == ([1, 2], 3)
    finally:
        tff.frontend.contexts.set_default_context(None)
    assert "Dask workers" in context.describe()
    assert context.describe().endswith(cluster.scheduler_address)
    context.bottom._client.close()


def test_an_unreachable_scheduler_is_reported():
    with contextlib.closing(socket.socket()) as reserved:
        reserved.bind(("127.0.0.1", 0))  # Ours, and not listening.
        with pytest.raises(ConnectionError, match="No Dask scheduler answered at .* within 0.5 s"):
            native.dask_execution_context(f"tcp://127.0.0.1:{reserved.getsockname()[1]}", timeout=0.5)


def test_a_cluster_without_workers_is_reported_at_the_start_and_later(sums):
    with local_cluster(0, processes=False, protocol="tcp") as empty, distributed.Client(empty) as client:
        with pytest.raises(ConnectionError, match="no workers for 0.5 s"):
            native.dask_execution_context(client, timeout=0.5)
        empty.scale(1)
        client.wait_for_workers(1, timeout=60)
        context = native.dask_execution_context(client, timeout=0.5)
        empty.scale(0)
        eventually(lambda: not client.nthreads())
        with context, pytest.raises(ConnectionError, match="no workers for 0.5 s"):
            sums([[[1.0]]])


def test_a_scheduler_lost_in_mid_round_is_reported(sums):
    with local_cluster(1, processes=False, protocol="tcp") as doomed:
        context = native.dask_execution_context(doomed.scheduler_address, timeout=2)
        doomed.scale(0)
        eventually(lambda: not doomed.scheduler.workers)
        (closing := threading.Timer(0.5, doomed.close)).start()
        with context, pytest.raises(ConnectionError, match="is closed"):
            sums([[[1.0]]])
        closing.join()


def test_other_versions_are_reported_at_the_start_and_later(context, client, monkeypatch):
    monkeypatch.setattr(tff, "__version__", "0.0.1")
    with pytest.raises(
        ConnectionError, match=r"The worker at .* has tff_lite .*, but this process has 0\.0\.1"
    ):
        native.dask_execution_context(client)
    with context, pytest.raises(ConnectionError, match="A worker has tff_lite"):
        training.client_sums()([[[1.0]]])


def test_workers_with_other_kernels_are_warned_of(client, context, monkeypatch):
    actual = _pywrap_util_port.IsMklEnabled()
    monkeypatch.setattr(_pywrap_util_port, "IsMklEnabled", lambda: not actual)
    with pytest.warns(UserWarning, match="Import tff_lite before tensorflow"):
        native.dask_execution_context(client)


@pytest.mark.parametrize(
    ("options", "complaint"), [({"compile": False}, "only compiled"), ({"timeout": 0}, "`timeout`")]
)
def test_bad_options_are_refused(client, options, complaint):
    with pytest.raises(ValueError, match=complaint):
        native.dask_execution_context(client, **options)


def test_a_cluster_object_is_not_a_client(cluster):
    with pytest.raises(TypeError, match="`client` must be a distributed.Client"):
        native.dask_execution_context(cluster)
