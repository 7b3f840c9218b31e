"""A round as a few placement-free computations, for systems that deploy it to real devices.

The forms are cut from the compiler's normal form. They have no client ids, so where a computation
asks for those, each client draws a random one.
"""

from dataclasses import dataclass
from typing import Any

from tff_lite import frontend, ir
from tff_lite.compiler import steps
from tff_lite.compiler.normal_form import normalize
from tff_lite.compiler.pieces import (
    Cutter,
    MergedAggregate,
    flat_type,
    strip_placement,
    varying,
    with_random_ids,
)
from tff_lite.compiler.reductions import reduce_all
from tff_lite.compiler.splitting import calls_of, secure_operands
from tff_lite.compiler.steps import Var
from tff_lite.frontend import (
    ConcreteComputation,
    Value,
    federated_computation,
    federated_map,
    federated_secure_modular_sum,
)
from tff_lite.ir import intrinsics
from tff_lite.missing_names import advise_in_module
from tff_lite.types import (
    CLIENTS,
    SERVER,
    FunctionType,
    StructType,
    at_clients,
    at_server,
    structure,
    without_placements,
)
from tff_lite.types.containers import build_container

__all__ = [
    "BroadcastForm",
    "MapReduceForm",
    "check_computation_compatible_with_map_reduce_form",
    "federated_secure_modular_sum",
    "get_broadcast_form_for_computation",
    "get_computation_for_broadcast_form",
    "get_computation_for_map_reduce_form",
    "get_map_reduce_form_for_computation",
    "get_state_initialization_computation",
]


@dataclass(frozen=True)
class BroadcastForm:
    """The server computes a context from its data; each client runs `client_processing(context, data)`."""

    compute_server_context: ConcreteComputation
    client_processing: ConcreteComputation
    server_data_label: str | None = None
    client_data_label: str | None = None


@dataclass(frozen=True)
class MapReduceForm:
    """One round, from (state, client data) to (state, output).

    The server broadcasts `prepare(state)`. Each client's `work(data, broadcast)` gives four parts:
    one for `zero`, `accumulate`, `merge` and `report`, and one for each secure sum, whose bounds the
    next three give. `update(state, the four results)` ends the round.
    """

    type_signature: FunctionType
    prepare: ConcreteComputation
    work: ConcreteComputation
    zero: ConcreteComputation
    accumulate: ConcreteComputation
    merge: ConcreteComputation
    report: ConcreteComputation
    secure_sum_bitwidth: ConcreteComputation
    secure_sum_max_input: ConcreteComputation
    secure_modular_sum_modulus: ConcreteComputation
    update: ConcreteComputation


class _Round:
    """A computation of (server data, client data), in normal form."""

    def __init__(self, computation: ConcreteComputation) -> None:
        parameter = computation.type_signature.parameter
        if not isinstance(parameter, StructType) or [
            getattr(part, "placement", None) for part in parameter
        ] != [SERVER, CLIENTS]:
            raise TypeError(
                "A form takes one value at SERVER and one at CLIENTS, but this computation takes "
                f"{parameter}."
            )
        self.program = normalize(
            reduce_all(computation.node, keep=intrinsics.SECURE_SUMS), keep=intrinsics.SECURE_SUMS
        )
        self.server_type, self.client_type = (part.member for part in parameter)
        self.server, self.client = ir.split_fields(parameter, list(self.program.parameters))
        self._steps = with_random_ids(self.program.steps)
        self.cutter = Cutter(self._steps)

    def piece(self, *arguments: Any) -> ConcreteComputation:
        return ConcreteComputation(self.cutter.graph(*arguments), arguments[0])

    def broadcast_for(self, client_results: list[Var]) -> list[Var]:
        """The server's values that clients read in order to compute these."""
        at_clients = [step for step in self._steps if isinstance(step, steps.Local) and step.at_clients]
        needed = steps.undefined(steps.live_steps(at_clients, client_results), client_results, self.client)
        return varying(needed)


