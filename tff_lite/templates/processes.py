"""Processes: an `initialize` that makes a state, and a `next` that advances it."""

from typing import Any, ClassVar, NamedTuple

from tff_lite.frontend import ConcreteComputation, federated_computation
from tff_lite.templates import errors
from tff_lite.types import CLIENTS, SERVER, FederatedType, Placement, StructType, Type, structure


class MeasuredProcessOutput(NamedTuple):
    state: Any
    result: Any
    measurements: Any


class IterativeProcess:
    """`next` takes the state, alone or first, and returns the new one, alone or first.

    Args:
        next_is_multi_arg: Settles whether a struct that `next` takes is the state or holds it.
    """

    def __init__(
        self,
        initialize_fn: ConcreteComputation,
        next_fn: ConcreteComputation,
        next_is_multi_arg: bool | None = None,
    ) -> None:
        for name, fn in ("initialize_fn", initialize_fn), ("next_fn", next_fn):
            if not isinstance(fn, ConcreteComputation):
                raise TypeError(f"`{name}` must be a computation with known types, but got {fn!r}.")
        self.initialize, self.next = initialize_fn, next_fn
        start, step = initialize_fn.type_signature, next_fn.type_signature
        if start.parameter is not None:
            raise errors.TemplateInitFnParamNotEmptyError(
                f"`initialize_fn` must take nothing, but takes {start.parameter}."
            )
        taken = _whole_or_first(step.parameter)
        if next_is_multi_arg is not None:
            taken = taken[1:] if next_is_multi_arg else taken[:1]
        state = next((found for found in taken if found.is_assignable_from(start.result)), None)
        if state is None:
            raise errors.TemplateStateNotAssignableError(
                f"`initialize_fn` returns {start.result}, which `next_fn` must take first, but it takes "
                f"{step.parameter}."
            )
        if not any(map(state.is_assignable_from, _whole_or_first(step.result))):
            raise errors.TemplateStateNotAssignableError(
                f"`next_fn` must return its state, {state}, first, but it returns {step.result}."
            )
        self.state_type: Any = state


def _whole_or_first(found: Type | None) -> list[Type]:
    if found is None:
        return []
    return [found, found[0]] if isinstance(found, StructType) and found else [found]


class MeasuredProcess(IterativeProcess):
    """A process whose `next` returns a `MeasuredProcessOutput`."""

    def __init__(
        self,
        initialize_fn: ConcreteComputation,
        next_fn: ConcreteComputation,
        next_is_multi_arg: bool | None = None,
    ) -> None:
        super().__init__(initialize_fn, next_fn, next_is_multi_arg)
        result = next_fn.type_signature.result
        if not isinstance(result, StructType) or structure.name_list(result) != list(
            MeasuredProcessOutput._fields
        ):
            raise errors.TemplateNotMeasuredProcessOutputError(
                f"`next_fn` must return a MeasuredProcessOutput, but it returns {result}."
            )


class PlacedProcess(MeasuredProcess):
    """A measured process with its state and measurements at the server. Subclasses say where the rest is."""

    takes: ClassVar[tuple[Placement, ...]]  # After the state.
    gives: ClassVar[Placement]
    _repeats_last_argument = False
    _not_federated: type[TypeError] = errors.TemplateNotFederatedError
    _misplaced: type[TypeError] = errors.TemplatePlacementError

    def __init__(self, initialize_fn: ConcreteComputation, next_fn: ConcreteComputation) -> None:
        super().__init__(initialize_fn, next_fn, next_is_multi_arg=True)
        parameter, result = next_fn.type_signature.parameter, next_fn.type_signature.result
        extra = len(parameter) - 1 - len(self.takes)
        if extra < 0 or (extra and not self._repeats_last_argument):
            raise errors.TemplateNextFnNumArgsError(
                f"`next_fn` must take the state and {len(self.takes)} more arguments, but it takes "
                f"{parameter}."
            )
        placements = (SERVER, *self.takes, *self.takes[-1:] * extra)
        expected = [
            (f"Argument {index} of `next_fn`", *pair)
            for index, pair in enumerate(zip(parameter, placements, strict=True))
        ]
        expected += [
            ("The result", result.result, self.gives),
            ("The measurements", result.measurements, SERVER),
        ]
        for subject, found, placement in expected:
            if not isinstance(found, FederatedType):
                raise self._not_federated(
                    f"{subject} must be one value at {placement}, but it is {found}. Use federated_zip or "
                    "federated_value."
                )
            if found.placement is not placement:
                raise self._misplaced(f"{subject} must be at {placement}, but it is {found}.")


class AggregationProcess(PlacedProcess):
    """`next(state, value[, weight])` takes values at the clients and gives a result at the server."""

    takes, gives = (CLIENTS,), SERVER
    is_private = False  # A differentially private factory sets it on the process that it creates.
    is_secure = False  # Likewise.
    _repeats_last_argument = True
    _not_federated, _misplaced = errors.AggregationNotFederatedError, errors.AggregationPlacementError

    @property
    def is_weighted(self) -> bool:
        return len(self.next.type_signature.parameter) == 3


class EstimationProcess(IterativeProcess):
    """A process whose `report(state)` gives an estimate."""

    def __init__(
        self,
        initialize_fn: ConcreteComputation,
        next_fn: ConcreteComputation,
        report_fn: ConcreteComputation,
        next_is_multi_arg: bool | None = None,
    ) -> None:
        super().__init__(initialize_fn, next_fn, next_is_multi_arg)
        if not report_fn.type_signature.takes(self.state_type):
            raise errors.TemplateStateNotAssignableError(
                f"`report_fn` must take the state, {self.state_type}, but it takes "
                f"{report_fn.type_signature.parameter}."
            )
        self.report = report_fn

    def map(self, map_fn: Any) -> "EstimationProcess":
        """The same process, with `map_fn` applied to what it reports."""
        report = federated_computation(lambda state: map_fn(self.report(state)), self.state_type)
        return EstimationProcess(self.initialize, self.next, report)
