"""Takes the thread pool's place with a Dask cluster: a pass is one graph of shards and merges."""

import contextlib
import itertools
import threading
import time
import uuid
import warnings
import weakref
from collections.abc import Sequence
from typing import Any

import dask
import distributed
from dask.highlevelgraph import HighLevelGraph, MaterializedLayer
from dask.task_spec import DataNode, Task, TaskRef

from tff_lite.compiler import Plan
from tff_lite.compiler.staging import ClientPass
from tff_lite.executors import cluster_worker
from tff_lite.executors.protocol import Executor, Workers
from tff_lite.executors.shards import Folded, Shard, Span, merge_tree
from tff_lite.executors.shipping import Courier
from tff_lite.executors.values import client_label
from tff_lite.ir import Leaves

_POLL_SECONDS = 0.5
_TASKS_FOR_A_THREAD = 2
_couriers: weakref.WeakKeyDictionary[Any, Courier] = weakref.WeakKeyDictionary()


class DaskExecutor(Workers):
    """Clients' work goes to the cluster. The server's stays with `server`, so its secrets never leave.

    `client` is a `distributed.Client` or a scheduler's address. `timeout` is how many seconds to wait for
    the scheduler, and then for a worker whenever there is none.
    """

    def __init__(self, client: Any, server: Executor, timeout: float) -> None:
        self._client, self._server, self._timeout = _connect(client, timeout), server, timeout
        self._address = self._client.scheduler.address
        self._courier = _couriers.setdefault(self._client, Courier())
        self._wait_for_a_worker()
        self._check_setups()
        self._client.register_plugin(cluster_worker.Janitor())

    def describe(self) -> str:
        threads = self._client.nthreads()
        workers, total = len(threads), sum(threads.values())
        size = f"{workers} Dask worker{'s' * (workers != 1)} ({total} thread{'s' * (total != 1)})"
        return f"{size} at {self._address}"

    def call(self, function: Any, leaves: Leaves) -> Leaves:
        return self._server.call(function, leaves)

    def fold(
        self, plan: Plan, client_pass: ClientPass, shared: Leaves, zero: Leaves, shards: Sequence[Shard]
    ) -> Folded:
        self._check_connected()
        run = uuid.uuid4().hex
        graph, root = self._graph(run, client_pass, shared, zero, shards)
        # The scheduler keeps the broadcast with the graph, so that it outlives any worker.
        with dask.config.set({"distributed.admin.large-graph-warning-threshold": "1 PB"}):
            [future] = self._client.get(graph, [root], sync=False)
        try:
            return self._result(future)
        except BaseException as error:
            future.release()
            threading.Thread(target=self._stop, args=[run], daemon=True).start()
            if isinstance(error, cluster_worker.ShardError):
                blamed, blamed.client = error.args
                raise blamed from error.__cause__
            if isinstance(error, distributed.KilledWorker):
                raise RuntimeError(_deadly_task(error.task, shards)) from error
            if isinstance(error, OSError | distributed.CancelledError):
                self._check_connected()
            raise

    def _graph(
        self, run: str, client_pass: ClientPass, shared: Leaves, zero: Leaves, shards: Sequence[Shard]
    ) -> tuple[HighLevelGraph, Any]:
        client, courier = self._client, self._courier
        name = courier.send(client, client_pass)
        broadcast = DataNode(f"broadcast-{run}", courier.write_broadcast(client, client_pass, shared + zero))

        def share(span: Span) -> float:
            return sum(shard.share for shard in shards[slice(*span)])

        # A small subtree is one task, which spares the scheduler its merges and the network their inputs.
        most = 1 / (_TASKS_FOR_A_THREAD * max(1, sum(client.nthreads().values())))
        pairs = {(left[0], right[1]): (left, right) for left, right in merge_tree(0, len(shards))}
        merges = {span: pair for span, pair in pairs.items() if share(span) > most}
        root = 0, len(shards)

        def key(span: Span) -> tuple[str, int, int]:
            return f"{'merge' if span in merges else 'fold'}-{run}", *span

        tasks, priorities = [broadcast], {}
        for span in root, *itertools.chain(*merges.values()):
            if span in merges:
                sides = (TaskRef(key(side)) for side in merges[span])
                tasks.append(Task(key(span), cluster_worker.merge, name, broadcast.ref(), *sides))
                continue
            pickled = [courier.write_shard(client, client_pass, shard) for shard in shards[slice(*span)]]
            # A data producer goes to any free worker. Other tasks crowd where their inputs already are.
            tasks.append(
                Task(key(span), cluster_worker.fold, name, run, broadcast.ref(), pickled, _data_producer=True)
            )
            priorities[key(span)] = share(span) - 2  # Merges come first, as they free memory.
        annotations = {"priority": ({task.key: 0.0 for task in tasks} | priorities).get}
        layer = MaterializedLayer({task.key: task for task in tasks}, annotations=annotations)
        return HighLevelGraph({run: layer}, {run: set()}), key(root)

    def _result(self, future: Any) -> Folded:
        while not future.done():
            try:
                future.exception(_POLL_SECONDS)  # Waits, and unlike `result` does not cut a download short.
            except TimeoutError:
                self._wait_for_a_worker()
        self._check_connected()
        return future.result()

    def _stop(self, run: str) -> None:
        with contextlib.suppress(Exception):  # The caller already has the error that matters.
            self._client.run(cluster_worker.stop, run, on_error="ignore")

    def _check_connected(self) -> None:
        if self._client.status != "running":
            raise ConnectionError(f"The connection to the Dask scheduler at {self._address} is closed.")

    def _wait_for_a_worker(self) -> None:
        deadline = time.monotonic() + self._timeout
        self._check_connected()
        while not self._client.nthreads():
            if time.monotonic() > deadline:
                raise ConnectionError(
                    f"The Dask cluster at {self._address} has had no workers for {self._timeout:g} s. "
                    f"Start some with `dask worker {self._address}`, or raise `timeout`."
                )
            time.sleep(_POLL_SECONDS / 5)
            self._check_connected()

    def _check_setups(self) -> None:
        try:
            setups = {"The scheduler": self._client.run_on_scheduler(cluster_worker.setup)}
            workers = self._client.run(cluster_worker.setup)
        except ImportError as error:
            raise ConnectionError(
                f"The Dask cluster at {self._address} needs tff-lite[dask] on every machine: {error}"
            ) from error
        setups |= {f"The worker at {address}": found for address, found in workers.items()}
        driver = cluster_worker.setup()
        for who, found in setups.items():
            if complaint := cluster_worker.version_complaint(who, found, driver):
                raise ConnectionError(complaint)
        if any(found["onednn"] not in (None, driver["onednn"]) for found in workers.values()):
            warnings.warn(
                "TensorFlow started with other kernels on some workers than here, so results may differ in "
                "their last bits. Import tff_lite before tensorflow and keras, here and on the workers.",
                stacklevel=4,
            )


def _connect(client: Any, timeout: float) -> Any:
    if isinstance(client, distributed.Client):
        return client
    if not isinstance(client, str):
        raise TypeError(
            f"`client` must be a distributed.Client or a scheduler's address, but got {client!r}."
        )
    try:
        return distributed.Client(client, timeout=timeout, set_as_default=False)
    except (OSError, ValueError) as error:
        raise ConnectionError(
            f"No Dask scheduler answered at {client!r} within {timeout:g} s. Give the address that "
            f"`dask scheduler` printed, such as tcp://10.0.0.1:8786. ({error})"
        ) from error


def _deadly_task(key: Any, shards: Sequence[Shard]) -> str:
    work = "the broadcast"
    if isinstance(key, tuple):
        first, last = shards[key[1]], shards[key[2] - 1]
        ends = (
            client_label(first.ids[0], first.start),
            client_label(last.ids[-1], last.start + len(last.ids) - 1),
        )
        work = f"client {ends[0]}" if ends[0] == ends[1] else f"clients {ends[0]} to {ends[1]}"
    return (
        f"Every worker that was given {work} died. Look in their logs; the usual cause is too little memory."
    )
