"""A user's `VariableModel` behind the `Model` interface."""

import contextlib
from collections import OrderedDict
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import tensorflow as tf
from tensorflow.python.eager.context import anonymous_name
from tensorflow.python.framework.auto_control_deps_utils import get_read_only_resource_input_indices_graph

from tff_lite.learning.metrics.additivity import require_sums
from tff_lite.learning.models import batches
from tff_lite.learning.models.interface import (
    Forward,
    MetricState,
    Model,
    ModelWeights,
    is_seed_state,
    to_numpy,
    with_gradients,
)
from tff_lite.learning.models.keras_runner import CALL_LOCK
from tff_lite.learning.models.variable_model import BatchOutput, VariableModel, tf_variable
from tff_lite.types import structure


class VariableAdapter(Model):
    """Traces the model's methods once, and calls those graphs on fresh variables each time."""

    def __init__(self, model: VariableModel) -> None:
        self._model = model
        self.input_spec = batches.to_input_spec(model.input_spec)
        self._weights = ModelWeights.from_model(model).map(tf_variable)
        with tf.init_scope():
            traced = tf.function(lambda batch: model.forward_pass(batch, training=True))
            graph = traced.get_concrete_function(self.input_spec).graph
            read_only = {id(graph.inputs[i]) for i in get_read_only_resource_input_indices_graph(graph)}
            written = {id(outer) for outer, inner in graph.captures if id(inner) not in read_only}
            self.statistics = tuple(
                i for i, v in enumerate(self._weights.non_trainable) if id(v.handle) in written
            )
            weights = {id(variable) for variable in self._weights.flat}
            local = map(tf_variable, model.local_variables)
            others = {id(v): v for v in (*local, *graph.variables) if id(v) not in weights}
            self._variables = [*self._weights.flat, *others.values()]
            with self._restoring():
                model.reset_metrics()
                self._others = [(variable, to_numpy(variable)) for variable in others.values()]
                self._neutral = structure.map_structure(lambda x: np.zeros_like(to_numpy(x)), self._report())
        if set(self._neutral) != set(model.metric_finalizers()):
            raise ValueError(
                f"`metric_finalizers` has the keys {list(model.metric_finalizers())}, but "
                f"`report_local_unfinalized_metrics` has {list(self._neutral)}. They must be the same."
            )
        require_sums(self._metrics_after, self.input_spec)

    @property
    def weight_paths(self) -> ModelWeights:
        return self._weights.map(lambda variable: variable.name.partition(":")[0])

    def forward(self, weights: ModelWeights, batch: Any, *, training: bool, seed: tf.Tensor) -> Forward:
        def run(batch: Any) -> tuple[Forward, dict[int, tf.Tensor]]:
            with tf.GradientTape() as tape:
                tape.watch(self._weights.trainable)
                output = self._model.forward_pass(batch, training=training)
            if not isinstance(output, BatchOutput):
                raise TypeError(f"`forward_pass` must return a BatchOutput, but returned {output!r}.")
            loss = tf.convert_to_tensor(0.0 if output.loss is None else output.loss)
            gradients = tape.gradient(loss, self._weights.trainable) if training else ()
            count = batches.batch_size(batch) if output.num_examples is None else output.num_examples
            statistics = tuple(self._weights.non_trainable[i].read_value() for i in self.statistics)
            forward = Forward(loss, statistics, tf.cast(count, tf.int64), self._report(), output.predictions)
            return forward, {i: g for i, g in enumerate(gradients) if g is not None}

        forward, gradients = self._call(run, weights, batch, seed)
        return forward._replace(objective=with_gradients(forward.objective, weights[0], gradients))

    def predict(self, weights: ModelWeights, x: Any, training: bool = False) -> Any:
        return self._call(lambda x: self._model.predict_on_batch(x, training=training), weights, x, (0, 0))

    def initial_metrics(self) -> MetricState:
        return structure.map_structure(np.copy, self._neutral)

    def metric_finalizers(self) -> OrderedDict[str, Any]:
        return self._model.metric_finalizers()

    def _call(self, fn: Callable[[Any], Any], weights: ModelWeights, argument: Any, seed: Any) -> Any:
        """Returns `fn(argument)` as if the variables held `weights`, and leaves them as they were."""

        def assign_then_call(values: list[tf.Tensor], seed: tf.Tensor, argument: Any) -> Any:
            for variable, value in zip(self._weights.flat, values, strict=True):
                variable.assign(value)
            for i, (variable, value) in enumerate(self._others):
                is_seed = is_seed_state(variable)
                variable.assign(tf.cast(seed + i * 2**20, variable.dtype) if is_seed else value)
            return fn(argument)

        values = [tf.stop_gradient(weight) for group in weights for weight in group]
        arguments = values, tf.cast(seed, tf.int64), structure.map_structure(tf.convert_to_tensor, argument)
        if tf.executing_eagerly():
            with self._restoring():
                return assign_then_call(*arguments)
        traced = tf.function(assign_then_call).get_concrete_function(*arguments)
        fresh = {
            id(v.handle): tf.raw_ops.VarHandleOp(dtype=v.dtype, shape=v.shape, shared_name=anonymous_name())
            for v in self._variables
        }
        captures = [fresh.get(id(captured), captured) for captured in traced.captured_inputs]
        return traced._call_flat(tf.nest.flatten(arguments), captures)

    def _metrics_after(self, batch: Any, times: int) -> MetricState:
        def run(batch: Any) -> MetricState:
            for _ in range(times):
                self._model.forward_pass(batch, training=False)
            return self._report()

        return self._call(run, self._weights, batch, (0, 0))

    def _report(self) -> MetricState:
        report = OrderedDict(self._model.report_local_unfinalized_metrics())
        return structure.map_structure(tf.convert_to_tensor, report)

    @contextlib.contextmanager
    def _restoring(self) -> Iterator[None]:
        with CALL_LOCK, contextlib.ExitStack() as restore:
            for variable in self._variables:
                restore.callback(variable.assign, variable.read_value())
            yield
