"""Times ordinary TensorFlow work, `before` or `after` importing tff_lite."""

import importlib
import sys
import timeit

import numpy as np
import protocol
import wide_workloads

if sys.argv[1] == "after":
    importlib.import_module("tff_lite")

import keras
import tensorflow as tf


def epoch(name: str) -> object:
    work = wide_workloads.at_scale(1)[name]
    x, y = (np.concatenate(arrays)[: 8 * work.batch] for arrays in zip(*work.data()[0], strict=True))
    model = work.model(keras)
    model.compile("sgd", keras.losses.SparseCategoricalCrossentropy(from_logits=True))
    return lambda: model.fit(x, y, work.batch, verbose=0)


small, large = tf.ones([32, 32]), tf.ones([2048, 2048])
jobs = {
    "3,000 small eager ops": lambda: [tf.nn.relu(small @ small + small) for _ in range(1000)],
    "A product of 2048 x 2048 matrices": lambda: large @ large,
    **{f"`keras.Model.fit` on {name}": epoch(name) for name in ("resnet", "transformer", "skewed")},
}
seconds = {name: min(timeit.repeat(job, repeat=5, number=1)) for name, job in jobs.items()}
protocol.print_figures("tensorflow", sys.argv[1], **seconds)
