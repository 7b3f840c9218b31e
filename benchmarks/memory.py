"""Peak memory of FedAvg on a CNN of 1.7M weights, by cohort size. Every run holds the same data."""

import resource
import subprocess
import sys

from absl import app, flags

COHORTS = flags.DEFINE_list("cohorts", "10,500,1000", "The cohort sizes; each runs in a process of its own.")
ALONE = flags.DEFINE_integer("alone", None, "Run just this cohort size, and print its peak in MiB.")


def peak_mib(cohort: int) -> int:
    import tff_lite as tff  # isort: skip
    import keras
    import numpy as np
    from peers import workloads

    rng = np.random.default_rng(0)
    examples = rng.random((100, 784), np.float32), rng.integers(10, size=100, dtype=np.int32)
    arrays = {client: tuple(part[: 10 + client % 31] for part in examples) for client in range(cohort)}
    data = tff.simulation.datasets.ClientData.from_arrays(arrays).batch(20)
    loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
    model = tff.learning.models.from_keras_model(workloads.cnn(keras), loss, data.element_spec)
    process = tff.learning.algorithms.build_weighted_fed_avg(model, tff.learning.optimizers.build_sgdm(0.05))
    state = process.initialize()
    for _ in range(3):
        state, _ = process.next(state, [data[client] for client in data.client_ids])
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss // 1024


def main(_: list[str]) -> None:
    if ALONE.value:
        print(peak_mib(ALONE.value))
        return
    peaks = [
        int(subprocess.check_output([sys.executable, __file__, f"--alone={size}"])) for size in COHORTS.value
    ]
    print("| Clients a round | Peak MiB | Against the first |\n|--:|--:|--:|")
    for size, peak in zip(COHORTS.value, peaks, strict=True):
        print(f"| {size} | {peak} | {peak / peaks[0]:.2f}x |")


if __name__ == "__main__":
    app.run(main)
