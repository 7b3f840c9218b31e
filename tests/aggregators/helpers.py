"""Running an aggregator on NumPy values."""

import numpy as np

from tff_lite.types import TensorType, infer_type


def vectors(clients, size, seed=0, scale=1.0):
    return list((scale * np.random.default_rng(seed).normal(size=(clients, size))).astype(np.float32))


def create(factory, example):
    value_type = infer_type(example)
    return (
        factory.create(value_type, TensorType(np.float32))
        if factory.is_weighted
        else factory.create(value_type)
    )


def run_rounds(process, rounds, *arguments):
    state, outputs = process.initialize(), []
    for _ in range(rounds):
        outputs.append(process.next(state, *arguments))
        state = outputs[-1].state
    return outputs


def aggregate(factory, values, *weights, rounds=None):
    """The output of one round, or a list of those of several."""
    outputs = run_rounds(create(factory, values[0]), rounds or 1, values, *weights)
    return outputs if rounds else outputs[0]


def results(outputs):
    return np.array([output.result for output in outputs])
