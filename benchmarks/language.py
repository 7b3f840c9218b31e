"""Times the language itself: a small call, a map and sum over many clients, and compiling a long program.

With --module=tensorflow_federated, in an environment that has it, the first two run on that instead.
"""

import importlib
import time
from collections.abc import Callable
from typing import Any

import numpy as np
from absl import app, flags

MODULE = flags.DEFINE_string("module", "tff_lite", "The framework to time.")
CLIENTS = flags.DEFINE_list("clients", "10000,100000,1000000", "The cohort sizes for the map and sum.")


def median_seconds(fn: Callable[[], Any], repeats: int) -> float:
    laps = []
    for _ in range(repeats):
        start = time.perf_counter()
        fn()
        laps.append(time.perf_counter() - start)
    return float(np.median(laps))


def main(_: list[str]) -> None:
    tff = importlib.import_module(MODULE.value)
    clients = tff.FederatedType(np.float32, tff.CLIENTS)
    add_half = tff.tensorflow.computation(lambda x: x + 0.5, np.float32)
    total = tff.federated_computation(lambda x: tff.federated_sum(tff.federated_map(add_half, x)), clients)
    add_half(1.0), total([1.0] * 3)
    print("| Task | Time |\n|---|--:|")
    print(f"| Calling `x + 0.5` again | {median_seconds(lambda: add_half(1.0), 200) * 1e3:.3f} ms |")
    print(f"| Map and sum, 3 clients | {median_seconds(lambda: total([1.0] * 3), 200) * 1e3:.3f} ms |")
    for count in map(int, CLIENTS.value):
        seconds = median_seconds(lambda count=count: total([1.0] * count), 3)
        print(f"| Map and sum, {count:,} clients | {seconds:.3f} s |", flush=True)
    if MODULE.value != "tff_lite":
        return

    def compile_and_run(length: int) -> None:
        def chain(x: Any) -> Any:
            for _ in range(length):
                x = tff.federated_map(add_half, x)
            return tff.federated_sum(x)

        assert tff.federated_computation(chain, clients)([0.0]) == length / 2

    for length in 500, 5000:
        seconds = median_seconds(lambda length=length: compile_and_run(length), 1)
        print(f"| Tracing, compiling and running {length:,} chained maps | {seconds:.2f} s |")


if __name__ == "__main__":
    app.run(main)
