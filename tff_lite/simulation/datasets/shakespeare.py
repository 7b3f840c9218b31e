"""Shakespeare's plays, with a client for each speaking role (McMahan et al., 2017)."""

import collections

import tensorflow as tf

from tff_lite.program.files import PathLike
from tff_lite.simulation.datasets import public
from tff_lite.simulation.datasets.client_data import ClientData


def load_data(cache_dir: PathLike | None = None) -> tuple[ClientData, ClientData]:
    """Training and test examples of 715 roles. An example has one string, `snippets`."""
    return public.load(
        "shakespeare", collections.OrderedDict(snippets=tf.TensorSpec((), tf.string)), cache_dir
    )


def get_synthetic() -> ClientData:
    """One client with a few lines in the same form, for tests."""
    lines = [
        "To be, or not to be: that is the question.",
        "Though this be madness,\nyet there is method in't.",
    ]
    return ClientData.from_arrays({"synthetic": collections.OrderedDict(snippets=lines)})
