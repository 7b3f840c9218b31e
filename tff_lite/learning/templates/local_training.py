"""One client's training, written once. An algorithm is a subclass that changes a few of its methods."""

import random
from collections import OrderedDict
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypedDict

import numpy as np
import tensorflow as tf

from tff_lite.aggregators.randomness import first_key
from tff_lite.frontend import (
    Value,
    federated_broadcast,
    federated_computation,
    sequence_reduce,
    tf_computation,
)
from tff_lite.learning.models import Forward, ModelWeights, as_model
from tff_lite.learning.optimizers import as_optimizer, split_schedule
from tff_lite.learning.optimizers.interface import subtract
from tff_lite.learning.templates.weight_split import WeightSplit
from tff_lite.missing_names import advice_for

Tensors = tuple[Any, ...]
UpdateHook = Callable[[tf.Tensor, Any, tf.Tensor], tuple[Any, Any]]


class TrainingOptions(TypedDict, total=False):
    """The keywords that every training algorithm takes.

    Attributes:
        seed: Random layers draw from it, the round and the client's id. By default it follows
            `keras.utils.set_random_seed`. It never seeds privacy noise.
        update_hook: TensorFlow code from `(client_id, update, weight)` to `(update, weight)`, run at each
            client before aggregation. A weight of 0 drops the client.
        local_layers: Layers, their names or their classes. Each client keeps its own from round to round.
    """

    seed: int | None
    update_hook: UpdateHook | None
    local_layers: Any


class Visit(NamedTuple):
    """What a client begins a round with. `shared` comes from the server; `memory` is the client's own."""

    weights: Any
    hparams: Any
    key: tf.Tensor
    shared: Any
    memory: Any


class Progress(NamedTuple):
    """Where a client's training has got to. `carry` is whatever else an algorithm tracks."""

    weights: ModelWeights
    optimizer_state: Any
    metrics: OrderedDict[str, Any]
    num_examples: tf.Tensor
    num_steps: tf.Tensor
    carry: Any = ()


class Outcome(NamedTuple):
    """What a client ends with.

    Attributes:
        update: One tensor for each trainable weight that is not local.
        extras: Goes through the aggregator with the update, so it has the same protection.
        memory: Stays at the client until its next round.
        notes: Goes to `LocalTraining.observe`, with no protection.
    """

    update: Tensors
    extras: Any = ()
    memory: Any = ()
    notes: Any = ()


class Server(NamedTuple):
    """The server as the aggregate arrives. `used` counts the usable clients; it is 1 if that is private."""

    weights: Any
    hparams: Any
    shared: Any
    used: tf.Tensor


