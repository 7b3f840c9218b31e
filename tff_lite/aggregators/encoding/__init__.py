"""Compression, on the `tensor_encoding` API of tensorflow-model-optimization."""
