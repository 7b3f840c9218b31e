"""Keras metrics as pure functions, for hand-written models."""

from collections import OrderedDict
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import keras
import tensorflow as tf

from tff_lite.learning.metrics.binding import Binding
from tff_lite.learning.metrics.keras_state import copy_metrics, result_of


def finalize(finalizers: Any, state: Any) -> OrderedDict[str, Any]:
    """Applies a function for each metric, or one function of the whole state."""
    if callable(finalizers):
        return finalizers(state)
    return OrderedDict((name, finalizer(state[name])) for name, finalizer in finalizers.items())


def extremes(finalizers: Any) -> list[str]:
    """The metrics whose finalizers say that their states merge otherwise than by adding."""
    return [] if callable(finalizers) else [k for k, v in finalizers.items() if not getattr(v, "adds", True)]


def construct_metrics(constructors: Any) -> OrderedDict[str, keras.Metric]:
    """Accepts metrics or their constructors: one, a list, a dictionary, or a function that returns those."""
    if isinstance(constructors, keras.Metric):
        return OrderedDict({constructors.name: copy_metrics(constructors)})
    if isinstance(constructors, Mapping):
        named: OrderedDict[str, keras.Metric] = OrderedDict()
        for name, item in constructors.items():
            (named[name],) = construct_metrics(item).values()
            named[name].name = name
        return named
    if isinstance(constructors, Sequence) and not isinstance(constructors, str):
        pairs = [pair for item in constructors for pair in construct_metrics(item).items()]
        if len(dict(pairs)) < len(pairs):
            raise ValueError(f"Metrics need distinct names, but got {[name for name, _ in pairs]}.")
        return OrderedDict(pairs)
    if not callable(constructors):
        raise TypeError(f"Expected Keras metrics or functions that return them, but got {constructors!r}.")
    with tf.init_scope():
        return construct_metrics(constructors())


def create_keras_metric_finalizer(metric: Any) -> Callable[[Sequence[Any]], Any]:
    """Returns a function from the values of a Keras metric's variables to its result."""
    (instance,) = construct_metrics(metric).values()
    return lambda values: result_of(instance, instance.variables, values)


def create_functional_metric_fns(metrics_constructor: Any) -> tuple[Callable, Callable, Callable]:
    """Returns the `metrics_fns` of a `FunctionalModel`: initialize, update and finalize."""
    metrics = construct_metrics(metrics_constructor)

    def initialize() -> OrderedDict[str, Any]:
        return OrderedDict((name, _zeros(metric.variables)) for name, metric in metrics.items())

    def update(
        state: Any, labels: Any, batch_output: Any, sample_weight: Any = None
    ) -> OrderedDict[str, Any]:
        updated = OrderedDict()
        for name, metric in metrics.items():
            # Some metrics, such as F1Score, add variables when they first see data.
            with Binding(
                zip(metric.variables, state[name], strict=False), lambda v: _zeros([v])[0]
            ) as binding:
                metric.update_state(labels, batch_output.predictions, sample_weight=sample_weight)
            updated[name] = tuple(map(binding.get_current_value, metric.variables))
        return updated

    def results(state: Any) -> OrderedDict[str, Any]:
        return OrderedDict((name, result_of(m, m.variables, state[name])) for name, m in metrics.items())

    return initialize, update, results


def _zeros(variables: Sequence[keras.Variable]) -> tuple[tf.Tensor, ...]:
    return tuple(tf.zeros(variable.shape, variable.dtype) for variable in variables)
