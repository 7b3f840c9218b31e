"""One call of a Keras model, its loss and its metrics, as `keras.Model.fit` makes it."""

import collections
import contextlib
import functools
import threading
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

import keras
import numpy as np
import tensorflow as tf
from keras.src.trainers.compile_utils import CompileLoss, CompileMetrics

from tff_lite.learning.metrics.binding import Binding, constant_of
from tff_lite.learning.metrics.keras_state import copy_metrics
from tff_lite.learning.models import keras_checks
from tff_lite.learning.models.batches import Batch
from tff_lite.learning.models.interface import is_seed_state
from tff_lite.learning.models.normalization import fused_call
from tff_lite.learning.models.recurrent import fast_inner_loop

# Keras layers keep masks and losses on themselves during a call. This is held while tracing or
# debugging, never while a graph runs.
CALL_LOCK = threading.RLock()


@contextlib.contextmanager
def lending(loans: Iterable[tuple[Any, str, Any]]) -> Iterator[None]:
    """Gives each (object, attribute, value) for the length of a call, then restores the objects."""
    with CALL_LOCK, contextlib.ExitStack() as restore:
        for owner, name, value in loans:
            attributes = vars(owner)
            if name in attributes:
                restore.callback(attributes.__setitem__, name, attributes[name])
            else:
                restore.callback(attributes.pop, name)
            attributes[name] = value
        yield


class SeededBinding(Binding):
    """A binding in which every draw of every seed generator derives from one seed."""

    def __init__(
        self,
        values: Iterable[tuple[keras.Variable, Any]],
        seed: Any,
        streams: dict[int, tuple[int, int]],
        default: Callable[[keras.Variable], tf.Tensor],
    ) -> None:
        super().__init__(values, default)
        self._seed, self._streams = seed, streams
        self._draws: collections.Counter[int] = collections.Counter()

    def get_current_value(self, variable: keras.Variable) -> tf.Tensor:
        if not is_seed_state(variable):
            return super().get_current_value(variable)
        stream = self._streams.get(id(variable), (2, 0))
        offset = np.random.default_rng([*stream, self._draws[id(variable)]]).integers(2**31, size=2)
        return tf.cast(tf.convert_to_tensor(self._seed, tf.int64) + offset, variable.dtype)

    def add_update(self, update: tuple[keras.Variable, tf.Tensor]) -> None:
        if is_seed_state(update[0]):
            self._draws[id(update[0])] += 1
        else:
            super().add_update(update)


class _Loss(CompileLoss):
    """Keras's own matching of losses to outputs, which also checks labels and notes each value."""

    total: tf.Tensor | None
    by_output: dict[str, tf.Tensor]

    def __call__(self, y_true: Any, y_pred: Any, sample_weight: Any = None) -> tf.Tensor:
        if y_true is None:
            raise ValueError("The loss needs labels, but batches have no `y`. Give (x, y) pairs.")
        self.total = super().__call__(y_true, y_pred, sample_weight)
        return self.total

    def _call_loss(self, loss: keras.Loss, y: Any, predictions: Any, sample_weight: Any, name: str) -> Any:
        keras_checks.check_labels(loss, y, predictions, name)
        value = self.by_output[name] = super()._call_loss(loss, y, predictions, sample_weight, name)
        return value


class Outcome(NamedTuple):
    predictions: Any
    objective: tf.Tensor
    losses: dict[str, tf.Tensor]  # The ones to report, by name.


class KerasRunner:
    """Calls a model with a loss and metrics of its own, whatever the model was compiled with."""

    def __init__(
        self, model: keras.Model, loss: Any, loss_weights: Any, metrics: Any, weighted_metrics: Any
    ) -> None:
        self.model = model
        outputs = getattr(model, "output_names", None)
        self._loss = None if loss is None else _Loss(loss, loss_weights, output_names=outputs)
        self._metrics = None
        if metrics or weighted_metrics:
            copies = copy_metrics(metrics), copy_metrics(weighted_metrics)
            self._metrics = CompileMetrics(*copies, output_names=outputs)
        layers = model._flatten_layers()
        self.trackers = [metric for layer in layers for metric in layer._metrics]
        self._loans = [(model, "_compile_loss", self._loss), (model, "_compile_metrics", self._metrics)]
        self._loans += [loan for layer in layers for loan in _replacements(layer)]
        # Layers that were given one seed draw alike, which keeps an image and its mask aligned.
        generators = [generator for layer in layers for generator in layer._seed_generators]
        self._streams = {
            id(generator.state): (0, i)
            if generator._initial_seed is None
            else (1, generator._initial_seed % 2**32)
            for i, generator in enumerate(generators)
        }

    @contextlib.contextmanager
    def bound(
        self,
        values: Iterable[tuple[keras.Variable, Any]],
        seed: Any,
        default: Callable[[keras.Variable], tf.Tensor] = constant_of,
    ) -> Iterator[Binding]:
        """The scope in which to call the other methods."""
        with lending(self._loans), SeededBinding(values, seed, self._streams, default) as binding:
            yield binding

    def predict(self, x: Any, training: bool) -> Any:
        return self.model(x, **({"training": training} if self.model._call_has_training_arg else {}))

    def run(self, batch: Batch, training: bool) -> Outcome:
        x, y, sample_weight = batch
        predictions = self.predict(x, training)
        if self._loss is not None:
            self._loss.total, self._loss.by_output = None, {}
        elif not (self.model.losses or keras_checks.overrides(self.model, "compute_loss")):
            raise ValueError("There is nothing to minimise. Pass `loss`, or compile the model with one.")
        objective = self.model._compute_loss(x, y, predictions, sample_weight, training=training)
        if objective.shape.rank != 0:
            raise ValueError(
                f"The loss must be a scalar, but has shape {objective.shape}. Use the default `reduction`."
            )
        if keras_checks.overrides(self.model, "compute_metrics"):
            self.model.compute_metrics(x, y, predictions, sample_weight)
        elif self._metrics is not None:
            self._metrics.update_state(y, predictions, sample_weight)
        return Outcome(predictions, objective, self._reported_losses(objective))

    def _reported_losses(self, objective: tf.Tensor) -> dict[str, tf.Tensor]:
        if self._loss is None:
            return {"loss": objective}
        heads = self._loss.by_output if len(self._loss.by_output) > 1 else {}
        total = objective if keras_checks.overrides(self.model, "compute_loss") else self._loss.total
        return {**{f"{name}_loss": value for name, value in heads.items()}, "loss": total}

    def named_metrics(self) -> dict[str, keras.Metric]:
        """The metrics under the names that Keras logs. They exist once a batch has been run."""
        named = {}
        if self._metrics is not None and self._metrics.built:
            with lending((metric, "result", lambda: None) for metric in self._metrics.metrics):
                named = dict(zip(self._metrics.result(), self._metrics.metrics, strict=True))
        return named | {metric.name: metric for metric in self.trackers}


def _replacements(layer: keras.Layer) -> Iterator[tuple[Any, str, Any]]:
    if inner_loop := fast_inner_loop(layer):
        yield layer, "inner_loop", inner_loop
    if call := fused_call(layer):
        yield layer, "call", call
    for name in "call", "compute_loss":
        method = getattr(type(layer), name, None)
        # A tf.function would keep the weights of its first trace.
        if isinstance(method, tf.types.experimental.PolymorphicFunction):
            yield layer, name, functools.partial(tf.autograph.to_graph(method.python_function), layer)
