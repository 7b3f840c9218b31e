"""Turning a computation on clients' datasets into one on their ids."""

from typing import Any

from tff_lite.frontend import federated_computation, federated_map
from tff_lite.learning.templates import LearningProcess
from tff_lite.templates import IterativeProcess
from tff_lite.types import (
    CLIENTS,
    FederatedType,
    SequenceType,
    Struct,
    StructType,
    Type,
    at_clients,
    struct_type,
)
from tff_lite.types.structure import iter_elements

Path = tuple[int, ...]


class SequenceTypeNotFoundError(TypeError):
    """The computation takes no dataset at the clients."""


class SequenceTypeNotAssignableError(TypeError):
    """The computation's datasets are not of the kind that is built for it."""


def compose_dataset_computation_with_computation(dataset_computation: Any, computation_body: Any) -> Any:
    """`computation_body`, taking `dataset_computation`'s argument at each client in place of a dataset."""
    source, parameter = dataset_computation.type_signature, computation_body.type_signature.parameter
    if source.parameter is None or not isinstance(source.result, SequenceType):
        raise TypeError(f"`dataset_computation` must take an id and return a dataset, but is {source}.")
    datasets = _datasets_in(parameter, ())
    if not datasets:
        raise SequenceTypeNotFoundError(f"The computation takes no dataset at CLIENTS, but {parameter}.")
    fitting = [path for path, found in datasets.items() if found.is_assignable_from(source.result)]
    if not fitting:
        raise SequenceTypeNotAssignableError(
            f"`dataset_computation` gives {source.result}, but the computation takes {parameter}."
        )
    if len(fitting) > 1:
        raise TypeError(f"Several of the datasets in {parameter} could be the {source.result} that is built.")

    def with_ids(found: Any, path: Path) -> Type:
        if not path:
            return at_clients(source.parameter)
        fields = list(iter_elements(found))
        fields[path[0]] = fields[path[0]][0], with_ids(found[path[0]], path[1:])
        return struct_type(fields, found.python_container)

    def with_datasets(value: Any, path: Path) -> Any:
        if not path:
            return federated_map(dataset_computation, value)
        names = (name for name, _ in iter_elements(value.type_signature))
        return Struct(
            (name, with_datasets(value[i], path[1:]) if i == path[0] else value[i])
            for i, name in enumerate(names)
        )

    return federated_computation(
        lambda argument: computation_body(with_datasets(argument, fitting[0])),
        with_ids(parameter, fitting[0]),
    )


def compose_dataset_computation_with_iterative_process(dataset_computation: Any, process: Any) -> Any:
    """The process, with a `next` that takes ids in place of datasets."""
    next_fn = compose_dataset_computation_with_computation(dataset_computation, process.next)
    if not isinstance(process, LearningProcess):
        return IterativeProcess(process.initialize, next_fn)
    return LearningProcess(
        process.initialize,
        next_fn,
        process.get_model_weights,
        process.set_model_weights,
        get_hparams_fn=process.get_hparams,
        set_hparams_fn=process.set_hparams,
    )


def compose_dataset_computation_with_learning_process(dataset_computation: Any, process: Any) -> Any:
    """The learning process, with a `next` that takes ids in place of datasets."""
    if not isinstance(process, LearningProcess):
        raise TypeError(f"`process` must be a LearningProcess, but got a {type(process).__name__}.")
    return compose_dataset_computation_with_iterative_process(dataset_computation, process)


def _datasets_in(found: Type | None, path: Path) -> dict[Path, Type]:
    if isinstance(found, StructType):
        return {key: t for i, field in enumerate(found) for key, t in _datasets_in(field, (*path, i)).items()}
    if (
        isinstance(found, FederatedType)
        and found.placement is CLIENTS
        and isinstance(found.member, SequenceType)
    ):
        return {path: found.member}
    return {}
