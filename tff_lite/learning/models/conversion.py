"""Turning whatever users pass as a model into a `Model`."""

from typing import Any

import tensorflow as tf

from tff_lite.learning.metrics.functional import create_functional_metric_fns
from tff_lite.learning.models.functional import FunctionalModel, FunctionalView
from tff_lite.learning.models.interface import Model, ModelWeights
from tff_lite.learning.models.variable_adapter import VariableAdapter
from tff_lite.learning.models.variable_model import VariableModel, VariableView, view_of
from tff_lite.types import Type, infer_type


def as_model(model_or_fn: Any) -> Model:
    """Accepts a model from this package, or a function of no arguments that returns one."""
    model = model_or_fn
    if callable(model) and not hasattr(model, "fit"):
        with tf.init_scope():
            model = model()
    if isinstance(model, FunctionalView):
        return model.pure.starting_from(model.initial_weights)
    if isinstance(model, Model):
        return model
    if isinstance(model, VariableView):
        return model.pure.starting_from(ModelWeights.from_model(model))
    if isinstance(model, VariableModel):
        return VariableAdapter(model)
    if hasattr(model, "fit"):
        raise TypeError(
            "A Keras model needs a loss and a description of its data. Wrap it: "
            "tff.learning.models.from_keras_model(model, loss, input_spec=data.element_spec)."
        )
    raise TypeError(
        "The model must come from `from_keras_model`, be a `FunctionalModel` or a `VariableModel`, or be "
        f"a function that returns one, but got {type(model).__name__}."
    )


def weights_type_from_model(model_or_fn: Any) -> Type:
    """The type of a model's `ModelWeights`."""
    return infer_type(as_model(model_or_fn).initial_weights)


def model_from_functional(
    functional_model: FunctionalModel, metric_constructors: Any = None
) -> VariableModel:
    """Gives a `FunctionalModel` variables. Keras metrics in `metric_constructors` replace its own."""
    model = functional_model
    if metric_constructors is not None:
        if isinstance(model, FunctionalView):
            raise ValueError(
                "New metrics would cost a Keras or loaded model its statistics and regularisers. "
                "Give them to `functional_model_from_keras` instead."
            )
        model = FunctionalModel(
            initial_weights=model.initial_weights,
            predict_on_batch_fn=model.predict_on_batch,
            loss_fn=model.loss,
            metrics_fns=create_functional_metric_fns(metric_constructors),
            input_spec=model.input_spec,
        )
    return view_of(as_model(model))
