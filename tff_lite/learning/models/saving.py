"""Storing a model as graphs, which train and evaluate without the code that made it."""

import dataclasses
import functools
import itertools
import json
import os
import zipfile
from collections import OrderedDict
from collections.abc import Callable
from pathlib import Path
from typing import Any

import tensorflow as tf

from tff_lite import types
from tff_lite.ir import CompiledComputation
from tff_lite.ir.serialization import read_array, read_node, write_array, write_node
from tff_lite.learning.metrics.functional import extremes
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
from tff_lite.local.graph_sequences import from_user_value
from tff_lite.local.tracing import TensorFlowGraph, trace
from tff_lite.types import structure
from tff_lite.types.schema import new_message
from tff_lite.types.values import with_containers

_VERSION = 1
_FILE = "model.zip"


def save(model: Any, path: str | os.PathLike, input_type: Any = None) -> None:
    """Writes a model of any kind, with its weights, loss and metrics, to the folder `path`.

    `input_type` describes the argument of `predict_on_batch`, if batches have no `x`.
    """
    _Writer(as_model(model), input_type).write(path)


def load(path: str | os.PathLike) -> VariableModel:
    """Reads what `save` wrote. A saved model is a program, so load only those that you trust."""
    return view_of(_Loaded(path))


def save_functional_model(functional_model: FunctionalModel, path: str | os.PathLike) -> None:
    """Like `save`, and also keeps `loss` and the metric functions, for hand-written loops."""
    model = functional_model
    if not isinstance(model, FunctionalModel):
        raise TypeError(f"Expected a FunctionalModel, but got {type(model).__name__}. Use `save`.")
    writer = _Writer(as_model(model), None)
    _, y, sample_weight = batches.unpack(model.input_spec)
    weighting = () if sample_weight is None else (sample_weight,)
    predictions = writer.graphs["predict_False"].type_signature.result
    loss = writer.add("loss", model.loss, predictions, y, *weighting)
    state = writer.add("initialize", model.initialize_metrics_state)
    output = BatchOutput(loss, predictions, tf.TensorSpec((), tf.int32))
    writer.add("update", model.update_metrics_state, state, y, output, *weighting)
    writer.add("results", model.finalize_metrics, state)
    writer.write(path)


def load_functional_model(path: str | os.PathLike) -> FunctionalModel:
    """Reads what `save_functional_model` wrote. Load only models that you trust."""
    model = _Loaded(path)
    if "loss" not in model.graphs:
        raise ValueError(f"{path} was written by `save`, so read it with `load`.")
    loss, *metrics_fns = (
        functools.partial(model.call, name) for name in ("loss", "initialize", "update", "results")
    )
    return FunctionalView(model, loss, tuple(metrics_fns))


class _Writer:
    """Collects a model's methods as graphs."""

    def __init__(self, model: Model, input_type: Any) -> None:
        self._model = model
        self.graphs: dict[str, TensorFlowGraph] = {}
        weights, state = model.initial_weights, model.initial_metrics()
        x = batches.unpack(model.input_spec).x if input_type is None else batches.to_input_spec(input_type)
        for training in False, True:
            forward = functools.partial(self._forward, training)
            self.add(f"forward_{training}", forward, weights, model.input_spec, tf.TensorSpec([2], tf.int64))
            self.add(f"predict_{training}", functools.partial(model.predict, training=training), weights, x)
        self.add("constrain", model.constrain, weights.trainable)
        self.add("neutral", model.initial_metrics)
        self.add("merge", model.merge_metrics, state, state)
        self.add("finalize", model.finalize_metrics, state)

    def add(self, name: str, fn: Callable[..., Any], *examples: Any) -> types.Type:
        """Traces `fn` for arguments like `examples`, and returns the type of its result."""

        def call(arguments: Any) -> Any:
            return structure.map_structure(
                lambda x: () if x is None else tf.convert_to_tensor(x), fn(*arguments)
            )

        self.graphs[name] = trace(call, types.infer_type(examples), name)
        return self.graphs[name].type_signature.result

    def write(self, path: str | os.PathLike) -> None:
        finalizers = self._model.metric_finalizers()
        header = {
            "version": _VERSION,
            "paths": self._model.weight_paths,
            "statistics": self._model.statistics,
            "extremes": None if callable(finalizers) else extremes(finalizers),
            "graphs": list(self.graphs),
        }
        folder = Path(path)
        folder.mkdir(parents=True, exist_ok=True)
        # The rename spares an earlier model if writing fails.
        with zipfile.ZipFile(folder / f"{_FILE}.partial", "w") as archive:
            archive.writestr("header.json", json.dumps(header))
            for index, weight in enumerate(self._model.initial_weights.flat):
                archive.writestr(f"weights/{index}", write_array(weight))
            for name, graph in self.graphs.items():
                archive.writestr(name, write_node(CompiledComputation(graph)).SerializeToString())
        (folder / f"{_FILE}.partial").replace(folder / _FILE)

    def _forward(self, training: bool, weights: ModelWeights, batch: Any, seed: tf.Tensor) -> Any:
        with tf.GradientTape() as tape:
            tape.watch(weights.trainable)
            forward = self._model.forward(weights, batch, training=training, seed=seed)
        gradients = tape.gradient(forward.objective, weights.trainable) if training else ()
        return forward, {f"w{i}": gradient for i, gradient in enumerate(gradients) if gradient is not None}


