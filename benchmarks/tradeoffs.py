"""What compression and privacy cost in accuracy, on Fashion-MNIST. Prints two tables and draws a plot.

python benchmarks/tradeoffs.py --data /usr/share/datasets/fashion-mnist
"""

import math
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import tff_lite as tff  # isort: skip  (first, so that it can choose TensorFlow's start-up defaults)

import keras
import numpy as np
from absl import app, flags
from matplotlib.figure import Figure

_DATA = flags.DEFINE_string(
    "data", None, "A folder with Fashion-MNIST's four files; downloaded if not given."
)
_PLOT = flags.DEFINE_string("plot", "docs/images/tradeoffs.png", "Where the plot goes.")
_ROUNDS = flags.DEFINE_integer("rounds", 100, "Rounds in each run.")

_EPSILONS = (0.1, 0.2, 0.5, 1, 4, math.inf)
_DELTA = 1e-5

Examples = tuple[np.ndarray, np.ndarray]


def encoded_sums() -> dict[str, Any]:
    encoded, recipes = tff.aggregators.EncodedSumFactory, tff.aggregators.encoders
    small = {"threshold": 1000}  # Biases go as they are.
    return {
        "None": tff.aggregators.SumFactory(),
        "8 bits": encoded(recipes.uniform_quantization(8, **small)),
        "2 bits": encoded(recipes.uniform_quantization(2, **small)),
        "Rotated, 2 bits": encoded(recipes.rotated_quantization(2, **small)),
        "Rotated, 25% at 4 bits": encoded(recipes.rotated_quantization(4, 0.25, **small)),
        "Top 1%": encoded(recipes.top_k(0.01, **small)),
        "Top 1%, error feedback": encoded(recipes.top_k(0.01, **small), error_feedback=True),
    }


def train(
    hidden: list[int], build: Callable[..., Any], data: Any, draw: Callable[[Any], Any], test: Examples
) -> Iterator[tuple[float, float]]:
    """Yields the megabytes uploaded so far and the test accuracy, after every fifth round and the last."""
    keras.utils.set_random_seed(0)
    layers = [keras.layers.Dense(units, "relu") for units in hidden]
    network = keras.Sequential(
        [keras.Input((28, 28, 1)), keras.layers.Flatten(), *layers, keras.layers.Dense(10)]
    )
    loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
    process = build(tff.learning.models.from_keras_model(network, loss, data.element_spec))
    state, rng, ids, uploaded = process.initialize(), np.random.default_rng(0), data.client_ids, 0
    for number in range(1, _ROUNDS.value + 1):
        state, metrics = process.next(state, [data[ids[index]] for index in draw(rng)])
        uploaded += int(metrics["bytes"]["upload"])
        if number % 5 == 0 or number == _ROUNDS.value:
            process.get_model_weights(state).assign_weights_to(network)
            yield uploaded / 1e6, 100 * np.mean(np.argmax(network(test[0]), 1) == test[1])


def compression(examples: Examples, test: Examples, axes: Any) -> None:
    data = tff.simulation.datasets.partitioners.iid(examples, 200).batch(20)
    print(f"A 784-200-200-10 network, 10 of 200 IID clients a round, {_ROUNDS.value} rounds.\n")
    print("| Upload recipe | Uploaded, MB | Smaller by | Test accuracy |\n|---|--:|--:|--:|")
    plain = None
    for name, factory in encoded_sums().items():

        def build(model: Any, factory: Any = factory) -> Any:
            return tff.learning.algorithms.build_weighted_fed_avg(
                model,
                tff.learning.optimizers.build_sgdm(0.1),
                model_aggregator=tff.aggregators.MeanFactory(factory),
            )

        run = train([200, 200], build, data, lambda rng: rng.choice(len(data), 10, replace=False), test)
        megabytes, accuracies = zip(*run, strict=True)
        plain = plain or megabytes[-1]
        print(f"| {name} | {megabytes[-1]:.1f} | {plain / megabytes[-1]:.1f}x | {accuracies[-1]:.1f}% |")
        axes.plot(megabytes, accuracies, label=name)
    axes.set(title="Compression", xscale="log", xlabel="megabytes uploaded", ylabel="test accuracy, %")
    axes.legend(fontsize="small", loc="lower right", ncols=2)


def privacy(examples: Examples, test: Examples, axes: Any) -> None:
    population, cohort = 6000, 300
    data = tff.simulation.datasets.partitioners.iid(examples, population).batch(10)
    run = {"rounds": _ROUNDS.value, "population": population, "delta": _DELTA}
    print(f"\nA linear model, Poisson samples of {cohort} of {population} clients, delta {_DELTA:g}.\n")
    print("| Epsilon | Noise multiplier | Test accuracy |\n|--:|--:|--:|")
    accuracies = []
    for epsilon in _EPSILONS:
        is_private = math.isfinite(epsilon)
        noise = (
            tff.aggregators.noise_multiplier_for(epsilon, clients_per_round=cohort, **run)
            if is_private
            else 0
        )

        def build(model: Any, noise: float = noise) -> Any:
            sgd = tff.learning.optimizers.build_sgdm
            aggregator = tff.learning.dp_aggregator(noise, cohort, seed=0)  # Seeded, so the table repeats.
            return tff.learning.algorithms.build_unweighted_fed_avg(
                model, sgd(0.03), sgd(1.0, 0.9), model_aggregator=aggregator
            )

        *_, (_, accuracy) = train(
            [], build, data, lambda rng: np.flatnonzero(rng.random(population) < cohort / population), test
        )
        accuracies.append(accuracy)
        print(f"| {epsilon:g} | {noise:.2f} | {accuracy:.1f}% |")
    axes.plot(_EPSILONS[:-1], accuracies[:-1], marker="o", label="dp_aggregator")
    axes.axhline(accuracies[-1], color="grey", linestyle="--", label="clipping, no noise")
    axes.set(title="Privacy for each client", xscale="log", xlabel="epsilon")
    axes.set_xticks(_EPSILONS[:-1], map(str, _EPSILONS[:-1]))
    axes.minorticks_off()
    axes.legend(fontsize="small")


def main(_: list[str]) -> None:
    examples, test = tff.simulation.datasets.fashion_mnist.load_arrays(folder=_DATA.value)
    figure = Figure(figsize=(10, 4), layout="constrained")
    left, right = figure.subplots(1, 2)
    compression(examples, test, left)
    privacy(examples, test, right)
    Path(_PLOT.value).parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(_PLOT.value, dpi=110)


if __name__ == "__main__":
    app.run(main)