def get_broadcast_form_for_computation(computation: ConcreteComputation) -> BroadcastForm:
    """Takes a computation from (server data, client data) to a value at the clients, with no aggregation."""
    whole, signature = _Round(computation), computation.type_signature
    if getattr(signature.result, "placement", None) is not CLIENTS:
        raise TypeError(f"A broadcast form ends at CLIENTS, but this computation returns {signature.result}.")
    results = list(whole.program.results)
    context = whole.broadcast_for(results)
    client_parameter = StructType(
        {"context_at_clients": flat_type(context), "client_data": whole.client_type}
    )
    return BroadcastForm(
        whole.piece("compute_server_context", whole.server_type, whole.server, flat_type(context), context),
        whole.piece(
            "client_processing", client_parameter, context + whole.client, signature.result.member, results
        ),
        *structure.name_list_with_nones(signature.parameter),
    )


def get_computation_for_broadcast_form(form: BroadcastForm) -> ConcreteComputation:
    server = form.server_data_label, at_server(form.compute_server_context.type_signature.parameter)
    clients = form.client_data_label, at_clients(form.client_processing.type_signature.parameter[1])

    @federated_computation(StructType([server, clients]))
    def computation(argument: Value) -> Value:
        context = frontend.federated_broadcast(federated_map(form.compute_server_context, argument[0]))
        return federated_map(form.client_processing, (context, argument[1]))

    return computation


def get_map_reduce_form_for_computation(computation: ConcreteComputation) -> MapReduceForm:
    """Takes a computation from (state, client data) to (state, output), such as a process's `next`."""
    whole, signature = _Round(computation), computation.type_signature
    if (
        not isinstance(signature.result, StructType)
        or [getattr(part, "placement", None) for part in signature.result] != [SERVER] * 2
    ):
        raise TypeError(
            f"A MapReduce form returns two values at SERVER, but this computation returns {signature.result}."
        )
    merged = MergedAggregate(calls_of(intrinsics.AGGREGATE, whole.program))
    secure = [calls_of(definition, whole.program) for definition in intrinsics.SECURE_SUMS]
    values, bounds = zip(*map(secure_operands, secure), strict=True)
    sent = [merged.sent, *values]
    received = [
        merged.client_pass.outputs,
        *([var for call in calls for var in call.outputs] for calls in secure),
    ]
    sent_vars, received_vars = ([var for part in parts for var in part] for parts in (sent, received))
    sent_type, received_type = (StructType(list(map(flat_type, parts))) for parts in (sent, received))
    context = whole.broadcast_for(sent_vars)
    pieces = [
        whole.piece("prepare", whole.server_type, whole.server, flat_type(context), context),
        whole.piece(
            "work",
            StructType([whole.client_type, flat_type(context)]),
            whole.client + context,
            sent_type,
            sent_vars,
        ),
        whole.piece("zero", None, [], merged.partial, merged.client_pass.zero),
        *map(ConcreteComputation, (merged.accumulate(), merged.merge(whole.cutter), merged.report)),
        *(whole.piece("bound", None, [], flat_type(bound), bound) for bound in bounds),
        whole.piece(
            "update",
            StructType([whole.server_type, received_type]),
            whole.server + received_vars,
            without_placements(signature.result),
            whole.program.results,
        ),
    ]
    return MapReduceForm(signature, *pieces)


def get_computation_for_map_reduce_form(form: MapReduceForm) -> ConcreteComputation:
    @federated_computation(form.type_signature.parameter)
    def computation(argument: Value) -> Any:
        state, data = argument
        sent = federated_map(
            form.work, (data, frontend.federated_broadcast(federated_map(form.prepare, state)))
        )
        received = (
            frontend.federated_aggregate(sent[0], form.zero(), form.accumulate, form.merge, form.report),
            frontend.federated_secure_sum_bitwidth(sent[1], form.secure_sum_bitwidth()),
            frontend.federated_secure_sum(sent[2], form.secure_sum_max_input()),
            federated_secure_modular_sum(sent[3], form.secure_modular_sum_modulus()),
        )
        result: Any = form.type_signature.result
        return build_container(
            result.python_container,
            list(
                zip(
                    structure.name_list_with_nones(result),
                    federated_map(form.update, (state, received)),
                    strict=True,
                )
            ),
        )

    return computation


def check_computation_compatible_with_map_reduce_form(computation: ConcreteComputation) -> None:
    get_map_reduce_form_for_computation(computation)


def get_state_initialization_computation(initialize: ConcreteComputation) -> ConcreteComputation:
    """A process's `initialize` as one graph with no placements."""
    return ConcreteComputation(strip_placement(initialize.node)[0], "initialize")


advise_in_module(__name__)
