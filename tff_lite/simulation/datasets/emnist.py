"""Federated EMNIST: NIST's handwritten characters, with a client for each writer (Caldas et al., 2018)."""

import collections

import numpy as np
import tensorflow as tf

from tff_lite.program.files import PathLike
from tff_lite.simulation.datasets import public
from tff_lite.simulation.datasets.client_data import ClientData

_SPEC = collections.OrderedDict(label=tf.TensorSpec((), tf.int32), pixels=tf.TensorSpec((28, 28), tf.float32))


def load_data(only_digits: bool = True, cache_dir: PathLike | None = None) -> tuple[ClientData, ClientData]:
    """Training and test examples of the same writers: 3,383 with 10 classes, or 3,400 with 62.

    An example has `label` and `pixels`, in which 1.0 is background. The download takes 171 MB, and 4.7 GB
    once unpacked.
    """
    return public.load("emnist_all", _SPEC, cache_dir, "digits_only_" if only_digits else "all_")


def get_synthetic() -> ClientData:
    """One client with ten generated examples of the same form, for tests."""
    pixels = np.ones((10, 28, 28), np.float32)
    for label in range(10):
        pixels[label, 4 + 2 * label : 6 + 2 * label, 4:24] = 0
    examples = collections.OrderedDict(label=np.arange(10, dtype=np.int32), pixels=pixels)
    return ClientData.from_arrays({"synthetic": examples})
