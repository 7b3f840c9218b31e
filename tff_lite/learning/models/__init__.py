"""Models for federated learning: Keras models, pure functions, and TFF's `VariableModel`."""

from tff_lite.learning.models.conversion import as_model
from tff_lite.learning.models.interface import Forward, Model, ModelWeights
from tff_lite.learning.models.keras_model import from_keras_model

__all__ = ["Forward", "Model", "ModelWeights", "as_model", "from_keras_model"]
