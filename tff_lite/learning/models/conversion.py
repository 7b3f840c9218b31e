"""Turning whatever users pass as a model into a `Model`."""

from typing import Any

import keras

from tff_lite.learning.models.interface import Model


def as_model(model_or_fn: Any) -> Model:
    """Accepts a model from this package, or a function of no arguments that returns one."""
    model = model_or_fn
    if callable(model) and not hasattr(model, "fit"):
        model = model()
    if isinstance(model, Model):
        return model
    if isinstance(model, keras.Model) or hasattr(model, "fit"):
        raise TypeError(
            "A Keras model needs a loss and a description of its data. Wrap it: "
            "tff.learning.models.from_keras_model(model, loss, input_spec=data.element_spec)."
        )
    raise TypeError(
        "The model must come from `from_keras_model`, be a `FunctionalModel` or a `VariableModel`, or be "
        f"a function that returns one, but got {type(model).__name__}."
    )
