"""Does every algorithm give the same bits on threads, on four logical devices and on a cluster?

python benchmarks/identical.py

A worker is killed in mid-round once for each row. The status is 1 if any result differs.
"""

import functools
import os
import signal
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import tff_lite as tff  # isort: skip  (first, so that it can choose TensorFlow's start-up defaults)

import dask
import distributed
import numpy as np
from absl import app, flags

_ONLY = flags.DEFINE_list("only", None, "The algorithms to run; all if not given.")
_CLIENTS, _FEATURES, _ROUNDS = 24, 6, 2


def builders(spec: Any) -> dict[str, Callable[[Any], Any]]:
    """Each takes an unweighted aggregator, which the private one has to be."""
    import keras

    keras.utils.set_random_seed(0)
    nn = keras.layers
    network = keras.Sequential(
        [keras.Input((_FEATURES,)), nn.Dense(8, "relu"), nn.Dropout(0.1), nn.Dense(3, name="head")]
    )
    loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
    model = tff.learning.models.from_keras_model(network, loss, spec)
    build, sgd = tff.learning.algorithms, tff.learning.optimizers.build_sgdm(0.1)
    momentum, adam = tff.learning.optimizers.build_sgdm(0.1, 0.5), tff.learning.optimizers.build_adam(0.01)

    def of(builder: Any, *arguments: Any, **options: Any) -> Callable[[Any], Any]:
        return lambda aggregator: builder(model, *arguments, model_aggregator=aggregator, seed=0, **options)

    return {
        "FedAvg": of(build.build_unweighted_fed_avg, momentum, adam),
        "FedPer": of(build.build_unweighted_fed_avg, sgd, local_layers=["head"]),
        "FedProx": of(build.build_unweighted_fed_prox, 0.1, sgd),
        "FedSGD": of(build.build_fed_sgd),
        "FedNova": of(build.build_fed_nova, sgd, effective_steps=3),
        "MimeLite": of(build.build_unweighted_mime_lite, momentum),
        "SCAFFOLD": of(build.build_scaffold, sgd, num_clients=_CLIENTS),
        "DP-SGD": of(build.build_dp_sgd, sgd, noise_multiplier=1.0, clip=1.0, batch_size=4, noise_seed=0),
    }


def sums() -> dict[str, Any]:
    aggregators = tff.aggregators
    return {
        "plain": aggregators.SumFactory(),
        "compressed": aggregators.EncodedSumFactory.quantize_above_threshold(8, 0, seed=0),
        "private": aggregators.DifferentiallyPrivateFactory.gaussian_fixed(0.1, _CLIENTS, 1.0, seed=0),
    }


def load(trap: Path, client: int) -> tuple[np.ndarray, np.ndarray]:
    """One client kills the process that reads it, once for each time that the trap is set."""
    if client == _CLIENTS // 2 and trap.exists():
        trap.unlink()
        os.kill(os.getpid(), signal.SIGKILL)
    rng, size = np.random.default_rng(client), 5 + client
    return rng.normal(size=(size, _FEATURES)).astype(np.float32), rng.integers(3, size=size, dtype=np.int32)


def weights(process: Any, data: Any, context: Any) -> list[bytes]:
    import tree

    with context:
        state = process.initialize()
        for round_num in range(_ROUNDS):
            state = process.next(state, [data.for_round(round_num)[client] for client in data]).state
        return [leaf.tobytes() for leaf in tree.flatten(process.get_model_weights(state))]


def main(_: Any) -> int:
    import tensorflow as tf

    [cpu] = tf.config.list_physical_devices("CPU")
    tf.config.set_logical_device_configuration(cpu, [tf.config.LogicalDeviceConfiguration()] * 4)
    # A worker that is forked with TensorFlow already imported restarts at once.
    dask.config.set({"distributed.worker.multiprocessing-method": "forkserver"})
    distributed.utils.get_mp_context().set_forkserver_preload(["tff_lite.executors.cluster", "keras"])
    native, all_agree = tff.backends.native, True
    with (
        tempfile.TemporaryDirectory() as folder,
        distributed.LocalCluster(
            n_workers=2, threads_per_worker=1, host="127.0.0.1", dashboard_address=None, silence_logs=50
        ) as cluster,
    ):
        trap = Path(folder, "trap")
        pairs = tff.simulation.datasets.ClientData.from_function(
            range(_CLIENTS), functools.partial(load, trap)
        )
        labelled, points = pairs.shuffle().batch(4), pairs.map_arrays(lambda pair: pair[0]).batch(4)
        threads = native.local_execution_context()
        devices = native.local_execution_context(client_devices=tf.config.list_logical_devices("CPU"))
        remote = native.dask_execution_context(cluster.scheduler_address, timeout=120)
        rows = {name: (build, labelled) for name, build in builders(labelled.element_spec).items()}
        kmeans = functools.partial(tff.learning.algorithms.build_fed_kmeans, 3, [_FEATURES], (0, 0), None)
        rows["k-means"] = functools.partial(kmeans, batched=True), points
        print("| Algorithm | Aggregation | Four devices | Cluster | Worker killed |\n|---|---|---|---|---|")
        for name in _ONLY.value or rows:
            build, data = rows[name]
            for kind, factory in sums().items():
                as_it_is = factory.is_private or name == "k-means"
                process = build(factory if as_it_is else tff.aggregators.UnweightedMeanFactory(factory))
                expected = weights(process, data, threads)
                found = [weights(process, data, devices), weights(process, data, remote)]
                trap.touch()
                found.append(weights(process, data, remote))
                assert not trap.exists(), "No worker was killed."
                verdicts = ["same" if result == expected else "DIFFERENT" for result in found]
                all_agree &= "DIFFERENT" not in verdicts
                print(f"| {name} | {kind} | {' | '.join(verdicts)} |")
    return int(not all_agree)


if __name__ == "__main__":
    app.run(main)
