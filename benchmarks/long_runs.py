"""How `fit` holds up in long runs: its cost over a bare loop, its memory, a million clients, and SIGKILL.

python benchmarks/long_runs.py --checks overhead,memory,million,kills

It needs Linux. Each check runs in a process of its own.
"""

import contextlib
import csv
import itertools
import multiprocessing
import os
import random
import signal
import statistics
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any
from unittest import mock

import tff_lite as tff  # isort: skip  (first, so that it can choose TensorFlow's start-up defaults)

import keras
import numpy as np
import tensorflow as tf
from absl import app, flags

from tff_lite.executors.serialization import serialize_value
from tff_lite.frontend.contexts import ExecutionContext

_CHECKS = flags.DEFINE_list("checks", "overhead,memory", "Any of overhead, memory, million and kills.")
_POPULATION = flags.DEFINE_integer("population", 1_000_000, "Clients in the SQLite file.")
_DATABASE = flags.DEFINE_string("database", None, "Keeps the SQLite file here, as writing it takes minutes.")
_KILLS = flags.DEFINE_integer("kills", 20, "How often the run is killed.")

_FORKING = multiprocessing.get_context("fork")  # This process imports TensorFlow, and never starts it.

Line = tuple[str, str, str]


class Watcher(tff.program.ReleaseManager):
    """Takes a reading after every round."""

    def __init__(self, read: Callable[[], Any]) -> None:
        self.readings: list[Any] = []
        self._read = read

    async def release(self, value: Any, key: Any) -> None:
        self.readings.append(self._read())


def network(inputs: int, *hidden: Any) -> keras.Model:
    model = keras.Sequential([keras.Input((inputs,)), *hidden, keras.layers.Dense(10, "softmax")])
    model.compile(keras.optimizers.SGD(0.05), "sparse_categorical_crossentropy", metrics=["accuracy"])
    return model


def random_clients(sizes: Any, features: int) -> Any:
    rng = np.random.default_rng(0)
    arrays = {
        i: (rng.random((n, features), np.float32), rng.integers(10, size=n)) for i, n in enumerate(sizes)
    }
    return tff.simulation.datasets.ClientData.from_arrays(arrays)


def overhead(folder: Path) -> Iterator[Line]:
    """Both loops run the same rounds, so what differs is the time between one call of `next` and the next."""
    workloads = {
        "784-200-200-10, 10 clients of 300": (random_clients([300] * 100, 784), (200, 200), 10, 60),
        "digits, 20 clients": (tff.simulation.datasets.digits.load_data()[0], (64,), 20, 200),
    }
    for number, (name, (data, widths, cohort, rounds)) in enumerate(workloads.items()):
        model = network(data.element_spec[0].shape[0], *(keras.layers.Dense(n, "relu") for n in widths))
        batches, rng = data.shuffle().batch(20), np.random.default_rng(0)
        with_files = {"folder": folder / str(number)}
        for label, options in ("", {}), (", with a folder", with_files):
            with timed_rounds() as fitted:
                history = tff.fit(model, batches, rounds, cohort, verbose=False, **options)
            with timed_rounds() as bare:
                state = history.state
                for _ in range(rounds):
                    chosen = rng.choice(len(data), cohort, replace=False)
                    state = history.process.next(state, [batches[data.client_ids[i]] for i in chosen]).state
            work = statistics.median(end - start for start, end in bare)
            ours, theirs = (
                statistics.median(b[0] - a[1] for a, b in itertools.pairwise(calls))
                for calls in (fitted, bare)
            )
            extra = ours - theirs
            result = f"{extra / (work + theirs):.1%} ({1e3 * extra:.2f} of {1e3 * work:.1f} ms)"
            yield f"`fit` over a bare loop: {name}{label}", result, "under 5%"


@contextlib.contextmanager
def timed_rounds() -> Iterator[list[tuple[float, float]]]:
    """Lists when each call of a process's `next` starts and ends."""
    calls, invoke = [], ExecutionContext.invoke

    def timed(context: Any, computation: Any, argument: Any) -> Any:
        start, result = time.perf_counter(), invoke(context, computation, argument)
        if hasattr(result, "metrics"):
            calls.append((start, time.perf_counter()))
        return result

    with mock.patch.object(ExecutionContext, "invoke", timed):
        yield calls


