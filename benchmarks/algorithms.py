"""What each algorithm's round costs beside FedAvg's, and federated evaluation beside `model.evaluate`.

python benchmarks/algorithms.py --data /usr/share/datasets/fashion-mnist

The model is the 784-200-200-10 network, on Fashion-MNIST in batches of 20.
"""

import statistics
import time
from collections.abc import Callable
from typing import Any

import tff_lite as tff  # isort: skip  (first, so that it can choose TensorFlow's start-up defaults)

import keras
from absl import app, flags

_DATA = flags.DEFINE_string("data", None, "A folder with Fashion-MNIST's files; downloaded if not given.")
_POPULATION = flags.DEFINE_integer("population", 100, "Clients that share the 60,000 examples.")
_COHORT = flags.DEFINE_integer("cohort", 10, "Clients in each training round. Evaluation has them all.")
_REPEATS = flags.DEFINE_integer("repeats", 9, "Timed calls of each kind; the median is shown.")
_CPU_TIME = flags.DEFINE_bool("cpu_time", False, "Count processor time, which a busy machine disturbs less.")

_BATCH = 20


def median_seconds(calls: dict[str, Callable[[], Any]]) -> dict[str, float]:
    """The calls take turns, so that a slow spell of the machine falls on all of them."""
    clock = time.process_time if _CPU_TIME.value else time.perf_counter
    laps: dict[str, list[float]] = {name: [] for name in calls}
    for _ in range(2 + _REPEATS.value):
        for name, call in calls.items():
            start = clock()
            call()
            laps[name].append(clock() - start)
    return {name: statistics.median(times[2:]) for name, times in laps.items()}


def rounds_of(process: Any, clients: list[Any]) -> Callable[[], None]:
    state = process.initialize()

    def run_round() -> None:
        nonlocal state
        state, metrics = process.next(state, clients)
        if metrics["cohort"]["used"] != len(clients):
            raise RuntimeError(f"Some clients were left out: {metrics['client_work']}.")

    return run_round


def compare_algorithms(model: Any, clients: list[Any]) -> None:
    build, sgd = tff.learning.algorithms, tff.learning.optimizers.build_sgdm(0.05)
    server_adam = tff.learning.optimizers.build_adam(0.001)
    momentum = tff.learning.optimizers.build_sgdm(0.005, 0.9)
    processes = {  # With the gradients that each takes of a batch.
        "FedAvg": (build.build_weighted_fed_avg(model, sgd), 1),
        "FedAdam": (build.build_weighted_fed_avg(model, sgd, server_adam), 1),
        "FedPer": (build.build_weighted_fed_avg(model, sgd, local_layers="head"), 1),
        "FedSGD": (build.build_fed_sgd(model), 1),
        "FedProx": (build.build_weighted_fed_prox(model, 0.1, sgd), 1),
        "FedNova": (build.build_fed_nova(model, sgd), 1),
        "SCAFFOLD": (build.build_scaffold(model, sgd, num_clients=_POPULATION.value), 1),
        "Mime Lite, momentum": (build.build_weighted_mime_lite(model, momentum), 2),
        "DP-SGD": (build.build_dp_sgd(model, sgd, noise_multiplier=1.0, clip=1.0, batch_size=_BATCH), 1),
    }
    seconds = median_seconds({name: rounds_of(process, clients) for name, (process, _) in processes.items()})
    print(
        "| Algorithm | Round (ms) | Gradients of each batch | For each, against FedAvg |\n|---|--:|--:|--:|"
    )
    for name, (_, gradients) in processes.items():
        ratio = seconds[name] / gradients / seconds["FedAvg"]
        print(f"| {name} | {seconds[name] * 1e3:.1f} | {gradients} | {ratio:.2f}x |")


def compare_evaluations(network: keras.Model, model: Any, data: Any) -> None:
    clients = [data[client_id] for client_id in data.client_ids]
    x, y = data.pooled().arrays("pooled")
    by_client, weights = tff.learning.algorithms.build_evaluation_by_client(model), model.initial_weights
    seconds = median_seconds(
        {
            "`build_fed_eval`": rounds_of(tff.learning.algorithms.build_fed_eval(model), clients),
            "`build_evaluation_by_client`": lambda: by_client(weights, clients),
            "`model.evaluate`, pooled": lambda: network.evaluate(x, y, _BATCH, verbose=0),
        }
    )
    print(f"\n| Evaluating {len(y):,} examples of {len(clients):,} clients | Time (ms) |\n|---|--:|")
    for name, lap in seconds.items():
        print(f"| {name} | {lap * 1e3:.1f} |")


def main(_: list[str]) -> None:
    train, _ = tff.simulation.datasets.fashion_mnist.load_data(_POPULATION.value, folder=_DATA.value)
    data, dense = train.batch(_BATCH), keras.layers.Dense
    hidden = keras.layers.Flatten(), dense(200, "relu"), dense(200, "relu")
    network = keras.Sequential([keras.Input((28, 28, 1)), *hidden, dense(10, name="head")])
    network.compile(loss=keras.losses.SparseCategoricalCrossentropy(from_logits=True), metrics=["accuracy"])
    model = tff.learning.models.from_keras_model(network, input_spec=data.element_spec)
    compare_algorithms(model, [data[client_id] for client_id in data.client_ids[: _COHORT.value]])
    compare_evaluations(network, model, data)


if __name__ == "__main__":
    app.run(main)
