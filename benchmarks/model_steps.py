"""What does one client step cost for recurrent layers and for large embeddings?"""

import os
import time

import numpy as np
from absl import app, flags

import tff_lite as tff  # isort: skip (first, so that it chooses TensorFlow's start-up defaults)

import keras  # isort: skip

_STEPS = flags.DEFINE_integer(
    "steps", 8, "Recurrent steps in a timed round; embeddings take 50 times as many."
)
BATCH, LENGTH = 4, 80
CLIENTS = 2 * (os.cpu_count() or 1)  # With fewer, ops get several threads, and idle ones count as CPU time.


def milliseconds_per_step(rows: int, width: int, layer: keras.Layer, steps: int) -> float:
    """The CPU time that each further step adds to a round of federated averaging."""
    stack = [keras.Input((LENGTH,), dtype="int32"), keras.layers.Embedding(rows, width), layer]
    network = keras.Sequential([*stack, keras.layers.Dense(128)])
    ids = np.random.default_rng(0).integers(rows, size=((steps + 1) * BATCH, LENGTH), dtype=np.int32)
    arrays = {"short": (ids[:BATCH], ids[:BATCH] % 128), "long": (ids, ids % 128)}
    data = tff.simulation.datasets.ClientData.from_arrays(arrays).batch(BATCH)
    loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
    model = tff.learning.models.from_keras_model(network, loss, data.element_spec, metrics=["accuracy"])
    process = tff.learning.algorithms.build_weighted_fed_avg(model, tff.learning.optimizers.build_sgdm(0.1))
    state = process.initialize()

    def seconds(client: str) -> float:
        start = time.process_time()
        process.next(state, [data[client]] * CLIENTS)
        return time.process_time() - start

    short, long = (min(seconds(client) for _ in range(3)) for client in arrays)
    return (long - short) / (steps * CLIENTS) * 1000


def main(_: list[str]) -> None:
    print("| Model | CPU ms a step |\n|---|--:|")
    for kind in keras.layers.LSTM, keras.layers.GRU:
        # A subclass might change the cell, so it keeps Keras's loop.
        for loop, layer in ("tff_lite's", kind), ("Keras's", type(kind.__name__, (kind,), {})):
            cost = milliseconds_per_step(128, 8, layer(256, return_sequences=True), _STEPS.value)
            print(f"| {kind.__name__}(256), {loop} loop | {cost:.1f} |", flush=True)
    for rows in 1_000, 100_000:
        cost = milliseconds_per_step(rows, 64, keras.layers.Identity(), 50 * _STEPS.value)
        print(f"| Embedding({rows:,}, 64) | {cost:.2f} |", flush=True)


if __name__ == "__main__":
    app.run(main)