def memory(folder: Path) -> Iterator[Line]:
    """Clients have 1 to 200 examples, and dropouts make each cohort another size."""
    data, graphs = random_clients(np.random.default_rng(0).integers(1, 200, 500), 64), []
    new_graph = tf.Graph.__init__

    def counted(graph: tf.Graph, *arguments: Any) -> None:
        graphs.append(None)
        new_graph(graph, *arguments)

    watcher = Watcher(lambda: (int(Path("/proc/self/statm").read_text().split()[1]), len(graphs)))
    model = network(64, keras.layers.Dense(64, "relu"), keras.layers.Dropout(0.1))
    options = {"validation_data": data.select(range(5)), "folder": folder, "metrics_managers": [watcher]}
    with mock.patch.object(tf.Graph, "__init__", counted):
        tff.fit(model, data, 1000, 20, dropout_rate=0.4, verbose=False, **options)
    pages, traced = zip(*watcher.readings, strict=True)
    start = f"from {pages[19] * os.sysconf('SC_PAGE_SIZE') / 1e6:.0f} MB"
    yield "Growth of memory, rounds 20 to 1,000", f"{max(pages) / pages[19] - 1:.1%} {start}", "under 3%"
    yield "Graphs built after round 1", f"{traced[-1] - traced[0]} (of {traced[-1]})", "0"


def million(folder: Path) -> Iterator[Line]:
    datasets, path = tff.simulation.datasets, Path(_DATABASE.value or folder / "clients.sqlite")
    if not path.exists():
        examples = np.ones((1, 8), np.float32), np.zeros(1, np.int64)
        datasets.save_to_sql_client_data(range(_POPULATION.value), lambda _: examples, path)

    def clocks() -> np.ndarray:
        return np.array([time.perf_counter(), time.process_time()])

    watcher, start = Watcher(clocks), clocks()
    data = datasets.ClientData.from_sqlite(path)
    tff.fit(network(8), data, 20, 100, folder=folder / "run", metrics_managers=[watcher], verbose=False)
    first, last = watcher.readings[0], watcher.readings[-1]
    yield (
        f"{len(data):,} clients in SQLite: from opening to the end of round 1",
        "{:.1f} s ({:.1f} of CPU)".format(*first - start),
        "10 s",
    )
    yield "A later round of 100 of them", "{:.0f} ms ({:.0f} of CPU)".format(*1e3 * (last - first) / 19), ""


def scaffold_run(folder: Path, rounds: int) -> None:
    keras.utils.set_random_seed(0)
    train, test = tff.simulation.datasets.digits.load_data()
    history = tff.fit(
        network(64, keras.layers.Dense(32, "relu"), keras.layers.Dropout(0.2)),
        train,
        rounds,
        clients_per_round=8,
        algorithm="scaffold",
        server_optimizer=tff.learning.optimizers.build_adam(0.01),
        dropout_rate=0.2,
        validation_data=test,
        folder=folder,
        resume=True,
        checkpoint_every=2,
        verbose=False,
    )
    state, _ = serialize_value(history.state)
    (folder / "state").write_bytes(state.SerializeToString())


def kills(folder: Path) -> Iterator[Line]:
    """A kill comes a random time after a random round, or every fourth one during the start-up."""
    rounds, broken, killed, in_a_write = 15 * _KILLS.value, folder / "broken", 0, 0

    def start(path: Path) -> Any:
        child = _FORKING.Process(target=scaffold_run, args=(path, rounds))
        child.start()
        return child

    def rows(path: Path) -> list[dict[str, Any]]:
        with contextlib.suppress(FileNotFoundError), (path / "metrics.csv").open() as file:
            return [row | {"seconds": None} for row in csv.DictReader(file)]
        return []

    start(folder / "unbroken").join()
    for number, target in enumerate(sorted(random.sample(range(1, rounds - 30), _KILLS.value))):
        child, target = start(broken), max(target, len(rows(broken)) + 1)
        while number % 4 and child.is_alive() and len(rows(broken)) < target:
            time.sleep(0.005)
        time.sleep(random.uniform(0, 0.05 if number % 4 else 3))
        child.kill()
        child.join()
        killed += child.exitcode == -signal.SIGKILL
        in_a_write += any(broken.rglob(".partial.*"))
    start(broken).join()
    same = (broken / "state").read_bytes() == (folder / "unbroken/state").read_bytes()
    whole = rows(broken) == rows(folder / "unbroken") and len(rows(broken)) == rounds
    yield (
        f"Whole state after {killed} SIGKILLs, {in_a_write} in a write",
        "identical" if same else "DIFFERS",
        "identical",
    )
    yield f"Its {rounds} rows of metrics", "identical" if whole else "DIFFER", "identical"


def report(check: Callable[[Path], Iterator[Line]]) -> None:
    with tempfile.TemporaryDirectory() as folder:
        for line in check(Path(folder)):
            print(f"| {' | '.join(line)} |", flush=True)


def main(_: list[str]) -> int:
    checks = {check.__name__: check for check in (overhead, memory, million, kills)}
    print("| Check | Result | Target |\n|---|--:|--:|", flush=True)
    for name in _CHECKS.value:
        child = _FORKING.Process(target=report, args=(checks[name],))
        child.start()
        child.join()
        if child.exitcode:
            return 1
    return 0


if __name__ == "__main__":
    app.run(main)
