"""The command's models: built in, loaded and saved."""

import argparse
import json
import warnings
import zipfile
from pathlib import Path
from typing import Any

import keras
import numpy as np
from keras import layers

from tff_lite.cli import tasks
from tff_lite.cli.arguments import MODELS
from tff_lite.cli.tasks import Task
from tff_lite.program.files import replacing
from tff_lite.simulation import baselines, datasets

_MOST_NUMERIC_CLASSES = 20  # A table's label with more, such as an age, is taken for a quantity.
_PREPROCESSING = "preprocessing.json"


def load(arguments: argparse.Namespace) -> tuple[keras.Model | None, Any]:
    """The saved model that the arguments name, without its preprocessing, and the preprocessing to use."""
    stated = arguments.preprocessing and tasks.read_preprocessing(arguments.preprocessing)
    if arguments.command == "train" and arguments.model in (None, *MODELS):
        return None, stated
    path = Path(arguments.model)
    if not path.is_file():
        built_in = f" The built-in models are {', '.join(MODELS)}." * (arguments.command == "train")
        raise ValueError(f"There is no model file {arguments.model!r}.{built_in}")
    try:
        with zipfile.ZipFile(path) as archive:  # Also keeps out the older formats, which have no safe mode.
            carried = _PREPROCESSING in archive.namelist() and json.loads(archive.read(_PREPROCESSING))
        with warnings.catch_warnings(action="ignore"):  # About the optimizer's slots, which are not used.
            model = keras.saving.load_model(path)
    except Exception as error:  # Keras raises every kind.
        reason = str(error).strip().partition("\n")[0].partition(" Full object config")[0]
        raise ValueError(f"{path} is not a whole .keras file of standard layers: {reason:.300}") from None
    preprocessing = stated or (carried and datasets.TablePreprocessing.from_config(carried)) or None
    if any(layer.name == "table_preprocessing" for layer in model.layers):
        if preprocessing is None:
            raise ValueError(f"{path} does not record its label and classes. Give them with `preprocessing`.")
        model = model.layers[-1]
    if not getattr(model, "compiled", False):
        raise ValueError(f"{path} has no loss. Compile the model before you save it.")
    return model, preprocessing


def save(model: keras.Model, preprocessing: Any, path: Path) -> None:
    """A table's model takes raw columns. Its archive also describes them, in a file that Keras ignores."""
    compiled = model._compile_config.config
    if isinstance(metrics := compiled["metrics"], list):  # One of ours would make the file need tff_lite.
        standard = [metric for metric in metrics if not type(metric).__module__.startswith("tff_lite")]
        model.compile(**compiled | {"metrics": standard})
    if not model.optimizer.built:
        model.optimizer.build(model.trainable_variables)  # Or Keras warns of missing slots as it loads.
    with replacing(path) as partial:
        (preprocessing.attach(model) if preprocessing else model).save(partial)
        if preprocessing:
            with zipfile.ZipFile(partial, "a") as archive:
                archive.writestr(_PREPROCESSING, json.dumps(preprocessing.get_config(), indent=1))
    model.compile(**compiled)


def built_in(arguments: argparse.Namespace, task: Task, *, may_read_labels: bool) -> keras.Model:
    """A compiled model for the task. A regressor works on the label's z-score, and predicts the label."""
    name = tasks.setting(arguments, "model")
    if name is None and task.standard_model:
        return task.standard_model()
    if task.standard_model and not task.classes:
        raise ValueError(f"{arguments.data} needs its own model. Leave out `model`, or name a .keras file.")
    is_text = bool(task.classes) and isinstance(task.classes[0], str)
    if is_text and arguments.task == "regression":
        raise ValueError("Regression needs a label that holds numbers.")
    is_many = task.preprocessing and not is_text and len(task.classes or ()) > _MOST_NUMERIC_CLASSES
    kind = arguments.task or ("regression" if is_many else "classification" if task.classes else None)
    if kind == "classification" and task.classes:
        return _classifier(name, task, len(task.classes))
    if not may_read_labels:
        raise ValueError(
            "A private run cannot fit its model to the labels. State their classes, or give a saved `model`."
        )
    labels = np.concatenate([_labels(data) for data in (task.train, task.test) if data])
    if labels.size != len(labels) or labels.dtype.kind not in "biuf":
        raise ValueError("The built-in models predict one number or class. Give a saved `model`.")
    if kind == "classification" or (kind is None and labels.dtype.kind != "f"):
        if labels.dtype.kind == "f" or labels.min() < 0:
            raise ValueError(
                "Classes must be whole numbers from 0. In a table, list the label in `text` instead."
            )
        return _classifier(name, task, int(labels.max()) + 1)
    labels = _labels(task.train)
    mean, deviation = float(labels.mean(dtype=float)), float(labels.std(dtype=float)) or 1.0
    model = _network(name, task, layers.Dense(1), layers.Rescaling(deviation, mean))
    rate = tasks.setting(arguments, "learning_rate") / 2  # A squared error's gradient is twice the error.
    optimizer = keras.optimizers.SGD(rate, global_clipnorm=5.0)  # Many alike columns would make it diverge.
    model.compile(optimizer, "mse", loss_weights=deviation**-2, metrics=["mae"])
    return model


def _labels(data: Any) -> np.ndarray:
    return np.concatenate([data.arrays(client)[1] for client in data])


def _classifier(name: str, task: Task, classes: int) -> keras.Model:
    if classes < 2:
        raise ValueError("The label has only one value, so there is nothing to learn.")
    model = _network(name, task, layers.Dense(classes, "softmax"))
    model.compile("sgd", "sparse_categorical_crossentropy", metrics=["accuracy"])
    return model


def _network(name: str, task: Task, *head: keras.Layer) -> keras.Model:
    x = task.train.element_spec[0]
    shape = tuple(x.shape[task.train.is_batched :])
    stack = [layers.Rescaling(1 / 255)] if x.dtype == "uint8" else []
    if name in ("cnn", "resnet"):
        if len(shape) not in (2, 3):
            raise ValueError(
                f"The model {name} needs images, but an example has shape {shape}. Use mlp or linear."
            )
        image = (*shape, 1)[:3]
        classifier = getattr(baselines.models, name)(image, 2)
        stack += [layers.Reshape(image), keras.Model(classifier.inputs[0], classifier.layers[-2].output)]
    else:
        widths = [] if name == "linear" else [64] if len(shape) == 1 else [200, 200]
        stack += [layers.Flatten()] * (len(shape) != 1) + [layers.Dense(width, "relu") for width in widths]
    return keras.Sequential([keras.Input(shape), *stack, *head], name=name)
