"""Runs a workload on tff_lite with default settings, through its public API alone.

With TF_DATA=1 in the environment, clients arrive as `tf.data.Dataset`s, as they do in run_tff.py.
With TF_FIRST=1, TensorFlow starts before tff_lite can choose its settings.
DEVICE names a TensorFlow device, such as GPU:0, for the clients and the server.
"""

import importlib
import os
from typing import Any

import protocol
import workloads

if os.environ.get("TF_FIRST"):
    importlib.import_module("tensorflow")

import tff_lite as tff  # isort: skip (first, so that it chooses TensorFlow's start-up defaults)

import keras  # isort: skip
import tensorflow as tf  # isort: skip

name, work = protocol.chosen()
clients, (test_x, test_y) = work.data()
clock = protocol.Clock()

if device := os.environ.get("DEVICE"):
    tff.backends.native.set_local_execution_context(client_devices=[device], server_device=device)
data = tff.simulation.datasets.ClientData.from_arrays(dict(enumerate(clients))).batch(work.batch)


def examples(client: int) -> Any:
    if os.environ.get("TF_DATA"):
        return tf.data.Dataset.from_tensor_slices(clients[client]).batch(work.batch)
    return data[client]


keras_model = work.model(keras)
model = tff.learning.models.from_keras_model(
    keras_model,
    keras.losses.SparseCategoricalCrossentropy(from_logits=True),
    data.element_spec,
    metrics=[keras.metrics.SparseCategoricalAccuracy()],
)
options = {"client_optimizer_fn": tff.learning.optimizers.build_sgdm(work.learning_rate)}
if work.aggregator == "dp":
    noise = tff.learning.dp_aggregator(workloads.DP_NOISE_MULTIPLIER, work.cohort, zeroing=False)
    process = tff.learning.algorithms.build_unweighted_fed_avg(model, model_aggregator=noise, **options)
else:
    if work.aggregator == "compressed":
        options["model_aggregator"] = tff.learning.compression_aggregator(zeroing=False, clipping=False)
    process = tff.learning.algorithms.build_weighted_fed_avg(model, **options)

state = process.initialize()
for cohort in work.cohorts(len(clients)):
    state, metrics = process.next(state, [examples(client) for client in cohort])
    assert int(metrics["client_work"]["train"]["num_examples"]) == sum(len(clients[c][1]) for c in cohort)
    clock.tick()

if work.evaluations:
    evaluation = tff.learning.algorithms.build_fed_eval(model)
    trained = evaluation.set_model_weights(evaluation.initialize(), process.get_model_weights(state))
    clock.time_evaluation(work, lambda count: evaluation.next(trained, [*map(examples, range(count))]))

process.get_model_weights(state).assign_weights_to(keras_model)
clock.report("tff_lite", name, keras_model(test_x), test_y)
