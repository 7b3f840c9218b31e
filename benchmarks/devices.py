"""What do XLA and stacking gain on a device, or on several?

python benchmarks/devices.py --device GPU:0 --device GPU:1
"""

import statistics
import time
from collections.abc import Callable
from typing import Any

import tff_lite as tff  # isort: skip  (first, so that it can choose TensorFlow's start-up defaults)

import numpy as np
from absl import app, flags

_DEVICES = flags.DEFINE_multi_string(
    "device", None, "A device for clients; by default every GPU, or the CPU."
)
_ROUNDS = flags.DEFINE_integer("rounds", 3, "Timed rounds, after the first.")
_BATCH = 20
_SETTINGS = {"Plain": (False, 1), "XLA": (True, 1), "Stacked": (False, 32), "XLA and stacked": (True, 32)}


def fed_avg_round(build: Callable[..., Any], clients: int, examples: int) -> Callable[[], Any]:
    rng = np.random.default_rng(0)
    sizes = np.ceil(examples * rng.lognormal(0, 0.5, clients)).astype(int)
    arrays = [
        (rng.random((n, 28, 28, 1), np.float32), rng.integers(10, size=n, dtype=np.int32)) for n in sizes
    ]
    data = tff.simulation.datasets.ClientData.from_arrays(dict(enumerate(arrays))).batch(_BATCH)
    loss = "sparse_categorical_crossentropy"
    model = tff.learning.models.from_keras_model(build((28, 28, 1), 10), loss, data.element_spec)
    process = tff.learning.algorithms.build_weighted_fed_avg(model, tff.learning.optimizers.build_sgdm(0.05))
    state = process.initialize()
    return lambda: process.next(state, [data[client] for client in data])


def seconds(run: Callable[[], Any]) -> float:
    start = time.perf_counter()
    run()
    return time.perf_counter() - start


def main(_: list[str]) -> None:
    models, local = tff.simulation.baselines.models, tff.backends.native.local_execution_context
    workloads = {
        "Two-layer network, 128 clients": fed_avg_round(models.two_layer_network, 128, 60),
        "CNN, 4 clients": fed_avg_round(models.cnn, 4, 100),
    }
    print(local(client_devices=_DEVICES.value, xla=False, stack_clients=1).describe(), end="\n\n")
    print("| Workload | Setting | First round (s) | Later rounds (s) |\n|---|---|--:|--:|")
    for name, run in workloads.items():
        for setting, (xla, stack_clients) in _SETTINGS.items():
            with local(client_devices=_DEVICES.value, xla=xla, stack_clients=stack_clients):
                first, *later = (seconds(run) for _ in range(1 + _ROUNDS.value))
            print(f"| {name} | {setting} | {first:.2f} | {statistics.median(later):.3f} |")


if __name__ == "__main__":
    app.run(main)
