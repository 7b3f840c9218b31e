"""Finding an algorithm's builder, and calling it with whichever of `fit`'s parts it takes."""

import functools
import inspect
from collections.abc import Callable, Mapping
from typing import Any

from tff_lite.aggregators import AggregationFactory
from tff_lite.learning import algorithms
from tff_lite.learning.models import Model
from tff_lite.learning.templates import LearningProcess

Builder = Callable[..., LearningProcess]

NAMES = ("fed_avg", "fed_prox", "fed_sgd", "fed_nova", "mime_lite", "scaffold", "dp_sgd")


def unwrapped(algorithm: str | Builder, options: Mapping[str, Any] | None) -> tuple[Any, dict[str, Any]]:
    """Moves a `functools.partial`'s keywords among the options, where `fit` can see an aggregator."""
    if isinstance(algorithm, functools.partial) and not algorithm.args:
        return algorithm.func, algorithm.keywords | dict(options or {})
    if not callable(algorithm) and algorithm not in NAMES:
        raise ValueError(f"`algorithm` must be a builder or one of {', '.join(NAMES)}, but is {algorithm!r}.")
    return algorithm, dict(options or {})


def find_builder(algorithm: str | Builder, aggregator: AggregationFactory | None) -> Builder:
    if callable(algorithm):
        return algorithm
    twin = "weighted" if aggregator is None or aggregator.is_weighted else "unweighted"
    return getattr(algorithms, f"build_{algorithm}", None) or getattr(algorithms, f"build_{twin}_{algorithm}")


def build_process(
    builder: Builder,
    model: Model,
    options: Mapping[str, Any],
    *,
    optimizer: Any,
    server_optimizer: Any,
    aggregator: AggregationFactory | None,
    seed: int,
    population: int,
) -> LearningProcess:
    """An algorithm whose clients take no steps, such as FedSGD, gets `optimizer` for its server."""
    signature, title = inspect.signature(builder), getattr(builder, "__name__", "the builder")
    takes_any = any(parameter.kind is parameter.VAR_KEYWORD for parameter in signature.parameters.values())

    def named(*names: str) -> str | None:
        return next((name for name in names if name in signature.parameters), None)

    client, server = (
        named("client_optimizer_fn", "base_optimizer"),
        named("server_optimizer_fn", "server_optimizer"),
    )
    if takes_any and not client and not server:
        client, server = "client_optimizer_fn", "server_optimizer_fn"
    aggregation = "model_aggregator" if takes_any else named("model_aggregator")
    for argument, value, name in (
        ("server_optimizer", server_optimizer, server),
        ("aggregator", aggregator, aggregation),
    ):
        if value is not None and name is None:
            raise TypeError(f"`{argument}` cannot apply, as {title} takes only {signature}.")
    offered = [
        (client, optimizer),
        (server, optimizer if not client and server_optimizer is None else server_optimizer),
        (aggregation, aggregator),
        ("seed" if takes_any else named("seed"), seed),
        (named("num_clients"), population),
    ]
    arguments = {name: value for name, value in offered if name and value is not None} | dict(options)
    try:
        signature.bind(model, **arguments)
    except TypeError as error:
        raise TypeError(f"`algorithm_options` do not fit {title}: {error}.") from None
    return builder(model, **arguments)
