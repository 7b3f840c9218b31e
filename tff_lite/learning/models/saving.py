"""Storing a model as a SavedModel, which trains and evaluates without the code that made it."""

import functools
import json
import os
from collections import OrderedDict
from collections.abc import Callable
from pathlib import Path
from typing import Any

import tensorflow as tf

from tff_lite import types
from tff_lite.learning.models import batches
from tff_lite.learning.models.conversion import as_model
from tff_lite.learning.models.functional import FunctionalModel, FunctionalView
from tff_lite.learning.models.interface import (
    Forward,
    MetricState,
    Model,
    ModelWeights,
    to_numpy,
    with_gradients,
)
from tff_lite.learning.models.variable_model import BatchOutput, VariableModel, view_of
from tff_lite.types import structure
from tff_lite.types.values import with_containers

_VERSION = 1


def save(model: Any, path: str | os.PathLike, input_type: Any = None) -> None:
    """Writes a model of any kind, with its weights, loss and metrics, to the folder `path`.

    `input_type` describes the argument of `predict_on_batch`, if batches have no `x`.
    """
    _Writer(as_model(model), input_type).write(path)


def load(path: str | os.PathLike) -> VariableModel:
    """Reads what `save` wrote. A SavedModel is a program, so load only those that you trust."""
    return view_of(_Loaded(path))


def save_functional_model(functional_model: FunctionalModel, path: str | os.PathLike) -> None:
    """Like `save`, and also keeps `loss` and the metric functions, for hand-written loops."""
    model = functional_model
    if not isinstance(model, FunctionalModel):
        raise TypeError(f"Expected a FunctionalModel, but got {type(model).__name__}. Use `save`.")
    writer = _Writer(as_model(model), None)
    _, y, sample_weight = batches.unpack(model.input_spec)
    weighting = () if sample_weight is None else (sample_weight,)
    predictions = writer.signatures["predict_False"].result
    loss = writer.add("loss", model.loss, predictions, y, *weighting)
    state = writer.add("initialize", model.initialize_metrics_state)
    output = BatchOutput(loss, predictions, tf.TensorSpec((), tf.int32))
    writer.add("update", model.update_metrics_state, state, y, output, *weighting)
    writer.add("results", model.finalize_metrics, state)
    writer.write(path)


def load_functional_model(path: str | os.PathLike) -> FunctionalModel:
    """Reads what `save_functional_model` wrote. Load only models that you trust."""
    model = _Loaded(path)
    if "loss" not in model.signatures:
        raise ValueError(f"{path} was written by `save`, so read it with `load`.")
    loss, *metrics_fns = (
        functools.partial(model.call, name) for name in ("loss", "initialize", "update", "results")
    )
    return FunctionalView(model, loss, tuple(metrics_fns))


class _Writer:
    """Collects functions of flat lists, and the types that give their arguments and results shape."""

    def __init__(self, model: Model, input_type: Any) -> None:
        self._model, self._module = model, tf.Module()
        self.signatures: dict[str, types.FunctionType] = {}
        weights, state = model.initial_weights, model.initial_metrics()
        self._module.weights = [tf.Variable(weight) for weight in weights.flat]
        self._module.tables = model.lookup_tables()
        for training in False, True:
            forward = functools.partial(self._forward, training)
            self.add(f"forward_{training}", forward, weights, model.input_spec, tf.TensorSpec([2], tf.int64))
            x = (
                batches.unpack(model.input_spec).x
                if input_type is None
                else batches.to_input_spec(input_type)
            )
            self.add(f"predict_{training}", functools.partial(model.predict, training=training), weights, x)
        self.add("constrain", model.constrain, weights.trainable)
        self.add("neutral", model.initial_metrics)
        self.add("merge", model.merge_metrics, state, state)
        self.add("finalize", model.finalize_metrics, state)

    def add(self, name: str, fn: Callable[..., Any], *examples: Any) -> types.Type:
        """Traces `fn` for arguments like `examples`, and returns the type of its result."""
        parameter = with_containers(types.infer_type(examples))

        def flat_fn(*leaves: tf.Tensor) -> list[tf.Tensor]:
            result = fn(*types.unflatten_as(parameter, leaves))
            result = structure.map_structure(lambda x: () if x is None else tf.convert_to_tensor(x), result)
            self.signatures[name] = types.FunctionType(parameter, types.infer_type(result))
            return types.leaves_of(result, self.signatures[name].result)

        specs = types.leaves_of(types.type_to_tf_tensor_specs(parameter), parameter)
        function = tf.function(flat_fn, input_signature=specs, autograph=False)
        function.get_concrete_function()
        setattr(self._module, name, function)
        return self.signatures[name].result

    def write(self, path: str | os.PathLike) -> None:
        header = {
            "version": _VERSION,
            "paths": self._model.weight_paths,
            "statistics": self._model.statistics,
            "finalizes_by_name": not callable(self._model.metric_finalizers()),
            "types": {
                k: types.serialize_type(v).SerializeToString().hex() for k, v in self.signatures.items()
            },
        }
        self._module.header = tf.Variable(json.dumps(header))
        options = tf.saved_model.SaveOptions(experimental_custom_gradients=False)
        tf.saved_model.save(self._module, os.fspath(path), signatures={}, options=options)

    def _forward(self, training: bool, weights: ModelWeights, batch: Any, seed: tf.Tensor) -> Any:
        with tf.GradientTape() as tape:
            tape.watch(weights.trainable)
            forward = self._model.forward(weights, batch, training=training, seed=seed)
        gradients = tape.gradient(forward.objective, weights.trainable) if training else ()
        return forward, {str(i): gradient for i, gradient in enumerate(gradients) if gradient is not None}


