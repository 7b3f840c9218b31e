"""Refusing Keras models that cannot train federatedly, and data that does not fit a model."""

from collections.abc import Sequence
from typing import Any

import keras
import tensorflow as tf

from tff_lite.learning.metrics.binding import Binding


def check_model(model: Any) -> None:
    if not isinstance(model, keras.Model):
        if any(
            base.__module__.startswith(("tf_keras.", "tensorflow.python.keras."))
            for base in type(model).mro()
        ):
            raise TypeError(
                "`keras_model` is a Keras 2 model, which cannot run without its variables. Build it with "
                "Keras 3 (`import keras`, TF_USE_LEGACY_KERAS unset) and copy the weights with `set_weights`."
            )
        raise TypeError(f"`keras_model` must be a keras.Model, but got {type(model).__name__}.")
    for step in "train_step", "test_step":
        if overrides(model, step):
            raise ValueError(
                f"{type(model).__name__} overrides `{step}`, which federated algorithms replace with their "
                "own. Move the loss into `compute_loss` or `add_loss`, or write a `VariableModel`."
            )
    for layer in model._flatten_layers():
        if isinstance(layer, keras.layers.RNN) and layer.stateful:
            raise ValueError(
                f"The layer {layer.name!r} is stateful, so one client's sequences would run on into "
                "another's. Use stateful=False, with longer sequences or an `initial_state` input."
            )
    if any(variable.overwrite_with_gradient for variable in model.weights):
        raise ValueError("float8 training is not supported, since its scales cannot be averaged as updates.")


def check_state(graph: Any, binding: Binding, trainable: Sequence[keras.Variable]) -> None:
    """Checks that a batch, traced into `graph`, changed only state that we can carry."""
    if untracked := [variable.name for variable in graph._watched_variables]:
        raise ValueError(
            f"The model, loss or metrics use tf.Variables that Keras does not track: {untracked}. "
            "Create them with `add_weight`."
        )
    if written := [variable.path for variable in trainable if id(variable) in binding.assigned]:
        raise ValueError(
            f"The model assigns to its trainable weights {written}, as SpectralNormalization does, but only "
            "the optimizer may change them. Use a weight constraint instead."
        )
    for key, variable in binding.assigned.items():
        value = binding.state_mapping[key]
        if tf.is_symbolic_tensor(value) and value.graph is not graph:
            raise ValueError(
                f"{variable.path} is assigned inside a conditional, a loop or a tf.function. Compute the "
                "new value there, and assign it outside."
            )


def overrides(model: keras.Model, method: str) -> bool:
    return getattr(getattr(model, method), "__func__", None) is not getattr(keras.Model, method)


def check_inputs(model: keras.Model, x: Any) -> None:
    """Compares `x` with the declared inputs, if the model has any."""
    inputs = getattr(model, "inputs", None)
    if not inputs:
        return
    declared = getattr(model, "_inputs_struct", inputs)
    named = declared if isinstance(declared, dict) else {tensor.name: tensor for tensor in inputs}
    if isinstance(x, dict) and not any(map(keras.tree.is_nested, [*x.values(), *named.values()])):
        required = [name for name, tensor in named.items() if not _is_optional(tensor)]
        if not set(required) <= set(x):
            raise ValueError(f"The model's inputs are {required}, but the data's `x` has {list(x)}.")
        fields = [(f"x[{name!r}]", named[name], x[name]) for name in required]
    elif len(leaves := keras.tree.flatten(x)) != len(inputs):
        raise ValueError(f"The model has {len(inputs)} inputs, but the data's `x` has {len(leaves)}.")
    elif isinstance(x, dict):
        return  # Keras matches nested dictionaries by key, and reports a misfit itself.
    else:
        names = ["x"] if len(leaves) == 1 else [f"x[{i}]" for i in range(len(leaves))]
        fields = list(zip(names, inputs, leaves, strict=True))
    for name, expected, actual in fields:
        # A Sequential model that was built by calling it remembers that batch's size.
        _require_shape(name, (None, *expected.shape[1:]), actual, f"the input {expected.name!r}")


def check_labels(loss: keras.Loss, y: Any, predictions: Any, output: str) -> None:
    """Compares labels with what a built-in loss needs; left alone, many would broadcast silently."""
    fn: Any = getattr(loss, "fn", None)
    is_built_in = getattr(fn, "__module__", "").startswith("keras.")
    if not (is_built_in and tf.is_tensor(y) and tf.is_tensor(predictions)):
        return
    if fn in (keras.losses.ctc, keras.losses.circle):
        return
    expected = list(predictions.shape)
    remedy = ""
    if fn.__name__.startswith("sparse_"):
        del expected[loss._fn_kwargs.get("axis", -1)]
        remedy = " One-hot labels need a categorical loss, not a sparse one."
    elif fn.__name__.startswith("categorical_"):
        remedy = " Integer labels need a sparse loss."
    target = f"{fn.__name__} on the output {output!r} of shape {tuple(predictions.shape)}"
    _require_shape("y", tuple(expected), y, target, remedy)


def _is_optional(tensor: keras.KerasTensor) -> bool:
    return getattr(tensor._keras_history.operation, "optional", False)


def _require_shape(field: str, expected: tuple, actual: tf.Tensor, target: str, remedy: str = "") -> None:
    # Keras adds or drops one trailing axis of length 1 as needed.
    spellings = [expected, (*expected, 1), *([expected[:-1]] if expected[-1:] == (1,) else [])]
    if not any(actual.shape.is_compatible_with(shape) for shape in spellings):
        if actual.shape.is_compatible_with(expected[1:]) and field != "y":
            remedy = " Batch the data first."
        raise ValueError(
            f"The data's `{field}` has shape {tuple(actual.shape)}, but {target} expects {expected}.{remedy}"
        )
