"""Matching encoders with the tensors of a value."""

from typing import Any

import tensorflow as tf

from tff_lite.aggregators.encoding.library import tensor_encoding
from tff_lite.aggregators.encoding.stages import encoding_for
from tff_lite.aggregators.tensors import specs_of
from tff_lite.types import MismatchError, TensorType, Type, leaves_of, to_type
from tff_lite.types.containers import fields_of

_core = tensor_encoding.core


def gather_encoders(encoders: Any, value_type: Type) -> list[Any]:
    return _bind(encoders, value_type, _core.GatherEncoder, tensor_encoding.encoders.as_gather_encoder)


def simple_encoders(encoders: Any, value_type: Type) -> list[Any]:
    return _bind(encoders, value_type, _core.SimpleEncoder, tensor_encoding.encoders.as_simple_encoder)


def _bind(encoders: Any, value_type: Type, kind: type, convert: Any) -> list[Any]:
    """Returns a `kind` for each tensor, from a function of its spec, one encoder, or a structure of them."""
    specs = specs_of(value_type)
    if callable(encoders):
        chosen = [encoders(spec) for spec in specs]
    elif fields_of(encoders) is not None:
        try:
            if isinstance(value_type, TensorType):
                raise MismatchError(value_type, encoders)
            chosen = leaves_of(encoders, value_type)
        except MismatchError:
            raise TypeError(
                f"The encoders must have the structure of {value_type}, but got {encoders}."
            ) from None
    elif isinstance(encoders, kind) and not isinstance(value_type, TensorType):
        raise ValueError(
            f"One {kind.__name__} fits one tensor, but the value is {value_type}. Give a structure of "
            "encoders, or a function that makes one from a tf.TensorSpec."
        )
    else:
        chosen = [encoders] * len(specs)

    def bound(index: int, encoder: Any, spec: tf.TensorSpec) -> Any:
        if isinstance(encoder, _core.Encoder):
            with encoding_for("server", index):  # A SimpleEncoder is traced here, once and for all.
                encoder = convert(encoder, spec)
        if not isinstance(encoder, kind):
            raise TypeError(f"Expected a tensor_encoding Encoder or {kind.__name__}, but got {encoder!r}.")
        if not (fitted := encoder.input_tensorspec).is_compatible_with(spec):  # type: ignore[attr-defined]
            raise TypeError(f"An encoder for {to_type(fitted)} does not fit {to_type(spec)} in {value_type}.")
        return encoder

    return list(map(bound, range(len(specs)), chosen, specs))
