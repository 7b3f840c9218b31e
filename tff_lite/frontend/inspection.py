"""Shows how a computation will run."""

from typing import Any

from tff_lite.frontend.computations import ConcreteComputation


def explain(computation: Any) -> None:
    """Prints the passes over the clients, and what each keeps. A process is explained by its `next`."""
    computation = getattr(computation, "next", computation)
    if not isinstance(computation, ConcreteComputation):
        raise TypeError(f"Only a computation with known types has a plan, but got {computation!r}.")
    print(computation.plan)
