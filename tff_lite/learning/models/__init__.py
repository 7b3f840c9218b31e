"""Models for federated learning: Keras models, pure functions, and TFF's `VariableModel`."""

from tff_lite.learning.models.conversion import as_model, model_from_functional, weights_type_from_model
from tff_lite.learning.models.functional import FunctionalModel, functional_model_from_keras
from tff_lite.learning.models.interface import Forward, Model, ModelWeights
from tff_lite.learning.models.keras_model import from_keras_model
from tff_lite.learning.models.saving import load, load_functional_model, save, save_functional_model
from tff_lite.learning.models.variable_model import BatchOutput, VariableModel
from tff_lite.missing_names import advise_in_module

__all__ = [
    "BatchOutput",
    "Forward",
    "FunctionalModel",
    "Model",
    "ModelWeights",
    "VariableModel",
    "as_model",
    "from_keras_model",
    "functional_model_from_keras",
    "load",
    "load_functional_model",
    "model_from_functional",
    "save",
    "save_functional_model",
    "weights_type_from_model",
]

advise_in_module(__name__)
