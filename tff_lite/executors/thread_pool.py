"""Runs the executors below it on a pool of threads, so that the caller stays free to take Ctrl-C."""

import concurrent.futures
import contextvars
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from typing import Any

from tff_lite.compiler import Plan
from tff_lite.compiler.staging import ClientPass
from tff_lite.compiler.steps import Routine
from tff_lite.executors import events
from tff_lite.executors.eager import EagerExecutor
from tff_lite.executors.protocol import Workers
from tff_lite.executors.shards import Folded, Shard, merge_tree
from tff_lite.executors.values import Deferred, resolve, size_in_bytes
from tff_lite.ir import Leaves

_WINDOW_BYTES = 128 * 2**20
_thread = threading.local()


class ThreadPoolExecutor(Workers):
    """Shards go to `clients` in turn, and everything else to `server`."""

    def __init__(self, server: EagerExecutor, clients: Sequence[EagerExecutor], workers: int) -> None:
        self._server, self._clients, self._workers = server, clients, workers
        self._pool = concurrent.futures.ThreadPoolExecutor(
            workers, "tff_lite", setattr, (_thread, "is_worker", True)
        )

    def describe(self) -> str:
        threads = f"{self._workers} thread{'s' * (self._workers != 1)}"
        *names, server = (executor.device or "CPU:0" for executor in (*self._clients, self._server))
        clients = ", ".join(names) + self._clients[0].features
        if clients == server == "CPU:0":
            return f"{threads} on the CPU"
        return f"{threads} on {clients}; server on {server}"

    def call(self, function: Any, leaves: Leaves) -> Leaves:
        future = self._submit(lambda: self._server.call(function, list(map(resolve, leaves))))
        results = (
            function.results if isinstance(function, Routine) else function.type_signature.result.leaf_types
        )
        if not results:
            future.result()  # Nothing else would wait for its assertions.
        return [Deferred(future, index) for index in range(len(results))]

    def fold(
        self, plan: Plan, client_pass: ClientPass, shared: Leaves, zero: Leaves, shards: Sequence[Shard]
    ) -> Folded:
        pair_of = {span: pair for pair in merge_tree(0, len(shards)) for span in pair}
        waiting: dict[tuple[int, int], Folded] = {}
        lock = threading.Lock()
        in_use = self._clients[: len(shards)]
        placed = {executor: (executor.to_device(shared), executor.to_device(zero)) for executor in in_use}

        def work(index: int) -> None:
            """Whichever of two neighbours ends last merges them, and carries on up the tree."""
            executor, span = self._clients[index % len(self._clients)], (index, index + 1)
            shared, zero = placed[executor]
            with events.timed("shard", clients=len(shards[index].ids), device=executor.device or "CPU:0"):
                folded = executor.fold_shard(client_pass, shared, zero, shards[index])
            while True:
                with lock:
                    waiting[span] = folded
                    if span not in pair_of or not all(side in waiting for side in pair_of[span]):
                        return
                    left, right = map(waiting.pop, pair_of[span])
                span = pair_of[span][0][0], pair_of[span][1][1]
                folded = executor.merge(client_pass, shared, left, right)
                del left, right

        futures = [self._submit(work, index) for index in start_order(shards, zero, self._workers)]
        for future in concurrent.futures.wait(futures, return_when=concurrent.futures.FIRST_EXCEPTION).done:
            future.result()
        folded = waiting[0, len(shards)]
        return folded._replace(partial=in_use[0].to_host(folded.partial))

    def _submit(self, task: Callable[..., Any], *arguments: Any) -> Future[Any]:
        if not getattr(_thread, "is_worker", False):
            return self._pool.submit(contextvars.copy_context().run, task, *arguments)
        # A data source has called a computation. Waiting for another worker could wait for ever.
        future: Future[Any] = Future()
        future.set_result(task(*arguments))
        return future


def start_order(shards: Sequence[Shard], zero: Leaves, workers: int) -> list[int]:
    """Shards start largest first within windows, whose partial results may all be alive at once."""
    window = max(2 * workers, _WINDOW_BYTES // max(1, sum(map(size_in_bytes, zero))))
    return sorted(range(len(shards)), key=lambda index: (index // window, -shards[index].share))
