"""Turning what users pass to `fit` and `evaluate` into batched clients and a model for them."""

from collections.abc import Mapping
from typing import Any

import keras
import tensorflow as tf

from tff_lite.aggregators.checks import checked_integer
from tff_lite.learning.models import Model, from_keras_model
from tff_lite.simulation.datasets.client_data import ClientData

BATCH_SIZE = 32
_EVALUATION_BATCH_SIZE = 256


def as_client_data(data: Any, argument: str, *, central: bool = False) -> ClientData:
    """If `central` data is allowed, a tuple of arrays or a dataset counts as the one client "all"."""
    if isinstance(data, ClientData):
        return data
    if central and (type(data) is tuple or isinstance(data, tf.data.Dataset)):
        data = {"all": data}
    if not isinstance(data, Mapping):
        raise TypeError(
            f"`{argument}` must be a ClientData or {{client id: (x, y)}}, but is a {type(data).__name__}. "
            "tff.simulation.datasets has loaders for tables, and partitioners for central data."
        )
    if any(isinstance(client, tf.data.Dataset) for client in data.values()):
        return ClientData.from_function(data, dict(data).__getitem__)
    return ClientData.from_arrays(data)


def training_batches(data: ClientData, batch_size: int | None, local_epochs: int | None) -> ClientData:
    if data.is_batched:
        _refuse_steps(batch_size=batch_size, local_epochs=local_epochs)
        return data
    epochs = 1 if local_epochs is None else checked_integer(local_epochs, "local_epochs", 1)
    epoch = data.shuffle().batch(BATCH_SIZE if batch_size is None else batch_size)
    return epoch if epochs == 1 else epoch.repeat(epochs)  # As in Keras, no batch spans two epochs.


def evaluation_batches(data: Any, argument: str, batch_size: int | None = None) -> ClientData:
    clients = as_client_data(data, argument, central=True)
    if clients.is_batched:
        _refuse_steps(batch_size=batch_size)
    else:
        clients = clients.batch(_EVALUATION_BATCH_SIZE if batch_size is None else batch_size)
    return clients.for_round(0)


def _refuse_steps(**given: int | None) -> None:
    for name, value in given.items():
        if value is not None:
            raise ValueError(
                f"The data is already batched, so `{name}` cannot apply. Leave out one or the other."
            )


def federated_model(
    model: Any, batches: ClientData, class_weight: Mapping[int, float] | None = None
) -> Model:
    if isinstance(model, keras.Model) and not model.compiled:
        raise ValueError("The model has no loss. Call `model.compile(optimizer, loss, metrics=...)` first.")
    return from_keras_model(model, input_spec=batches.element_spec, class_weight=class_weight)
