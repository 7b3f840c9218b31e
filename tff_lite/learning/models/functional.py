"""TFF's `FunctionalModel`: a model written as pure functions of its weights."""

from collections.abc import Callable, Sequence
from typing import Any

import keras
import numpy as np
import tensorflow as tf
from keras.src.losses import LossFunctionWrapper

from tff_lite.learning.metrics.additivity import require_sums
from tff_lite.learning.metrics.functional import construct_metrics, create_functional_metric_fns
from tff_lite.learning.models import batches
from tff_lite.learning.models.interface import Forward, MetricState, Model, ModelWeights, to_numpy
from tff_lite.learning.models.keras_model import from_keras_model
from tff_lite.learning.models.variable_model import BatchOutput
from tff_lite.types import structure

_NO_METRICS = create_functional_metric_fns({})


class FunctionalModel(Model):
    """A model made of functions that hold no variables.

    Args:
      initial_weights: A pair of sequences of arrays, trainable and non-trainable.
      predict_on_batch_fn: `(weights, x, training) -> predictions`.
      loss_fn: `(predictions, labels, sample_weight) -> scalar`.
      metrics_fns: `initialize() -> state`, `update(state, labels, batch_output, sample_weight) ->
        state` and `finalize(state) -> metrics`. The state is a dictionary of sums.
      input_spec: The `element_spec` of the batched data.
    """

    def __init__(
        self,
        *,
        initial_weights: tuple[Sequence[Any], Sequence[Any]],
        predict_on_batch_fn: Callable[..., Any],
        loss_fn: Callable[..., Any],
        metrics_fns: tuple[Callable, ...] = _NO_METRICS,
        input_spec: Any,
    ) -> None:
        if len(initial_weights) != 2 or not all(isinstance(group, Sequence) for group in initial_weights):
            raise TypeError(
                "`initial_weights` must be a pair of lists of arrays: (trainable, non_trainable)."
            )
        self._weights = ModelWeights.from_tff_result(initial_weights).map(to_numpy)
        self._predict, self._loss, self._metrics_fns = predict_on_batch_fn, loss_fn, metrics_fns
        self.input_spec = batches.to_input_spec(input_spec)
        with tf.init_scope():
            self._trace()
            weights = self._weights.map(tf.constant)
        require_sums(lambda batch, times: self._run(weights, batch, False, times).metrics, self.input_spec)

    def _trace(self) -> None:
        """Shows faults early, and builds the metrics that take their shape from the data."""
        probe = tf.function(lambda weights, batch: self._run(weights, batch, True, times=1), autograph=False)
        specs = self._weights.map(lambda weight: tf.TensorSpec(weight.shape, weight.dtype))
        if variables := probe.get_concrete_function(specs, self.input_spec).variables:
            names = [variable.name for variable in variables]
            raise ValueError(
                f"A FunctionalModel's functions must use the weights they are given, not {names}."
            )

    def predict_on_batch(self, model_weights: Any, x: Any, training: bool = True) -> Any:
        return self.predict(model_weights, x, training)

    def loss(self, output: Any, label: Any, sample_weight: Any = None) -> tf.Tensor:
        return self._loss(output, label, sample_weight)

    def initialize_metrics_state(self) -> MetricState:
        return self._metrics_fns[0]()

    def update_metrics_state(
        self, state: MetricState, labels: Any, batch_output: BatchOutput, sample_weight: Any = None
    ) -> MetricState:
        return self._metrics_fns[1](state, labels, batch_output, sample_weight)

    def forward(self, weights: ModelWeights, batch: Any, *, training: bool, seed: tf.Tensor) -> Forward:
        return self._run(weights, batch, training, times=1)

    def predict(self, weights: ModelWeights, x: Any, training: bool = False) -> Any:
        return self._predict(ModelWeights.from_tff_result(weights).map(tf.convert_to_tensor), x, training)

    def initial_metrics(self) -> MetricState:
        with tf.__internal__.eager_context.eager_mode():
            return structure.map_structure(
                lambda x: np.asarray(tf.convert_to_tensor(x)), self._metrics_fns[0]()
            )

    def metric_finalizers(self) -> Any:
        return self._metrics_fns[2]

    def _run(self, weights: ModelWeights, batch: Any, training: bool, times: int) -> Forward:
        x, y, sample_weight = batches.unpack(batch)
        predictions = self.predict(weights, x, training)
        output = BatchOutput(self.loss(predictions, y, sample_weight), predictions, batches.batch_size(x))
        state = self.initialize_metrics_state()
        for _ in range(times):
            # TFF's update functions expect an int32 count.
            counted = output._replace(num_examples=tf.cast(output.num_examples, tf.int32))
            state = self.update_metrics_state(state, y, counted, sample_weight)
        return Forward(output.loss, (), output.num_examples, state, predictions)


class FunctionalView(FunctionalModel):
    """Serves hand-written loops. Algorithms train `pure`, which also has statistics and regularisers."""

    def __init__(self, pure: Model, loss_fn: Callable[..., Any], metrics_fns: tuple[Callable, ...]) -> None:
        self.pure, self.input_spec = pure, pure.input_spec
        self._weights, self._predict = pure.initial_weights, pure.predict
        self._loss, self._metrics_fns = loss_fn, metrics_fns
        with tf.init_scope():
            self._trace()


def functional_model_from_keras(
    keras_model: keras.Model | Callable[[], keras.Model],
    loss_fn: Any,
    input_spec: Any,
    metrics_constructor: Any = None,
) -> FunctionalModel:
    """Turns a Keras model, or a function that builds one, into a `FunctionalModel`.

    It trains exactly as `from_keras_model`'s does, BatchNorm and regularisers included.
    `metrics_constructor` is a metric class, a dictionary of them, or a function that returns metrics.
    """
    if callable(keras_model) and not hasattr(keras_model, "fit"):
        keras_model = keras_model()
    loss = keras.losses.get(loss_fn)
    if not isinstance(loss, keras.Loss):
        loss = LossFunctionWrapper(loss)
    metrics = construct_metrics(metrics_constructor or {})
    model = from_keras_model(keras_model, loss, input_spec, weighted_metrics=list(metrics.values()))
    metrics_fns = create_functional_metric_fns(metrics)
    return FunctionalView(model, lambda output, label, weight: loss(label, output, weight), metrics_fns)
