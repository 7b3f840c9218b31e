"""Small training runs, for comparing contexts."""

import functools

import keras
import numpy as np
import tensorflow as tf
import tree

import tff_lite as tff

SPEC = tf.TensorSpec([None, 6], tf.float32), tf.TensorSpec([None], tf.int32)
CLIENTS = 40


def examples(client):
    """From none to 28 of them."""
    rng, size = np.random.default_rng(client), (client * 7 + 9) % 29
    return rng.normal(size=(size, 6)).astype(np.float32), rng.integers(3, size=size, dtype=np.int32)


def population(count=CLIENTS):
    arrays = {client: examples(client) for client in range(count)}
    return tff.simulation.datasets.ClientData.from_arrays(arrays).shuffle().repeat(2).batch(4)


def model(*hidden):
    keras.utils.set_random_seed(0)
    network = keras.Sequential(
        [keras.Input((6,)), keras.layers.Dense(8, "relu"), *hidden, keras.layers.Dense(3)]
    )
    loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
    return tff.learning.models.from_keras_model(network, loss, SPEC, metrics=["accuracy"])


@functools.cache
def process(name):
    build, aggregators = tff.learning.algorithms, tff.aggregators
    sgd, nn = tff.learning.optimizers.build_sgdm(0.1), keras.layers
    match name:
        case "plain":
            return build.build_weighted_fed_avg(model(), tff.learning.optimizers.build_sgdm(0.1, 0.5))
        case "compressed":
            quantized = tff.learning.compression_aggregator(threshold=0)
            return build.build_weighted_fed_prox(model(nn.Dropout(0.2)), 0.1, sgd, model_aggregator=quantized)
        case "private":
            noisy = aggregators.DifferentiallyPrivateFactory.gaussian_fixed(0.1, CLIENTS, 1.0, seed=0)
            return build.build_scaffold(model(), sgd, num_clients=CLIENTS, model_aggregator=noisy)
        case "convolutional":
            layers = nn.Reshape((2, 4, 1)), nn.Conv2D(2, 2), nn.BatchNormalization(), nn.Flatten()
            return build.build_weighted_fed_avg(model(*layers), sgd)


def train(name, context, data=None):
    """The weights and metrics after two rounds, as one vector."""
    data, training = data or population(), process(name)
    with context:
        state = training.initialize()
        for round_num in range(2):
            state, metrics = training.next(state, [data.for_round(round_num)[client] for client in data])
        leaves = tree.flatten([training.get_model_weights(state), metrics["client_work"]["train"]])
    return np.concatenate([np.ravel(leaf) for leaf in leaves])


@functools.cache
def on_threads(name):
    return train(name, tff.backends.native.local_execution_context(client_devices=["CPU:0"]))


def client_sums(step=lambda total, value: total + value):
    """A computation from each client's batches of floats to its own total and everyone's."""
    add = tff.tf_computation(lambda total, batch: step(total, tf.reduce_sum(batch)))

    @tff.federated_computation(tff.types.at_clients(tff.SequenceType(tff.TensorType(np.float32, [None]))))
    def sums(data):
        totals = tff.federated_map(
            tff.federated_computation(lambda own: tff.sequence_reduce(own, 0.0, add)), data
        )
        return totals, tff.federated_sum(totals)

    return sums


def unless_negative(total, value):
    tf.debugging.assert_non_negative(value, message="a negative batch")
    return total + value
