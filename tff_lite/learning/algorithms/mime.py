"""Mime Lite (Karimireddy et al. 2021, "Breaking the Centralized Barrier")."""

from collections import OrderedDict
from collections.abc import Callable
from typing import Any, Unpack

import tensorflow as tf

from tff_lite.aggregators.encoding.payload import BYTES_KEY, encoded_bytes, payload_size
from tff_lite.aggregators.factory import (
    AggregationFactory,
    Outputs,
    Steps,
    WrappingFactory,
    checked_factory,
    mapped,
    run,
)
from tff_lite.frontend import Value, federated_sum, federated_zip
from tff_lite.learning.algorithms.assembly import assemble, mean_or
from tff_lite.learning.optimizers import schedule_learning_rate
from tff_lite.learning.templates import (
    LearningProcess,
    LocalTraining,
    ModelUpdate,
    Outcome,
    Progress,
    TrainingOptions,
    Visit,
)
from tff_lite.learning.templates.client_work import ClientWeighting
from tff_lite.learning.templates.local_training import Server, Tensors, add_gradients, divided, step_seed
from tff_lite.types import to_type


class MimeTraining(LocalTraining):
    """`shared` is the optimizer's state. Clients hold it fixed, and the server advances it."""

    def __init__(self, model_fn: Any, optimizer_fn: Any, **options: Any) -> None:
        super().__init__(model_fn, optimizer_fn, **options)
        self.refuse_trainable_local_layers("Mime Lite's optimizer state comes from the server")

    def first_shared(self) -> Any:
        return self.first_optimizer_state()

    def start(self, visit: Visit) -> tuple[Progress, Any]:
        progress = super().start(visit)[0]._replace(optimizer_state=(), carry=self.zeros())
        return progress, (visit.weights, self.optimizer.set_hparams(visit.shared, visit.hparams))

    def step(self, progress: Progress, batch: Any, key: tf.Tensor, context: Any) -> Progress:
        server_weights, state = context
        gradients, forward = self.gradients(server_weights, batch, step_seed(key, progress.num_steps))
        total = add_gradients(progress.carry, gradients, forward.num_examples)
        stepped = super().step(progress._replace(optimizer_state=state), batch, key, ())
        return stepped._replace(optimizer_state=(), carry=total)

    def finish(self, visit: Visit, end: Progress) -> Outcome:
        return super().finish(visit, end)._replace(extras=divided(end.carry, end.num_examples))

    def receive(self, server: Server, update: Tensors, gradient: Tensors) -> tuple[Any, Tensors]:
        state = self.optimizer.set_hparams(server.shared, server.hparams)
        return self.optimizer.next(state, server.weights.trainable, gradient)[0], update


class _GradientApart(WrappingFactory):
    """Sends a `ModelUpdate`'s extras through an aggregator of their own."""

    def __init__(self, model: AggregationFactory, gradient: Any) -> None:
        super().__init__(model)
        self._gradient = gradient = checked_factory(gradient, "full_gradient_aggregator")
        if model.is_private or gradient.is_private or (model.is_secure and not gradient.is_secure):
            raise ValueError(
                "The gradients need the same protection as the updates, under one privacy budget. Leave out "
                "`full_gradient_aggregator`, and both go through `model_aggregator`."
            )
        if gradient.is_weighted != model.is_weighted:
            raise TypeError("`full_gradient_aggregator` must be weighted if, and only if, the algorithm is.")

    def _steps(self, value_type: Any, *weight_type: Any) -> Steps:
        model = self._inner.create(to_type((value_type.trainable, value_type.statistics)), *weight_type)
        gradient = self._gradient.create(value_type.extras, *weight_type)

        def step(state: Value, value: Value, *weight: Value) -> Outputs:
            parts = federated_zip((value.trainable, value.statistics)), value.extras
            outputs = [run(*row, *weight) for row in zip((model, gradient), state, parts, strict=True)]
            states, (update, extras), (of_model, of_gradient) = zip(*outputs, strict=True)
            measured = OrderedDict(model=of_model, full_gradient=of_gradient)
            plain = [part for part, out in zip(parts, outputs, strict=True) if encoded_bytes(out[2]) is None]
            if len(plain) == 1:  # The other's encoder reports its own bytes alone.
                measured[BYTES_KEY] = federated_sum(mapped(payload_size, *plain))
            return states, ModelUpdate(update[0], update[1], extras), measured

        return lambda: (model.initialize(), gradient.initialize()), step


def _joined(model: AggregationFactory, gradient: Any) -> AggregationFactory:
    return model if gradient is None else _GradientApart(model, gradient)


def build_weighted_mime_lite(
    model_fn: Any,
    base_optimizer: Any,
    server_optimizer: Any = None,
    client_weighting: ClientWeighting = ClientWeighting.NUM_EXAMPLES,
    model_distributor: Any = None,
    model_aggregator: Any = None,
    full_gradient_aggregator: Any = None,
    metrics_aggregator: Any = None,
    **options: Unpack[TrainingOptions],
) -> LearningProcess:
    """Clients step with `base_optimizer` in the server's state, which follows the cohort's full gradient.

    That gradient goes through `model_aggregator` along with the update, unless it is given a
    `full_gradient_aggregator`. The other arguments are `build_weighted_fed_avg`'s.
    """
    training = MimeTraining(model_fn, base_optimizer, **options)
    mean = _joined(mean_or(model_aggregator, weighted=True), full_gradient_aggregator)
    return assemble(training, server_optimizer, model_distributor, mean, metrics_aggregator, client_weighting)


def build_unweighted_mime_lite(
    model_fn: Any,
    base_optimizer: Any,
    server_optimizer: Any = None,
    model_distributor: Any = None,
    model_aggregator: Any = None,
    full_gradient_aggregator: Any = None,
    metrics_aggregator: Any = None,
    **options: Unpack[TrainingOptions],
) -> LearningProcess:
    """`build_weighted_mime_lite` for unweighted aggregators."""
    training = MimeTraining(model_fn, base_optimizer, **options)
    mean = _joined(mean_or(model_aggregator, weighted=False), full_gradient_aggregator)
    return assemble(training, server_optimizer, model_distributor, mean, metrics_aggregator)


def build_mime_lite_with_optimizer_schedule(
    model_fn: Any, learning_rate_fn: Callable[[Any], Any], base_optimizer: Any, *args: Any, **kwargs: Any
) -> LearningProcess:
    """`build_weighted_mime_lite` at the rate `learning_rate_fn(round)`, from round 0."""
    scheduled = schedule_learning_rate(base_optimizer, learning_rate_fn)
    return build_weighted_mime_lite(model_fn, scheduled, *args, **kwargs)
