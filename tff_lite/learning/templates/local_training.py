"""One client's training loop, written once. Algorithms subclass it to change the gradient."""

from collections import OrderedDict
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from tff_lite.frontend import Value, federated_computation, sequence_reduce, tf_computation
from tff_lite.learning.models import Forward, Model, ModelWeights
from tff_lite.learning.optimizers import Optimizer


class Progress(NamedTuple):
    """Where a client's training has got to."""

    weights: ModelWeights
    optimizer_state: Any
    metrics: OrderedDict[str, Any]
    num_examples: tf.Tensor
    num_steps: tf.Tensor


@dataclass(frozen=True)
class LocalTraining:
    """Takes one optimizer step for each batch. `context` is whatever stays fixed while a client trains."""

    model: Model
    optimizer: Optimizer

    def gradients(
        self, weights: ModelWeights, batch: Any, seed: tf.Tensor, context: Any
    ) -> tuple[Any, Forward]:
        with tf.GradientTape(watch_accessed_variables=False) as tape:
            tape.watch(weights.trainable)
            forward = self.model.forward(weights, batch, training=True, seed=seed)
        gradients = tuple(tape.gradient(forward.objective, list(weights.trainable)))
        if gradients and all(gradient is None for gradient in gradients):
            raise ValueError(
                "The loss has no gradient for any weight. Look for argmax, rounding or stop_gradient in the model."
            )
        return gradients, forward

    def start(self, weights: ModelWeights, hparams: Any) -> Progress:
        specs = tuple(map(tf.TensorSpec.from_tensor, weights.trainable))
        state = self.optimizer.set_hparams(self.optimizer.initialize(specs), hparams)
        return Progress(weights, state, self.model.initial_metrics(), np.int64(0), np.int64(0))

    def step(self, progress: Progress, batch: Any, key: tf.Tensor, context: Any) -> Progress:
        weights = progress.weights
        gradients, forward = self.gradients(weights, batch, step_seed(key, progress.num_steps), context)
        state, trainable = self.optimizer.next(progress.optimizer_state, weights.trainable, gradients)
        changed = dict(zip(self.model.statistics, forward.statistics, strict=True))
        non_trainable = tuple(
            changed.get(index, weight) for index, weight in enumerate(weights.non_trainable)
        )
        return Progress(
            ModelWeights(self.model.constrain(tuple(trainable)), non_trainable),
            state,
            self.model.update_metrics(progress.metrics, forward),
            progress.num_examples + forward.num_examples,
            progress.num_steps + 1,
        )

    def run(self, weights: Value, hparams: Value, key: Value, data: Value, context: Any = ()) -> Value:
        """Trains on unplaced values, inside a federated computation, and returns the last `Progress`."""
        step = tf_computation(self.step)
        start = tf_computation(self.start)(weights, hparams)
        return sequence_reduce(
            data, start, federated_computation(lambda so_far, batch: step(so_far, batch, key, context))
        )


def step_seed(key: tf.Tensor, step: tf.Tensor) -> tf.Tensor:
    return key + step * tf.constant([1, 0], tf.int64)
