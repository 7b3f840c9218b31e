"""Tasks on federated EMNIST. `use_synthetic_data` swaps in a tiny stand-in that needs no download."""

import enum
from typing import Any

import keras
import tensorflow as tf

from tff_lite.program.files import PathLike
from tff_lite.simulation.baselines import models
from tff_lite.simulation.baselines.tasks import BaselineTask, ClientSpec, Preprocessing, build_task
from tff_lite.simulation.datasets import emnist


class CharacterRecognitionModel(enum.Enum):
    CNN_DROPOUT = "cnn_dropout"
    CNN = "cnn"
    TWO_LAYER_DNN = "2nn"


_MODELS = {"cnn_dropout": models.cnn_with_dropout, "cnn": models.cnn, "2nn": models.two_layer_network}


def create_character_recognition_task(
    train_client_spec: ClientSpec,
    eval_client_spec: ClientSpec | None = None,
    model_id: str | CharacterRecognitionModel = "cnn_dropout",
    only_digits: bool = False,
    cache_dir: PathLike | None = None,
    use_synthetic_data: bool = False,
) -> BaselineTask:
    """Classifies 28x28 images into 62 classes, or 10. `model_id` is "cnn_dropout", "cnn" or "2nn"."""
    build = _MODELS[CharacterRecognitionModel(model_id).value]
    return build_task(
        _load(only_digits, cache_dir, use_synthetic_data),
        Preprocessing(train_client_spec, _images_and_labels),
        eval_client_spec,
        model=lambda: build((28, 28, 1), 10 if only_digits else 62),
        loss=keras.losses.SparseCategoricalCrossentropy(),
        metric=keras.metrics.SparseCategoricalAccuracy,
        learning_rate=0.1,
    )


def create_autoencoder_task(
    train_client_spec: ClientSpec,
    eval_client_spec: ClientSpec | None = None,
    only_digits: bool = False,
    cache_dir: PathLike | None = None,
    use_synthetic_data: bool = False,
) -> BaselineTask:
    """Reconstructs the inverted, flattened images through 30 units."""
    return build_task(
        _load(only_digits, cache_dir, use_synthetic_data),
        Preprocessing(train_client_spec, _ink_twice),
        eval_client_spec,
        model=models.autoencoder,
        loss=keras.losses.MeanSquaredError(),
        metric=keras.metrics.MeanAbsoluteError,
        learning_rate=10.0,
    )


def _load(only_digits: bool, cache_dir: PathLike | None, use_synthetic_data: bool) -> Any:
    return (emnist.get_synthetic(),) * 2 if use_synthetic_data else emnist.load_data(only_digits, cache_dir)


def _images_and_labels(examples: Any) -> tuple[Any, Any]:
    return examples["pixels"][..., None], examples["label"]


def _ink_twice(examples: Any) -> tuple[Any, Any]:
    ink = 1 - tf.reshape(examples["pixels"], (-1, 784))
    return ink, ink
