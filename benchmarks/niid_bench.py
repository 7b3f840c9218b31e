"""Reproduces FedAvg on Fashion-MNIST in the setting of NIID-Bench (Li et al. 2022), and plots it."""

import pathlib
import time

import matplotlib.pyplot as plt
from absl import app, flags

import tff_lite as tff

DATA = flags.DEFINE_string("data", None, "A folder with Fashion-MNIST; by default it is downloaded.")
ROUNDS = flags.DEFINE_integer("rounds", 50, "Rounds of 10 local epochs at each of 10 clients.")
PLOT = flags.DEFINE_string("plot", "docs/images/niid_bench.png", "Where to write the plot.")

# Each split's Dirichlet concentration, and the accuracy that Flower's reproduction reports.
SPLITS = {"IID": (None, 0.890), "Dirichlet 0.5": (0.5, 0.884)}


def accuracy_by_round(name: str, alpha: float | None) -> list[float]:
    import keras

    keras.utils.set_random_seed(0)
    layers = keras.layers
    network = keras.Sequential([
        keras.Input((28, 28, 1)),
        layers.Conv2D(6, 5, activation="relu"), layers.MaxPooling2D(),
        layers.Conv2D(16, 5, activation="relu"), layers.MaxPooling2D(),
        layers.Flatten(), layers.Dense(120, "relu"), layers.Dense(84, "relu"), layers.Dense(10),
    ])  # fmt: skip
    train, test = tff.simulation.datasets.fashion_mnist.load_data(10, alpha, folder=DATA.value)
    train, test = train.shuffle(seed=0).batch(64).repeat(10), test.batch(500)
    loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
    model = tff.learning.models.from_keras_model(network, loss, train.element_spec, metrics=["accuracy"])
    optimizer = tff.learning.optimizers.build_sgdm(0.01, momentum=0.9, weight_decay=1e-5)
    process = tff.learning.algorithms.build_weighted_fed_avg(model, optimizer)
    evaluate = tff.learning.build_federated_evaluation(model)
    state, history, start = process.initialize(), [], time.perf_counter()
    for round_num in range(1, ROUNDS.value + 1):
        state, _ = process.next(state, [train[client] for client in train.client_ids])
        scores = evaluate(process.get_model_weights(state), [test[client] for client in test.client_ids])
        history.append(float(scores["eval"]["accuracy"]))
        seconds = time.perf_counter() - start
        print(f"{name}, round {round_num}: {history[-1]:.2%} after {seconds:.0f} s", flush=True)
    return history


def main(_: list[str]) -> None:
    histories = {name: accuracy_by_round(name, alpha) for name, (alpha, _) in SPLITS.items()}
    figure, axes = plt.subplots(figsize=(7, 4), layout="constrained")
    print("| Split | Last round | Best round | Published |\n|---|--:|--:|--:|")
    for name, history in histories.items():
        published = SPLITS[name][1]
        print(f"| {name} | {history[-1]:.1%} | {max(history):.1%} | {published:.1%} |")
        [line] = axes.plot(range(1, len(history) + 1), history, label=name)
        axes.axhline(published, color=line.get_color(), linestyle=":", label=f"{name}, published")
    axes.set(xlabel="Round", ylabel="Test accuracy", title="FedAvg on Fashion-MNIST, 10 clients")
    axes.legend()
    pathlib.Path(PLOT.value).parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(PLOT.value, dpi=110)


if __name__ == "__main__":
    app.run(main)
