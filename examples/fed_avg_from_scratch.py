"""Federated averaging written on the operators alone: softmax regression on handwritten digits."""

import tff_lite as tff  # isort: skip  # First, so that it can choose TensorFlow's start-up defaults.

import numpy as np
import tensorflow as tf
from absl import app, flags

ROUNDS = flags.DEFINE_integer("rounds", 20, "How many rounds to train for.")

WEIGHTS = tff.to_type({"kernel": (np.float32, [64, 10]), "bias": (np.float32, [10])})
BATCHES = tff.SequenceType(((np.float32, [None, 64]), (np.int32, [None])))


@tff.tf_computation(WEIGHTS, BATCHES)
def train_locally(weights, dataset):
    def step(so_far, batch):
        (weights, count, total_loss), (x, y) = so_far, batch
        with tf.GradientTape() as tape:
            tape.watch(weights)
            losses = tf.nn.sparse_softmax_cross_entropy_with_logits(
                y, x @ weights["kernel"] + weights["bias"]
            )
            loss = tf.reduce_mean(losses)
        weights = tf.nest.map_structure(
            lambda weight, slope: weight - 0.5 * slope, weights, tape.gradient(loss, weights)
        )
        return weights, count + tf.cast(tf.size(y), tf.float32), total_loss + tf.reduce_sum(losses)

    weights, count, total_loss = dataset.reduce((weights, 0.0, 0.0), step)
    return weights, count, tf.math.divide_no_nan(total_loss, count)


@tff.federated_computation
def initialize():
    zeros = {"kernel": np.zeros([64, 10], np.float32), "bias": np.zeros([10], np.float32)}
    return tff.federated_value(zeros, tff.SERVER)


@tff.federated_computation(tff.FederatedType(WEIGHTS, tff.SERVER), tff.FederatedType(BATCHES, tff.CLIENTS))
def run_round(weights, data):
    trained, count, loss = tff.federated_map(train_locally, (tff.federated_broadcast(weights), data))
    return tff.federated_mean(trained, count), tff.federated_mean(loss, count)


def main(_):
    process = tff.templates.IterativeProcess(initialize, run_round)
    tff.explain(process)
    train, test = tff.simulation.datasets.digits.load_data()
    data, weights = train.shuffle(seed=0).batch(16), process.initialize()
    for round_num in range(1, ROUNDS.value + 1):
        weights, loss = process.next(weights, [data[client] for client in data.client_ids])
        print(f"Round {round_num}: training loss {loss:.3f}")
    x, y = test.pooled().arrays("pooled")
    print(f"Held-out accuracy: {np.mean((x @ weights['kernel'] + weights['bias']).argmax(1) == y):.1%}")


if __name__ == "__main__":
    app.run(main)
