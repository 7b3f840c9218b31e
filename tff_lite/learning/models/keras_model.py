"""`from_keras_model`: any Keras 3 model behind the `Model` interface."""

from collections import OrderedDict
from collections.abc import Iterator, Mapping
from typing import Any

import keras
import numpy as np
import tensorflow as tf
from keras.src.backend import compute_output_spec

from tff_lite.learning.metrics.keras_state import MetricSlots, find_slots
from tff_lite.learning.models import batches, keras_checks
from tff_lite.learning.models.interface import Forward, MetricState, Model, ModelWeights, fresh_seed
from tff_lite.learning.models.keras_runner import KerasRunner
from tff_lite.learning.models.loss_scaling import with_loss_scaling
from tff_lite.learning.models.variable_model import VariableView

_COUNTERS = ("num_examples", "num_batches")


def from_keras_model(
    keras_model: keras.Model,
    loss: Any = None,
    input_spec: Any = None,
    loss_weights: Any = None,
    metrics: Any = None,
    class_weight: Mapping[int, float] | None = None,
    *,
    weighted_metrics: Any = None,
) -> "KerasModel":
    """Prepares a Keras model for federated training and evaluation.

    Training starts from the weights that `keras_model` holds when a process is built, and never
    changes them. Copy the result back with `ModelWeights.assign_weights_to`.

    Args:
      keras_model: Any Keras 3 model. One that is not built yet is built for `input_spec`.
      loss, loss_weights, metrics, weighted_metrics: As in `keras.Model.compile`. A compiled
        model supplies those that you leave out.
      input_spec: The `element_spec` of the batched data: (x, y), (x, y, sample_weight), or a
        mapping with those keys.
      class_weight: As in `keras.Model.fit`. It weights training, not evaluation.

    Raises:
      ValueError: If the data does not fit the model, or the model or a metric cannot be federated.
    """
    keras_checks.check_model(keras_model)
    given = {
        "loss": loss,
        "loss_weights": loss_weights,
        "metrics": metrics,
        "weighted_metrics": weighted_metrics,
    }
    compiled = keras_model._compile_config.config if keras_model.compiled else {}
    settings = {name: compiled.get(name) if value is None else value for name, value in given.items()}
    if isinstance(metrics, str | keras.Metric):
        settings["metrics"] = [metrics]
    return KerasModel(keras_model, batches.to_input_spec(input_spec), settings, class_weight)


