"""Image classification on federated CIFAR-100."""

import enum
import functools
from typing import Any

import keras
import tensorflow as tf

from tff_lite.program.files import PathLike
from tff_lite.simulation.baselines import models
from tff_lite.simulation.baselines.tasks import BaselineTask, ClientSpec, Preprocessing, build_task
from tff_lite.simulation.datasets import cifar100

DEFAULT_CROP_HEIGHT = DEFAULT_CROP_WIDTH = 24


class ResnetModel(enum.Enum):
    RESNET18 = "resnet18"
    RESNET34 = "resnet34"
    RESNET50 = "resnet50"
    RESNET101 = "resnet101"
    RESNET152 = "resnet152"


def create_image_classification_task(
    train_client_spec: ClientSpec,
    eval_client_spec: ClientSpec | None = None,
    model_id: str | ResnetModel = "resnet18",
    crop_height: int = DEFAULT_CROP_HEIGHT,
    crop_width: int = DEFAULT_CROP_WIDTH,
    distort_train_images: bool = False,
    cache_dir: PathLike | None = None,
    use_synthetic_data: bool = False,
) -> BaselineTask:
    """A ResNet on central crops, each standardized.

    `distort_train_images` crops and flips training images at random instead, differently in every run.
    """
    depth = int(ResnetModel(model_id).value.removeprefix("resnet"))
    if not (0 < crop_height <= 32 and 0 < crop_width <= 32):
        raise ValueError(f"A crop must fit into 32x32 pixels, but is {crop_height}x{crop_width}.")
    shape = crop_height, crop_width, 3
    central = functools.partial(_central_crops, shape)
    train = Preprocessing(train_client_spec, central)
    if distort_train_images:
        train = Preprocessing(train_client_spec, _images_and_labels, functools.partial(_random_crop, shape))
    stand_in = cifar100.get_synthetic()
    return build_task(
        (stand_in, stand_in) if use_synthetic_data else cifar100.load_data(cache_dir),
        train,
        eval_client_spec,
        eval_convert=central,
        model=lambda: models.resnet(shape, 100, depth),
        loss=keras.losses.SparseCategoricalCrossentropy(),
        metric=keras.metrics.SparseCategoricalAccuracy,
        learning_rate=0.1,
    )


def _images_and_labels(examples: Any) -> tuple[Any, Any]:
    return examples["image"], examples["label"]


def _central_crops(shape: tuple[int, int, int], examples: Any) -> tuple[tf.Tensor, Any]:
    top, left = (32 - shape[0]) // 2, (32 - shape[1]) // 2
    crops = examples["image"][:, top : top + shape[0], left : left + shape[1]]
    return tf.image.per_image_standardization(crops), examples["label"]


def _random_crop(shape: tuple[int, int, int], image: tf.Tensor, label: tf.Tensor) -> tuple[tf.Tensor, Any]:
    crop = tf.image.random_flip_left_right(tf.image.random_crop(image, shape))
    return tf.image.per_image_standardization(crop), label
