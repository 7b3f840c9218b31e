"""`evaluate`: a model's metrics, client by client."""

from typing import Any

import keras

from tff_lite.learning import algorithms
from tff_lite.simulation.fitting import inputs


def evaluate(
    model: keras.Model, data: Any, *, batch_size: int | None = None, state: Any = None
) -> algorithms.ClientMetrics:
    """Scores a compiled model on every client.

    Args:
        model: A compiled Keras model.
        data: A `ClientData`, `{client id: (x, y)}`, or central data as `(x, y)` or a `tf.data.Dataset`.
        batch_size: For data that is not batched yet.
        state: `history.state`, to use its weights and each client's local layers in place of the model's.

    Returns:
        A report with `pooled`, `unweighted` and `worst` figures, `clients`, and `to_dataframe()`.
    """
    batches = inputs.evaluation_batches(data, "data", batch_size)
    pure = inputs.federated_model(model, batches)
    return algorithms.build_evaluation_by_client(pure)(
        pure.initial_weights if state is None else state, batches
    )
