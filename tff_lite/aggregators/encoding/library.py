"""The one place that imports `tensor_encoding` from tensorflow-model-optimization."""

import importlib
import importlib.util
import sys
from typing import Any

_PACKAGE = "tensorflow_model_optimization"


def _import_alone() -> Any:
    """Imports the sub-package without running the top-level `__init__`.

    That one spends a second on Keras 2, and sets TF_USE_LEGACY_KERAS, which would turn the user's
    `tf.keras` into Keras 2. `tensor_encoding` needs none of it, and a later full import still works.
    """
    name = f"{_PACKAGE}.python.core.internal.tensor_encoding"
    if _PACKAGE in sys.modules or (spec := importlib.util.find_spec(_PACKAGE)) is None:
        return importlib.import_module(name)
    sys.modules[_PACKAGE] = importlib.util.module_from_spec(spec)
    try:
        return importlib.import_module(name)
    finally:
        del sys.modules[_PACKAGE]


tensor_encoding = _import_alone()
