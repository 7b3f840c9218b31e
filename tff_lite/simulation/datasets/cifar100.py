"""CIFAR-100 (Krizhevsky, 2009), in the clients of 100 images of Reddi et al. (2021)."""

import collections

import numpy as np
import tensorflow as tf

from tff_lite.program.files import PathLike
from tff_lite.simulation.datasets import public
from tff_lite.simulation.datasets.client_data import ClientData

_SPEC = collections.OrderedDict(
    coarse_label=tf.TensorSpec((), tf.int64),
    image=tf.TensorSpec((32, 32, 3), tf.uint8),
    label=tf.TensorSpec((), tf.int64),
)


def load_data(cache_dir: PathLike | None = None) -> tuple[ClientData, ClientData]:
    """500 training clients and 100 test clients. An example has `coarse_label`, `image` and `label`."""
    return public.load("cifar100", _SPEC, cache_dir)


def get_synthetic() -> ClientData:
    """One client with five random examples of the same form, for tests."""
    images, labels = np.random.default_rng(0).integers(256, size=(5, 32, 32, 3), dtype=np.uint8), np.arange(5)
    examples = collections.OrderedDict(coarse_label=labels, image=images, label=5 * labels)
    return ClientData.from_arrays({"synthetic": examples})
