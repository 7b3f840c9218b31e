"""Runs a workload through `tff.fit` and the command, and one client alone beside `keras.Model.fit`."""

import contextlib
import io
import tempfile
from typing import Any

import numpy as np
import protocol

import tff_lite as tff  # isort: skip (first, so that it chooses TensorFlow's start-up defaults)
from tff_lite.cli.main import main as command  # isort: skip

import keras  # isort: skip

_MOST_ROWS_ALONE = 4_000

name, work = protocol.chosen()
clients, _ = work.data()
x, y = map(np.concatenate, zip(*clients, strict=True))


class RoundLines(io.StringIO):
    """Ticks at each line of progress. A short run that is not in a terminal prints one for each round."""

    def __init__(self) -> None:
        super().__init__()
        self.clock = protocol.Clock()

    def write(self, text: str) -> int:
        if text.startswith("Round "):
            self.clock.tick()
        return len(text)


def round_s(train: Any, *arguments: Any, **options: Any) -> float:
    with contextlib.redirect_stdout(RoundLines()) as lines:
        train(*arguments, **options)
    return lines.clock.round_s


def compiled() -> keras.Model:
    model = work.model(keras)
    loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
    model.compile(keras.optimizers.SGD(work.learning_rate), loss, metrics=["accuracy"])
    return model


def through_fit(data: Any) -> float:
    return round_s(tff.fit, compiled(), dict(enumerate(data)), work.rounds, batch_size=work.batch)


def through_the_command() -> float:
    """It also writes metrics and checkpoints."""
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        owners = np.repeat(np.arange(len(clients)), [len(labels) for _, labels in clients])
        np.savez("data.npz", x=x, y=y, client=owners)
        compiled().save("start.keras")
        options = f"--rounds {work.rounds} --clients-per-round {work.cohort} --batch-size {work.batch}"
        line = f"train data.npz --model start.keras --test-fraction 0 --local-epochs 1 {options}"
        return round_s(command, line.split())


def through_keras(examples: Any) -> float:
    progress = keras.callbacks.LambdaCallback(on_epoch_end=lambda epoch, _: print(f"Round {epoch}"))
    return round_s(compiled().fit, *examples, work.batch, work.rounds, verbose=0, callbacks=[progress])


alone = tuple(array[: min(len(y) // 2, _MOST_ROWS_ALONE)] for array in (x, y))
protocol.print_figures(
    "tff_lite",
    name,
    fit_s=through_fit(clients),
    command_s=through_the_command(),
    alone_s=through_fit([alone]),
    keras_s=through_keras(alone),
)
