"""Times, on TensorFlow Federated 0.87, the evaluation that `benchmarks/algorithms.py` times on tff_lite.

Run it with a Python that has tensorflow-federated and psutil installed:

python benchmarks/peers/tff_evaluation.py --data /usr/share/datasets/fashion-mnist
"""

import gzip
import statistics
import time
from pathlib import Path
from typing import Any

import numpy as np
import psutil
import tensorflow as tf
import tensorflow_federated as tff
from absl import app, flags

_DATA = flags.DEFINE_string("data", None, "A folder with Fashion-MNIST's files.", required=True)
_POPULATION = flags.DEFINE_integer("population", 100, "Clients that share the 60,000 examples.")
_REPEATS = flags.DEFINE_integer("repeats", 5, "Timed evaluations; the median is shown.")

_BATCH = 20


def read(name: str, header: int) -> np.ndarray:
    return np.frombuffer(gzip.decompress(Path(_DATA.value, name).read_bytes()), np.uint8, offset=header)


def main(_: list[str]) -> None:
    x = read("train-images-idx3-ubyte.gz", 16).reshape(-1, 28, 28, 1).astype(np.float32) / 255
    y = read("train-labels-idx1-ubyte.gz", 8).astype(np.int32)
    clients = [
        tf.data.Dataset.from_tensor_slices((x[rows], y[rows])).batch(_BATCH)
        for rows in np.array_split(np.arange(len(y)), _POPULATION.value)
    ]

    def model_fn() -> Any:
        keras, dense = tf.keras, tf.keras.layers.Dense
        hidden = keras.layers.Flatten(), dense(200, "relu"), dense(200, "relu")
        return tff.learning.models.from_keras_model(
            keras.Sequential([keras.Input((28, 28, 1)), *hidden, dense(10)]),
            keras.losses.SparseCategoricalCrossentropy(from_logits=True),
            clients[0].element_spec,
            metrics=[keras.metrics.SparseCategoricalAccuracy()],
        )

    process = tff.learning.algorithms.build_fed_eval(model_fn)
    state, laps = process.initialize(), []
    for _ in range(2 + _REPEATS.value):
        start = time.perf_counter()
        metrics = process.next(state, clients).metrics["client_work"]["eval"]["current_round_metrics"]
        laps.append(time.perf_counter() - start)
    print(f"| Evaluating {metrics['num_examples']:,} examples of {len(clients):,} clients | Time (ms) |")
    print(f"|---|--:|\n| TFF's `build_fed_eval` | {statistics.median(laps[2:]) * 1e3:.1f} |")


if __name__ == "__main__":
    try:
        app.run(main)
    finally:
        for worker in psutil.Process().children():  # TFF leaves its worker process running.
            worker.kill()
