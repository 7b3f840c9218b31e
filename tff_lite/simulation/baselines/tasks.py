"""What every baseline task is made of."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from tff_lite.simulation.datasets.client_data import ClientData, whole_number
from tff_lite.simulation.datasets.pipeline import describe

PreprocessFn = Callable[[tf.data.Dataset], tf.data.Dataset]

_EXAMPLES_AT_A_TIME = 1024


@dataclasses.dataclass(frozen=True)
class ClientSpec:
    """How a client goes through its data.

    Attributes:
        num_epochs: The number of passes.
        batch_size: The number of examples in a step.
        max_elements: Stops after this many examples, over all passes.
        shuffle_buffer_size: 1 for no shuffling. By default a client is shuffled whole.
    """

    num_epochs: int
    batch_size: int
    max_elements: int | None = None
    shuffle_buffer_size: int | None = None

    def __post_init__(self) -> None:
        for name, value in vars(self).items():
            if value is not None or name in ("num_epochs", "batch_size"):
                whole_number(name, value, 1)


@dataclasses.dataclass(frozen=True)
class Preprocessing:
    """Prepares a `tf.data.Dataset`, or a whole `ClientData`, whose clients then stay arrays.

    `convert` takes many examples at once. `distort` takes one converted example, anew in each epoch.
    """

    spec: ClientSpec
    convert: Callable[[Any], Any]
    distort: Callable[..., Any] | None = None

    def __call__(self, data: Any) -> Any:
        if isinstance(data, ClientData):
            data = data.map_arrays(self.convert)
        else:
            data = data.batch(_EXAMPLES_AT_A_TIME).map(self.convert).unbatch()
        if self.spec.shuffle_buffer_size != 1:
            whole = None if isinstance(data, ClientData) else tf.data.UNKNOWN_CARDINALITY
            data = data.shuffle(self.spec.shuffle_buffer_size or whole)
        data = data.repeat(self.spec.num_epochs).take(self.spec.max_elements or -1)
        if self.distort is not None:
            data = data.preprocess(self._distort) if isinstance(data, ClientData) else self._distort(data)
        return data.batch(self.spec.batch_size)

    def _distort(self, dataset: tf.data.Dataset) -> tf.data.Dataset:
        return dataset.map(self.distort)


@dataclasses.dataclass(frozen=True)
class BaselineTaskDatasets:
    """Raw data with its preprocessing, as in TFF. `train` and `test` are ready for training."""

    train_data: ClientData
    test_data: ClientData | tf.data.Dataset
    validation_data: ClientData | tf.data.Dataset | None = None
    train_preprocess_fn: PreprocessFn | None = None
    eval_preprocess_fn: PreprocessFn | None = None

    @functools.cached_property
    def train(self) -> ClientData:
        return _preprocessed(self.train_data, self.train_preprocess_fn)

    @functools.cached_property
    def test(self) -> ClientData | tf.data.Dataset:
        return _preprocessed(self.test_data, self.eval_preprocess_fn)

    @property
    def element_type_structure(self) -> Any:
        return self.train.element_spec

    def sample_train_clients(
        self, num_clients: int, replace: bool = False, random_seed: int | None = None
    ) -> list[tf.data.Dataset]:
        chosen = np.random.default_rng(random_seed).choice(len(self.train), num_clients, replace)
        return [self.train.create_tf_dataset_for_client(self.train.client_ids[index]) for index in chosen]

    def get_centralized_test_data(self) -> tf.data.Dataset:
        data = self.test_data
        data = data.create_tf_dataset_from_all_clients(seed=0) if isinstance(data, ClientData) else data
        return _preprocessed(data, self.eval_preprocess_fn)

    def summary(self, print_fn: Callable[[str], Any] = print) -> None:
        splits = {"Train": self.train_data, "Test": self.test_data, "Validation": self.validation_data}
        for name, data in splits.items():
            if data is not None:
                print_fn(f"{name}: {f'{len(data):,} clients' if isinstance(data, ClientData) else 'central'}")
        print_fn(f"Batches: {describe(self.element_type_structure)}")


@dataclasses.dataclass(frozen=True)
class BaselineTask:
    """A task.

    Attributes:
        datasets: Its data.
        model_fn: Builds the model for the `build_*` algorithms.
        keras_model_fn: Builds the Keras model, compiled with its loss, metrics and SGD, for `fit`.
    """

    datasets: BaselineTaskDatasets
    model_fn: Callable[[], Any]
    keras_model_fn: Callable[[], keras.Model] | None = None


def build_task(
    data: tuple[ClientData, ClientData],
    train: Preprocessing,
    eval_spec: ClientSpec | None,
    *,
    model: Callable[[], keras.Model],
    loss: keras.losses.Loss,
    metric: Callable[[], keras.metrics.Metric],
    learning_rate: float,
    eval_convert: Callable[[Any], Any] | None = None,
) -> BaselineTask:
    evaluation = Preprocessing(
        eval_spec or ClientSpec(1, 64, shuffle_buffer_size=1), eval_convert or train.convert
    )
    datasets = BaselineTaskDatasets(*data, None, train, evaluation)

    def model_fn() -> Any:
        from tff_lite.learning.models import from_keras_model

        return from_keras_model(model(), loss, datasets.element_type_structure, metrics=[metric()])

    def keras_model_fn() -> keras.Model:
        built = model()
        built.compile(keras.optimizers.SGD(learning_rate), loss, metrics=[metric()])
        return built

    return BaselineTask(datasets, model_fn, keras_model_fn)


def _preprocessed(data: Any, fn: PreprocessFn | None) -> Any:
    if fn is None:
        return data
    return (
        data.preprocess(fn)
        if isinstance(data, ClientData) and not isinstance(fn, Preprocessing)
        else fn(data)
    )