class _Loaded(Model):
    def __init__(self, path: str | os.PathLike) -> None:
        try:
            self._read(Path(path) / _FILE)
        except (zipfile.BadZipFile, KeyError) as error:
            raise ValueError(f"The model in {path} is cut short or corrupt: {error}") from None

    def _read(self, file: Path) -> None:
        if not file.is_file():
            raise FileNotFoundError(f"{file.parent} is not a folder that tff.learning.models.save wrote.")
        with zipfile.ZipFile(file) as archive, tf.init_scope():
            header = json.loads(archive.read("header.json"))
            if header["version"] != _VERSION:
                raise ValueError(
                    f"{file} has format version {header['version']}; this release reads {_VERSION}."
                )
            protos = {
                name: new_message("Computation").FromString(archive.read(name)) for name in header["graphs"]
            }
            self.graphs: dict[str, Any] = {name: _read_graph(proto) for name, proto in protos.items()}
            self._paths = ModelWeights.from_tff_result(header["paths"])
            positions = itertools.count()
            self._weights = self._paths.map(lambda _: read_array(archive.read(f"weights/{next(positions)}")))
        self.statistics, self._extremes = tuple(header["statistics"]), header["extremes"]
        self.input_spec = batches.to_input_spec(self.graphs["forward_True"].type_signature.parameter[1])

    def call(self, name: str, *arguments: Any) -> Any:
        graph = self.graphs[name]
        given = [argument for argument in arguments if argument is not None]
        results = graph(from_user_value(given, graph.type_signature.parameter))
        for result, expected in zip(results, graph.type_signature.result.leaf_types, strict=True):
            result.set_shape(expected.shape)
        return types.unflatten_as(with_containers(graph.type_signature.result), results)

    @property
    def weight_paths(self) -> ModelWeights:
        return self._paths

    def forward(self, weights: ModelWeights, batch: Any, *, training: bool, seed: tf.Tensor) -> Forward:
        constants = ModelWeights.from_tff_result(weights).map(tf.stop_gradient)
        fields, gradients = self.call(f"forward_{training}", constants, batch, seed)
        forward, by_position = Forward(**fields), {int(key[1:]): g for key, g in dict(gradients).items()}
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
        if self._extremes is None:
            return lambda state: OrderedDict(self.call("finalize", state))
        return OrderedDict(
            (name, _Finalizer(self, name, name not in self._extremes)) for name in self.initial_metrics()
        )


@dataclasses.dataclass
class _Finalizer:
    model: _Loaded
    name: str
    adds: bool

    def __call__(self, state: Any) -> Any:
        return self.model.call("finalize", self.model.initial_metrics() | {self.name: state})[self.name]


def _read_graph(proto: Any) -> Any:
    node: Any = read_node(proto, TensorFlowGraph.read)
    return node.graph