class _Loaded(Model):
    def __init__(self, path: str | os.PathLike) -> None:
        if not (Path(path) / "saved_model.pb").is_file():
            raise FileNotFoundError(f"{path} is not a folder that tff.learning.models.save wrote.")
        with tf.init_scope():
            self._module = tf.saved_model.load(os.fspath(path))
            header = json.loads(self._module.header.numpy()) if hasattr(self._module, "header") else {}
        if header.get("version") != _VERSION:
            raise ValueError(
                f"{path} has model format {header.get('version')}, but this release reads {_VERSION}."
            )
        self.signatures = {k: types.deserialize_type(bytes.fromhex(v)) for k, v in header["types"].items()}
        self._paths = ModelWeights.from_tff_result(header["paths"])
        weights, split = tuple(map(to_numpy, self._module.weights)), len(self._paths.trainable)
        self._weights = ModelWeights(weights[:split], weights[split:])
        self.statistics, self._finalizes_by_name = tuple(header["statistics"]), header["finalizes_by_name"]
        self.input_spec = batches.to_input_spec(self.signatures["forward_True"].parameter[1])

    def call(self, name: str, *arguments: Any) -> Any:
        signature = self.signatures[name]
        leaves = types.leaves_of([item for item in arguments if item is not None], signature.parameter)
        return types.unflatten_as(with_containers(signature.result), getattr(self._module, name)(*leaves))

    @property
    def weight_paths(self) -> ModelWeights:
        return self._paths

    def lookup_tables(self) -> list[Any]:
        return list(self._module.tables)

    def forward(self, weights: ModelWeights, batch: Any, *, training: bool, seed: tf.Tensor) -> Forward:
        constants = ModelWeights.from_tff_result(weights).map(tf.stop_gradient)
        fields, gradients = self.call(f"forward_{training}", constants, batch, seed)
        forward, by_position = Forward(**fields), {int(i): g for i, g in dict(gradients).items()}
        objective = with_gradients(forward.objective, weights[0], by_position)
        return forward._replace(objective=objective, metrics=OrderedDict(forward.metrics))

    def predict(self, weights: ModelWeights, x: Any, training: bool = False) -> Any:
        return self.call(f"predict_{training}", weights, x)

    def constrain(self, trainable: tuple[tf.Tensor, ...]) -> tuple[tf.Tensor, ...]:
        return self.call("constrain", trainable)

    def initial_metrics(self) -> MetricState:
        with tf.__internal__.eager_context.eager_mode():
            return OrderedDict(structure.map_structure(to_numpy, self.call("neutral")))

    def merge_metrics(self, a: MetricState, b: MetricState) -> MetricState:
        return OrderedDict(self.call("merge", a, b))

    def metric_finalizers(self) -> Any:
        def finalize_one(name: str, state: Any) -> Any:
            return self.call("finalize", self.initial_metrics() | {name: state})[name]

        if self._finalizes_by_name:
            return OrderedDict(
                (name, functools.partial(finalize_one, name)) for name in self.initial_metrics()
            )
        return lambda state: OrderedDict(self.call("finalize", state))
