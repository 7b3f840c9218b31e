"""Ready recipes for `EncodedSumFactory` and the encoded broadcast.

Each is a function from a tensor's `tf.TensorSpec` to a `tensor_encoding` encoder. It sends unchanged
a tensor of at most `threshold` entries, or one that is not floating-point. The same `seed` gives the
same run; rounds and clients still draw different numbers.
"""

from collections.abc import Callable
from typing import Any

import tensorflow as tf

from tff_lite.aggregators.checks import checked_integer, checked_number
from tff_lite.aggregators.encoding.library import tensor_encoding
from tff_lite.aggregators.encoding.stages import VALUES, Quantize, Rotate, Subsample, TopK

Recipe = Callable[[tf.TensorSpec], Any]


def uniform_quantization(bits: int = 8, *, threshold: int = 0, seed: int = 0) -> Recipe:
    """Unbiased rounding to 2**bits levels between each tensor's least and greatest entry."""
    return _chain([_quantize(bits, seed)], threshold)


def rotated_quantization(
    bits: int = 4, fraction: float = 1.0, *, threshold: int = 0, seed: int = 0
) -> Recipe:
    """Rotates, keeps a random `fraction` of the entries and quantizes, without bias (Konečný et al. 2016)."""
    subsample = [Subsample(fraction, seed)] if checked_number(fraction, "fraction", high=1) < 1 else []
    return _chain([Rotate(seed), *subsample, _quantize(bits, seed)], threshold)


def top_k(fraction: float = 0.01, bits: int | None = None, *, threshold: int = 0, seed: int = 0) -> Recipe:
    """The `fraction` of each tensor's entries with the largest magnitude, quantized if `bits` is given.

    It is biased: `EncodedSumFactory(..., error_feedback=True)` sends the rest in later rounds.
    """
    quantize = [] if bits is None else [_quantize(bits, seed)]
    return _chain([TopK(checked_number(fraction, "fraction", high=1)), *quantize], threshold)


def _quantize(bits: int, seed: int) -> Quantize:
    return Quantize(checked_integer(bits, "bits", 1, 16), seed)


def _chain(stages: list[Any], threshold: int) -> Recipe:
    checked_integer(threshold, "threshold", 0)
    composer = tensor_encoding.core.EncoderComposer(stages[-1])
    for stage in reversed(stages[:-1]):
        composer = composer.add_parent(stage, VALUES)

    def recipe(spec: tf.TensorSpec) -> Any:
        is_worthwhile = spec.dtype.is_floating and spec.shape.num_elements() > threshold
        return composer.make() if is_worthwhile else tensor_encoding.encoders.identity()

    return recipe