class KerasModel(Model, VariableView):
    """What `from_keras_model` returns. As a `VariableModel`, it works on the Keras model's variables."""

    def __init__(
        self,
        keras_model: keras.Model,
        input_spec: Any,
        settings: dict[str, Any],
        class_weight: Mapping[int, float] | None,
    ) -> None:
        self.keras_model, self.input_spec, self._class_weight = keras_model, input_spec, class_weight
        graph = tf.__internal__.FuncGraph("probe")
        with graph.as_default():
            batch = tf.nest.map_structure(
                lambda s: tf.compat.v1.placeholder(s.dtype, s.shape), input_spec, expand_composites=True
            )
        x = batches.unpack(batch).x
        keras_checks.check_inputs(keras_model, x)
        if not all(layer.built for layer in keras_model._flatten_layers()):
            symbols = keras.tree.map_structure(_symbol, x)
            compute_output_spec(keras_model, symbols)
        self.variables = self._weights = ModelWeights.from_model(keras_model)
        self._trainable_flags = self._current_flags()
        self._runner = KerasRunner(keras_model, **settings)
        with graph.as_default():
            self._probe(batch, graph)
        self._scales_loss = any(
            layer.dtype_policy.name == "mixed_float16" for layer in keras_model._flatten_layers()
        )
        VariableView.__init__(self, self, self.variables)

    def _probe(self, batch: Any, graph: tf.Graph) -> None:
        """Traces a batch to learn which variables it changes, and how."""
        before: dict[int, tf.Tensor] = {}

        def placeholder(variable: keras.Variable) -> tf.Tensor:
            if id(variable) not in before:
                with graph.as_default():
                    before[id(variable)] = tf.compat.v1.placeholder(variable.dtype, variable.shape)
            return before[id(variable)]

        with self._runner.bound((), (0, 0), placeholder) as binding:
            outcome = self._runner.run(self._unpack(batch, True), training=True)
            if self._runner.trackers:  # Some are updated only in evaluation.
                self._runner.run(self._unpack(batch, False), training=False)
        keras_checks.check_state(graph, binding, self.variables.trainable)
        self.statistics = tuple(
            i for i, variable in enumerate(self.variables.non_trainable) if id(variable) in binding.assigned
        )
        updates = {key: (placeholder(v), binding.state_mapping[key]) for key, v in binding.assigned.items()}
        self._loss_dtypes = {name: value.dtype.as_numpy_dtype for name, value in outcome.losses.items()}
        self._slots: dict[str, MetricSlots] = {
            name: find_slots(metric, updates)
            for name, metric in self._runner.named_metrics().items()
            if name not in (*outcome.losses, *_COUNTERS)
        }
        for name, slots in self._slots.items():
            if not slots.variables:
                raise ValueError(
                    f"The metric {name!r} is never updated, or keeps its state outside Keras variables. "
                    "Create its state with `add_variable`, or remove it."
                )

    @property
    def weight_paths(self) -> ModelWeights:
        return self.variables.map(lambda variable: variable.path)

    def _positions_of(self, layer: Any) -> list[int]:
        def is_meant(other: keras.Layer) -> bool:
            return (
                isinstance(other, layer) if isinstance(layer, type) else other is layer or other.name == name
            )

        name = layer if isinstance(layer, str) else None
        owners = filter(is_meant, self.keras_model._flatten_layers())
        meant = {id(layer), *(id(weight) for owner in owners for weight in owner.weights)}
        found = [i for i, variable in enumerate(self.variables.flat) if id(variable) in meant]
        return found or super()._positions_of(layer)

    def forward(self, weights: ModelWeights, batch: Any, *, training: bool, seed: tf.Tensor) -> Forward:
        def run(trainable: Any) -> Forward:
            return self._forward(ModelWeights(trainable, weights[1]), batch, training, seed)

        return with_loss_scaling(run, weights[0]) if training and self._scales_loss else run(weights[0])

    def _forward(self, weights: ModelWeights, batch: Any, training: bool, seed: tf.Tensor) -> Forward:
        parts = self._unpack(batch, training)
        with self._runner.bound(self._values(weights), seed) as binding:
            outcome = self._runner.run(parts, training)
        statistics = tuple(
            binding.get_current_value(self.variables.non_trainable[i]) for i in self.statistics
        )
        count = batches.batch_size(parts.x)
        metrics = OrderedDict(
            (name, tuple(map(binding.get_current_value, slots.variables)))
            for name, slots in self._slots.items()
        )
        for name, value in outcome.losses.items():
            weight = tf.cast(count, value.dtype)
            metrics[name] = (value * weight, weight)
        metrics.update(num_examples=(count,), num_batches=(tf.constant(1, tf.int64),))
        return Forward(outcome.objective, statistics, count, metrics, outcome.predictions)

    def predict(self, weights: ModelWeights, x: Any, training: bool = False) -> Any:
        seed = fresh_seed() if training else (0, 0)
        with self._runner.bound(self._values(weights), seed):
            return self._runner.predict(x, training)

    def constrain(self, trainable: tuple[tf.Tensor, ...]) -> tuple[tf.Tensor, ...]:
        pairs = zip(self.variables.trainable, trainable, strict=True)
        return tuple(value if v.constraint is None else v.constraint(value) for v, value in pairs)

    def initial_metrics(self) -> MetricState:
        state = OrderedDict((name, slots.neutral) for name, slots in self._slots.items())
        state.update((name, (np.zeros((), dtype),) * 2) for name, dtype in self._loss_dtypes.items())
        state.update((name, (np.zeros((), np.int64),)) for name in _COUNTERS)
        return state

    def merge_metrics(self, a: MetricState, b: MetricState) -> MetricState:
        merged = OrderedDict((name, slots.merge(a[name], b[name])) for name, slots in self._slots.items())
        merged.update(
            (name, tuple(map(tf.add, a[name], b[name]))) for name in (*self._loss_dtypes, *_COUNTERS)
        )
        return merged

    def metric_finalizers(self) -> OrderedDict[str, Any]:
        finalizers: OrderedDict[str, Any] = OrderedDict(self._slots)
        finalizers.update(dict.fromkeys(self._loss_dtypes, lambda state: tf.math.divide_no_nan(*state)))
        finalizers.update(dict.fromkeys(_COUNTERS, lambda state: tf.convert_to_tensor(state[0])))
        return finalizers

    def _unpack(self, batch: Any, training: bool) -> batches.Batch:
        parts = batches.unpack(batches.to_tensors(batch))
        return batches.with_class_weights(parts, self._class_weight if training else None)

    def _current_flags(self) -> list[bool]:
        return [item.trainable for item in (*self.keras_model._flatten_layers(), *self.variables.flat)]

    def _values(self, weights: ModelWeights) -> Iterator[tuple[keras.Variable, Any]]:
        if self._current_flags() != self._trainable_flags:
            raise ValueError("Layers were frozen or unfrozen after `from_keras_model`. Call it again.")
        trainable, non_trainable = weights
        yield from zip(self.variables.flat, (*trainable, *non_trainable), strict=True)
        for slots in self._slots.values():
            yield from zip(slots.variables, slots.neutral, strict=True)


def _symbol(tensor: Any) -> keras.KerasTensor:
    return keras.KerasTensor(tensor.shape, tensor.dtype.name, sparse=isinstance(tensor, tf.SparseTensor))