class LocalTraining:
    """Takes one optimizer step for each batch, and sends how far the weights moved.

    `run`, `send` and `observe` work on federated values. The other methods are TensorFlow code.
    """

    releases_metrics = True
    remembers_when_left_out = False

    def __init__(
        self,
        model_fn: Any,
        optimizer_fn: Any,
        *,
        seed: int | None = None,
        update_hook: UpdateHook | None = None,
        local_layers: Any = (),
        **unknown: Any,
    ) -> None:
        for name in unknown:
            advice = advice_for("TrainingOptions", name) or "Check its spelling."
            raise TypeError(f"This algorithm takes no argument `{name}`. {advice}")
        if update_hook is not None and not callable(update_hook):
            raise TypeError(f"`update_hook` must be a function, but got {update_hook!r}.")
        self.model, self.update_hook = as_model(model_fn), update_hook
        self.split = WeightSplit(self.model, local_layers)
        paths = self.model.weight_paths.trainable
        self.optimizer, self.schedule = split_schedule(as_optimizer(optimizer_fn, paths))
        self.first_key = first_key(random.getrandbits(63) if seed is None else seed, "training")

    def first_shared(self) -> Any:
        """The state that the server keeps for this algorithm, and sends along with the weights."""
        return ()

    def first_memory(self) -> Any:
        """What a client remembers before its first round."""
        return ()

    def send(self, shared: Value) -> tuple[Value, Value]:
        """Returns what the server keeps, and each client's `Visit.shared`."""
        return shared, federated_broadcast(shared)

    def run(self, visit: Value, data: Value) -> Value:
        """Trains one client, and returns its last `Progress`."""
        step = tf_computation(self.step)
        start, context = tf_computation(self.start)(visit)
        return sequence_reduce(
            data, start, federated_computation(lambda so_far, batch: step(so_far, batch, visit.key, context))
        )

    def start(self, visit: Visit) -> tuple[Progress, Any]:
        """Returns the first progress, and a context that stays fixed while the client trains."""
        state = self.optimizer.set_hparams(self.first_optimizer_state(), visit.hparams)
        return Progress(visit.weights, state, self.model.initial_metrics(), np.int64(0), np.int64(0)), ()

    def step(self, progress: Progress, batch: Any, key: tf.Tensor, context: Any) -> Progress:
        gradients, forward = self.gradients(progress.weights, batch, step_seed(key, progress.num_steps))
        return self.descend(self.counted(progress, forward), gradients, forward.num_examples, context)

    def gradients(self, weights: ModelWeights, batch: Any, seed: tf.Tensor) -> tuple[Tensors, Forward]:
        """Each may be sparse, or None for a weight that the loss does not depend on."""
        with tf.GradientTape(watch_accessed_variables=False) as tape:
            tape.watch(weights.trainable)
            forward = self.model.forward(weights, batch, training=True, seed=seed)
        gradients = tuple(tape.gradient(forward.objective, list(weights.trainable)))
        if gradients and all(gradient is None for gradient in gradients):
            raise ValueError(
                "The loss has no gradient for any weight. Look for argmax, rounding or stop_gradient."
            )
        return gradients, forward

    def counted(self, progress: Progress, forward: Forward) -> Progress:
        """Takes in a batch's statistics, metrics and size."""
        changed = dict(zip(self.model.statistics, forward.statistics, strict=True))
        return progress._replace(
            weights=progress.weights._replace(
                non_trainable=tuple(changed.get(*pair) for pair in enumerate(progress.weights.non_trainable))
            ),
            metrics=self.model.update_metrics(progress.metrics, forward),
            num_examples=progress.num_examples + forward.num_examples,
            num_steps=progress.num_steps + 1,
        )

    def descend(self, progress: Progress, gradients: Tensors, size: tf.Tensor, context: Any) -> Progress:
        """Applies the gradients of a batch of `size` examples."""
        state, trainable = self.optimizer.next(progress.optimizer_state, progress.weights[0], gradients)
        weights = progress.weights._replace(trainable=self.model.constrain(tuple(trainable)))
        return progress._replace(weights=weights, optimizer_state=state)

    def finish(self, visit: Visit, end: Progress) -> Outcome:
        before, after = (self.split.sent(weights.trainable) for weights in (visit.weights, end.weights))
        return Outcome(tuple(map(tf.subtract, before, after)))

    def observe(self, shared: Value, notes: Value, weight: Value) -> Value:
        """Returns the server's `shared`, given the `Outcome.notes` and weights of the usable clients."""
        return shared

    def receive(self, server: Server, update: Tensors, extras: Any) -> tuple[Any, Tensors]:
        """Returns the new `shared` and the server's gradient, from the aggregated outcomes."""
        return server.shared, update

    def first_optimizer_state(self) -> Any:
        return self.optimizer.initialize(self.split.specs.trainable)

    def zeros(self) -> Tensors:
        """Zeros like `Outcome.update`."""
        return tuple(tf.zeros(spec.shape, spec.dtype) for spec in self.split.sent(self.split.specs.trainable))

    def refuse_trainable_local_layers(self, reason: str) -> None:
        if self.split.local.trainable:
            raise ValueError(f"`local_layers` cannot be trained, since {reason}. Use FedAvg or FedProx.")


def step_seed(key: tf.Tensor, step: tf.Tensor) -> tf.Tensor:
    return key + step * tf.constant([1, 0], tf.int64)


def add_gradients(totals: Sequence[tf.Tensor], gradients: Tensors, times: Any) -> Tensors:
    return tuple(
        total if gradient is None else subtract(total, -tf.cast(times, total.dtype), gradient)
        for total, gradient in zip(totals, gradients, strict=True)
    )


def divided(tensors: Sequence[tf.Tensor], divisor: Any) -> Tensors:
    """A divisor of 0 gives zeros."""
    return tuple(tensor * tf.math.reciprocal_no_nan(tf.cast(divisor, tensor.dtype)) for tensor in tensors)
