"""The four parts of a round, and the learning process that they make together."""

from collections import OrderedDict
from typing import Any, NamedTuple

from tff_lite.frontend import ConcreteComputation, Value, federated_computation
from tff_lite.missing_names import advising
from tff_lite.templates import IterativeProcess, errors
from tff_lite.templates.processes import PlacedProcess
from tff_lite.types import CLIENTS, SERVER, StructType, Type, structure


class ClientResult(NamedTuple):
    """What a client sends. One whose `update_weight` is not above 0 is left out of the aggregation."""

    update: Any
    update_weight: Any


class ModelUpdate(NamedTuple):
    """An upload that holds more than the trainable weights' update, which alone reaches the finalizer.

    Attributes:
        statistics: How far the likes of BatchNorm's statistics moved.
        extras: An algorithm's own, such as SCAFFOLD's change of control variate.
    """

    trainable: Any
    statistics: Any
    extras: Any = ()


@advising
class LearningAlgorithmState(NamedTuple):
    global_model_weights: Any
    distributor: Any
    client_work: Any
    aggregator: Any
    finalizer: Any


class LearningProcessOutput(NamedTuple):
    state: Any
    metrics: Any


class _Tunable(IterativeProcess):
    """Has hyperparameters in its state, which change without tracing anything again."""

    def _add_hparams(self, get: ConcreteComputation | None, set_: ConcreteComputation | None) -> None:
        state = self.state_type.member
        self.get_hparams = get or federated_computation(lambda _: OrderedDict(), state)
        hparams_type = self.get_hparams.type_signature.result
        self.set_hparams = set_ or federated_computation(lambda state, hparams: state, state, hparams_type)
        if not self.get_hparams.type_signature.takes(state):
            raise TypeError(
                f"`get_hparams_fn` must take {state}, but its type is {self.get_hparams.type_signature}."
            )
        if not state.is_assignable_from(self.set_hparams.type_signature.result):
            raise TypeError(
                f"`set_hparams_fn` must return {state}, but its type is {self.set_hparams.type_signature}."
            )


class DistributionProcess(PlacedProcess):
    """`next(state, weights)` gives the weights at the clients."""

    takes, gives = (SERVER,), CLIENTS


class ClientWorkProcess(PlacedProcess, _Tunable):
    """`next(state, weights, data)` gives a `ClientResult` at each client."""

    takes, gives = (CLIENTS, CLIENTS), CLIENTS
    has_update_hook = False
    also_broadcast: Type = StructType([])  # What each client is sent besides the weights.

    def __init__(
        self,
        initialize_fn: ConcreteComputation,
        next_fn: ConcreteComputation,
        *,
        get_hparams_fn: ConcreteComputation | None = None,
        set_hparams_fn: ConcreteComputation | None = None,
    ) -> None:
        super().__init__(initialize_fn, next_fn)
        result = next_fn.type_signature.result.result.member
        if not isinstance(result, StructType) or structure.name_list(result) != list(ClientResult._fields):
            raise TypeError(
                f"The result of `next_fn` must be a ClientResult at the clients, but it is {result}."
            )
        self._add_hparams(get_hparams_fn, set_hparams_fn)

    def receive(self, state: Value, weights: Value, aggregate: Value, used: Value) -> tuple[Value, Value]:
        """At the server: the state, and the finalizer's update, from the aggregate of `used` clients."""
        return state, aggregate

    def settle(self, weights: Value, aggregate: Value) -> Value:
        """At the server: a last change to the weights that the finalizer gave."""
        return weights


class FinalizerProcess(PlacedProcess, _Tunable):
    """`next(state, weights, update)` gives the new weights."""

    takes, gives = (SERVER, SERVER), SERVER

    def __init__(
        self,
        initialize_fn: ConcreteComputation,
        next_fn: ConcreteComputation,
        *,
        get_hparams_fn: ConcreteComputation | None = None,
        set_hparams_fn: ConcreteComputation | None = None,
    ) -> None:
        super().__init__(initialize_fn, next_fn)
        weights, result = next_fn.type_signature.parameter[1], next_fn.type_signature.result.result
        if not weights.is_assignable_from(result):
            raise TypeError(f"The result of `next_fn` must be the weights, {weights}, but it is {result}.")
        self._add_hparams(get_hparams_fn, set_hparams_fn)

    def skip(self, state: Value) -> Value:
        """The state after a round with no update."""
        return state


class LearningProcess(_Tunable):
    """`next(state, client_data)` runs a round, and returns the new state and the round's metrics."""

    def __init__(
        self,
        initialize_fn: ConcreteComputation,
        next_fn: ConcreteComputation,
        get_model_weights: ConcreteComputation,
        set_model_weights: ConcreteComputation,
        *,
        get_hparams_fn: ConcreteComputation | None = None,
        set_hparams_fn: ConcreteComputation | None = None,
    ) -> None:
        super().__init__(initialize_fn, next_fn, next_is_multi_arg=True)
        parameter, result = next_fn.type_signature.parameter, next_fn.type_signature.result
        if [getattr(argument, "placement", None) for argument in parameter] != [SERVER, CLIENTS]:
            raise errors.TemplatePlacementError(
                f"`next_fn` must take the state at SERVER and the data at CLIENTS, but it takes {parameter}."
            )
        if not isinstance(result, StructType) or structure.name_list(result) != list(
            LearningProcessOutput._fields
        ):
            raise TypeError(f"`next_fn` must return a LearningProcessOutput, but it returns {result}.")
        self.get_model_weights, self.set_model_weights = get_model_weights, set_model_weights
        self._add_hparams(get_hparams_fn, set_hparams_fn)
