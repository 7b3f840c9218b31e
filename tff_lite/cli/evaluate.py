"""`tff-lite evaluate`."""

import argparse

from tff_lite.cli import models, reports, tasks
from tff_lite.frontend.contexts import current_context
from tff_lite.simulation.fitting.evaluation import evaluate


def run(arguments: argparse.Namespace) -> None:
    if arguments.output and arguments.output.exists():
        raise FileExistsError(f"{arguments.output} already exists. Give `output` a new name.")
    model, preprocessing = models.load(arguments)
    if preprocessing is None and tasks.is_table(arguments.data):
        raise ValueError(
            f"{arguments.model} does not say how to scale a table's columns. Give the statistics "
            "that it was trained with in `preprocessing`."
        )
    task = tasks.load_task(arguments, preprocessing, arguments.test_fraction or 0.0)
    print(f"Devices: {current_context().describe()}.")
    table = reports.client_table(evaluate(model, task.test or task.train))
    reports.show(
        "Held-out data" if task.test else "All examples, whether trained on or not", table, summaries=3
    )
    if arguments.output:
        reports.write(table, arguments.output)
        print(f"\nSaved {arguments.output}.")
