"""TFF's `VariableModel`: a model that keeps its weights and metrics in variables."""

import abc
from collections import OrderedDict
from collections.abc import Sequence
from typing import Any, NamedTuple

import tensorflow as tf

from tff_lite.learning.models.interface import Model, ModelWeights, fresh_seed
from tff_lite.missing_names import advising
from tff_lite.types import structure


class BatchOutput(NamedTuple):
    """What `forward_pass` returns. `loss` is the scalar to differentiate."""

    loss: Any = None
    predictions: Any = None
    num_examples: Any = None


@advising
class VariableModel(abc.ABC):
    """Subclass this to write a model with `tf.Variable`s. Each client works on its own copies.

    Create every variable in `__init__`, and keep metrics as sums that start at zero.
    """

    @property
    @abc.abstractmethod
    def trainable_variables(self) -> Sequence[Any]: ...

    @property
    @abc.abstractmethod
    def non_trainable_variables(self) -> Sequence[Any]:
        """Weights without gradients. Those that `forward_pass` assigns to are averaged over clients."""

    @property
    @abc.abstractmethod
    def local_variables(self) -> Sequence[Any]:
        """The variables behind the metrics."""

    @property
    @abc.abstractmethod
    def input_spec(self) -> Any:
        """The structure of one batch, with `tf.TensorSpec` leaves."""

    @abc.abstractmethod
    def forward_pass(self, batch_input: Any, training: bool = True) -> BatchOutput:
        """Runs a batch and updates the metrics, but not the trainable weights."""

    @abc.abstractmethod
    def predict_on_batch(self, x: Any, training: bool = True) -> Any: ...

    @abc.abstractmethod
    def report_local_unfinalized_metrics(self) -> OrderedDict[str, Any]:
        """The sums behind each metric, by name."""

    @abc.abstractmethod
    def metric_finalizers(self) -> OrderedDict[str, Any]:
        """For each metric, a function from its sums to its value."""

    def reset_metrics(self) -> None:
        for variable in self.local_variables:
            variable.assign(tf.zeros_like(variable))


class VariableView(VariableModel):
    """Presents a `Model` and variables for its weights as a `VariableModel`, for hand-written loops."""

    input_spec: Any = None

    def __init__(self, pure: Model, variables: ModelWeights) -> None:
        self.pure, self.variables, self.input_spec = pure, variables, pure.input_spec
        self._state = structure.map_structure(
            lambda x: tf.Variable(x, trainable=False), pure.initial_metrics()
        )

    @property
    def trainable_variables(self) -> Sequence[Any]:
        return tuple(map(tf_variable, self.variables.trainable))

    @property
    def non_trainable_variables(self) -> Sequence[Any]:
        return tuple(map(tf_variable, self.variables.non_trainable))

    @property
    def local_variables(self) -> Sequence[Any]:
        return structure.flatten(self._state)

    def forward_pass(self, batch_input: Any, training: bool = True) -> BatchOutput:
        forward = self.pure.forward(self._read(), batch_input, training=training, seed=fresh_seed())
        for index, value in zip(self.pure.statistics, forward.statistics, strict=True):
            self.variables.non_trainable[index].assign(value)
        self._assign_metrics(self.pure.update_metrics(self.report_local_unfinalized_metrics(), forward))
        return BatchOutput(forward.objective, forward.predictions, forward.num_examples)

    def predict_on_batch(self, x: Any, training: bool = True) -> Any:
        return self.pure.predict(self._read(), x, training=training)

    def report_local_unfinalized_metrics(self) -> OrderedDict[str, Any]:
        return structure.map_structure(tf.convert_to_tensor, self._state)

    def metric_finalizers(self) -> Any:
        return self.pure.metric_finalizers()

    def reset_metrics(self) -> None:
        self._assign_metrics(self.pure.initial_metrics())

    def _read(self) -> ModelWeights:
        return self.variables.map(tf.convert_to_tensor)

    def _assign_metrics(self, state: Any) -> None:
        for variable, value in zip(self.local_variables, structure.flatten(state), strict=True):
            variable.assign(value)


def view_of(model: Model) -> VariableView:
    """Gives a model variables of its own, which start at its initial weights."""
    trainable, non_trainable = model.initial_weights
    frozen = tuple(tf.Variable(weight, trainable=False) for weight in non_trainable)
    return VariableView(model, ModelWeights(tuple(map(tf.Variable, trainable)), frozen))


def tf_variable(variable: Any) -> tf.Variable:
    return variable if isinstance(variable, tf.Variable) else variable.value
