"""Computations as versioned protocol buffers. One is a program: load it only from a source that you trust."""

import os
import pathlib
from typing import Any

import tensorflow as tf
from google.protobuf.message import DecodeError

from tff_lite.frontend.computations import ConcreteComputation
from tff_lite.ir.serialization import read_node
from tff_lite.local.tracing import TensorFlowGraph
from tff_lite.types.schema import FormatError, seal, unseal


def serialize_computation(computation: ConcreteComputation) -> Any:
    if not isinstance(computation, ConcreteComputation):
        raise TypeError(f"Only a computation with known types can be serialized, but got {computation!r}.")
    return seal(computation.node.proto)


def deserialize_computation(sealed: Any) -> ConcreteComputation:
    """Takes what `serialize_computation` returned, or its bytes. Structs come back as `Struct`s."""
    proto = unseal(sealed, "Computation")
    try:
        return ConcreteComputation(read_node(proto, TensorFlowGraph.read))
    except FormatError:
        raise
    except (TypeError, ValueError, DecodeError, tf.errors.OpError) as error:
        raise FormatError(f"This computation cannot be loaded: {error}") from error


def save_computation(computation: ConcreteComputation, path: str | os.PathLike[str]) -> None:
    pathlib.Path(path).write_bytes(serialize_computation(computation).SerializeToString())


def load_computation(path: str | os.PathLike[str]) -> ConcreteComputation:
    try:
        return deserialize_computation(pathlib.Path(path).read_bytes())
    except FormatError as error:
        raise FormatError(f"{path}: {error}") from None
