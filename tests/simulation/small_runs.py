"""A tiny regression task, whose rounds are easy to redo in NumPy."""

import csv

import keras
import numpy as np

import tff_lite as tff

RATE = 0.1


def clients(sizes=(4, 7, 5, 9, 6, 8), seed=0):
    rng = np.random.default_rng(seed)
    xs = [rng.normal(size=(size, 3)).astype(np.float32) for size in sizes]
    return {f"c{i}": (x, x @ np.float32([[1], [-2], [0.5]]) + np.float32(i / 10)) for i, x in enumerate(xs)}


def linear(rate=RATE):
    dense = keras.layers.Dense(1, use_bias=False, kernel_initializer="zeros")
    model = keras.Sequential([keras.Input((3,)), dense])
    model.compile(keras.optimizers.SGD(rate), "mse", metrics=["mae"])
    return model


def kernel(model):
    return model.get_weights()[0]


def descend(weights, examples, steps=1):
    """Full-batch gradient descent on these clients' examples together."""
    x, y = map(np.concatenate, zip(*examples, strict=True))
    for _ in range(steps):
        weights = weights - RATE * 2 * x.T @ (x @ weights - y) / len(x)
    return weights


def fit(model, data, rounds, *arguments, **options):
    return tff.fit(model, data, rounds, *arguments, **{"verbose": False, "seed": 1} | options)


def timeless(rows):
    return [{name: value for name, value in row.items() if name != "seconds"} for row in rows]


def read_csv(path):
    with path.open(newline="", encoding="utf-8") as file:
        return list(csv.DictReader(file))


class Calling(tff.program.ReleaseManager):
    def __init__(self, fn):
        self._fn = fn

    async def release(self, value, key):
        self._fn(value)
