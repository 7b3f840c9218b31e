"""Measured processes made of others. States and measurements are keyed as the processes are."""

from collections import OrderedDict
from collections.abc import Mapping
from typing import Any

from tff_lite.frontend import Value, federated_computation, federated_zip
from tff_lite.templates.processes import MeasuredProcess, MeasuredProcessOutput


def chain_measured_processes(measured_processes: Mapping[str, MeasuredProcess]) -> MeasuredProcess:
    """Gives each process the result of the one before."""

    def step(state: Value, values: Value) -> MeasuredProcessOutput:
        outputs = OrderedDict()
        for name, process in measured_processes.items():
            outputs[name] = process.next(state[name], values)
            values = outputs[name].result
        return _joined(outputs, values)

    return _process(measured_processes, step, next(iter(_value_types(measured_processes).values())))


def concatenate_measured_processes(measured_processes: Mapping[str, MeasuredProcess]) -> MeasuredProcess:
    """Runs the processes side by side, on values and with results that are keyed as they are."""

    def step(state: Value, values: Value) -> MeasuredProcessOutput:
        outputs = {
            name: process.next(state[name], values[name]) for name, process in measured_processes.items()
        }
        return _joined(outputs, OrderedDict((name, output.result) for name, output in outputs.items()))

    return _process(measured_processes, step, _value_types(measured_processes))


def _value_types(processes: Mapping[str, MeasuredProcess]) -> OrderedDict[str, Any]:
    if not processes:
        raise ValueError("`measured_processes` is empty.")
    for name, process in processes.items():
        if (
            process.next.type_signature.parameter is process.state_type
            or len(process.next.type_signature.parameter) != 2
        ):
            raise TypeError(
                f"The `next` of {name!r} must take a state and one value, but its type is "
                f"{process.next.type_signature}."
            )
    return OrderedDict(
        (name, process.next.type_signature.parameter[1]) for name, process in processes.items()
    )


def _process(processes: Mapping[str, MeasuredProcess], step: Any, value_type: Any) -> MeasuredProcess:
    @federated_computation
    def initialize() -> Value:
        return federated_zip(OrderedDict((name, process.initialize()) for name, process in processes.items()))

    return MeasuredProcess(
        initialize, federated_computation(step, initialize.type_signature.result, value_type)
    )


def _joined(outputs: Mapping[str, Value], result: Any) -> MeasuredProcessOutput:
    def gathered(field: str) -> Value:
        return federated_zip(OrderedDict((name, output[field]) for name, output in outputs.items()))

    return MeasuredProcessOutput(gathered("state"), result, gathered("measurements"))
