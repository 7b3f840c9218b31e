"""Compression, on the `tensor_encoding` API of tensorflow-model-optimization."""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach(__name__, submodules=["encoders"])
