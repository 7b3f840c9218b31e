"""What every runner does alike.

A runner takes a workload's name, trains it with FedAvg (client SGD, one local epoch, mean weighted
by examples, server learning rate 1) and prints one JSON line through `Clock.report`.
"""

import argparse
import json
import os
import resource
import statistics
import time
from collections.abc import Callable
from typing import Any

import numpy as np
import wide_workloads
import workloads


def chosen() -> tuple[str, workloads.Workload]:
    """With SCALE=10 in the environment, a wide workload has ten times as many clients."""
    known = workloads.WORKLOADS | wide_workloads.at_scale(int(os.environ.get("SCALE", "1")))
    parser = argparse.ArgumentParser()
    parser.add_argument("workload", choices=known)
    name = parser.parse_args().workload
    return name, known[name]


def print_figures(framework: str, workload: str, **figures: float) -> None:
    peak_mib = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss // 1024
    print(json.dumps({"framework": framework, "workload": workload, "peak_mib": peak_mib, **figures}))


class Clock:
    """Start it after imports and data loading, before building anything; tick after each round."""

    def __init__(self) -> None:
        self.marks = [time.perf_counter()]
        self._figures: dict[str, float] = {}

    def tick(self) -> None:
        self.marks.append(time.perf_counter())

    @property
    def round_s(self) -> float:
        """A mean from round 3 on, so late compilations and ragged cohorts count."""
        return round(statistics.mean(np.diff(self.marks[2:]).tolist()), 4)

    def time_evaluation(self, work: workloads.Workload, evaluate: Callable[[int], Any]) -> None:
        """`evaluate` scores so many clients. The first call compiles, and does not count."""
        evaluate(min(work.cohort, 100))
        start = time.perf_counter()
        for _ in range(work.evaluations):
            evaluate(work.cohort)
        self._figures["evaluation_s"] = round((time.perf_counter() - start) / work.evaluations, 4)

    def report(self, framework: str, workload: str, logits: np.ndarray, labels: np.ndarray) -> None:
        """Prints the timings and the trained model's score on held-out examples."""
        logits = np.asarray(logits, np.float64)
        log_odds = logits - np.logaddexp.reduce(logits, -1, keepdims=True)
        print_figures(
            framework,
            workload,
            round_s=self.round_s,
            first_round_s=round(self.marks[1] - self.marks[0], 3),
            total_s=round(self.marks[-1] - self.marks[0], 2),
            loss=round(-np.take_along_axis(log_odds, labels[..., None], -1).mean(), 3),
            accuracy=round(np.mean(logits.argmax(-1) == labels), 3),
            **self._figures,
        )
