"""What does a Dask cluster cost beside the thread pool? Prints the constants of docs/scaling.md's model.

python benchmarks/cluster.py

The cluster is on this machine's loopback interface, with single-threaded worker processes.
"""

import collections
import contextlib
import functools
import statistics
import threading
import time
from collections.abc import Callable, Iterator
from typing import Any

import tff_lite as tff  # isort: skip  (first, so that it can choose TensorFlow's start-up defaults)

import distributed
import numpy as np
from absl import app, flags
from tornado.iostream import IOStream

_ROUNDS = flags.DEFINE_integer("rounds", 15, "Timed rounds of each kind.")
_COHORT, _BATCH, _CROWD, _MEGABYTES = 10, 20, 2000, 16

Round = Callable[[], Any]


def cnn_rounds() -> tuple[Round, Callable[[int], Any]]:
    """A round of ten clients with about 100 images each, and one of any number with a single image."""
    rng = np.random.default_rng(0)
    sizes = [*np.ceil(88 * rng.lognormal(0, 0.5, _COHORT)).astype(int), *[1] * _CROWD]
    arrays = [
        (rng.random((n, 28, 28, 1), np.float32), rng.integers(10, size=n, dtype=np.int32)) for n in sizes
    ]
    data = tff.simulation.datasets.ClientData.from_arrays(dict(enumerate(arrays))).batch(_BATCH)
    network = tff.simulation.baselines.models.cnn((28, 28, 1), 10)
    model = tff.learning.models.from_keras_model(
        network, "sparse_categorical_crossentropy", data.element_spec
    )
    process = tff.learning.algorithms.build_weighted_fed_avg(model, tff.learning.optimizers.build_sgdm(0.05))
    state = process.initialize()
    return (
        lambda: process.next(state, [data[client] for client in range(_COHORT)]),
        lambda count: process.next(state, [data[_COHORT + client] for client in range(count)]),
    )


def idle_round(clients: int, floats: int = 1) -> Round:
    """Broadcasts a vector to clients that have one example each, and sums it back."""
    data = tff.simulation.datasets.ClientData.from_arrays(dict.fromkeys(range(clients), np.float32([1])))
    vector = np.ones(floats, np.float32)
    add = tff.tf_computation(lambda total, example: total + example)
    visit = tff.federated_computation(lambda start, own: tff.sequence_reduce(own, start, add))

    @tff.federated_computation(
        tff.types.at_server(tff.TensorType(np.float32, [floats])),
        tff.types.at_clients(tff.SequenceType(np.float32)),
    )
    def run(start: Any, own: Any) -> Any:
        return tff.federated_sum(tff.federated_map(visit, (tff.federated_broadcast(start), own)))

    return lambda: run(vector, [data[client] for client in data])


def seconds(run: Round, clock: Callable[[], float] = time.perf_counter) -> float:
    def once() -> float:
        start = clock()
        run()
        return clock() - start

    run()
    return statistics.median(once() for _ in range(_ROUNDS.value))


@contextlib.contextmanager
def bytes_by_thread() -> Iterator[collections.Counter[int]]:
    """Counts what crosses sockets. A Dask client has a thread of its own, apart from the scheduler's."""
    counts = collections.Counter[int]()
    originals = {name: getattr(IOStream, name) for name in ("read_from_fd", "write_to_fd")}

    def counted(stream: IOStream, method: Any, buffer: Any) -> int | None:
        size = method(stream, buffer)
        counts[threading.get_ident()] += size or 0
        return size

    for name, method in originals.items():
        setattr(IOStream, name, functools.partialmethod(counted, method))
    yield counts
    for name, method in originals.items():
        setattr(IOStream, name, method)


def driver_megabytes(client: Any, run: Round) -> float:
    async def own_thread() -> int:
        return threading.get_ident()

    with bytes_by_thread() as counts:
        run()
    return counts[client.sync(own_thread)] / 1e6


def main(_: list[str]) -> None:
    native, (cnn, crowd) = tff.backends.native, cnn_rounds()
    with native.local_execution_context(workers=1):
        single = seconds(cnn)
    with native.local_execution_context(workers=2):
        pool = seconds(cnn)
    with (
        distributed.LocalCluster(
            n_workers=2, threads_per_worker=1, host="127.0.0.1", dashboard_address=None
        ) as cluster,
        distributed.Client(cluster.scheduler_address) as client,
        native.dask_execution_context(client),
    ):
        two = seconds(cnn)
        few, many = (driver_megabytes(client, functools.partial(crowd, count)) for count in (20, _CROWD))
        latency = seconds(idle_round(1))
        task = (seconds(idle_round(4)) - latency) / 3
        per_client = seconds(idle_round(20_000), time.thread_time) / 20_000
        hop = (seconds(idle_round(1, _MEGABYTES * 10**6 // 4)) - latency) / (4 * _MEGABYTES)
        cluster.scale(1)
        while len(client.nthreads()) > 1:
            time.sleep(0.1)
        one = seconds(cnn)
    rows = {
        "`cnn` round, one thread": f"{single:.3f} s",
        "`cnn` round, two threads": f"{pool:.3f} s",
        "`cnn` round, one worker": f"{one:.3f} s",
        "`cnn` round, two workers": f"{two:.3f} s",
        "Two workers' speed over one's": f"{one / two:.2f}x",
        "Two workers' time over two threads'": f"{two / pool:.2f}x",
        "Driver's traffic, 20 clients": f"{few:.2f} MB",
        f"Driver's traffic, {_CROWD:,} clients": f"{many:.2f} MB",
        "L, an idle round": f"{latency * 1e3:.1f} ms",
        "s, a further task and its merge": f"{task * 1e3:.1f} ms",
        "d, the driver's work for a client": f"{per_client * 1e6:.1f} µs",
        "b, a megabyte over one hop": f"{hop * 1e3:.2f} ms",
        "t, a `cnn` client on one thread": f"{single / _COHORT * 1e3:.0f} ms",
    }
    print(
        "| Measure | Result |\n|---|--:|",
        *(f"| {name} | {value} |" for name, value in rows.items()),
        sep="\n",
    )


if __name__ == "__main__":
    app.run(main)
