"""Sending the model to the clients as it is."""

from typing import Any

from tff_lite.aggregators.factory import nothing
from tff_lite.frontend import Value, federated_broadcast, federated_computation
from tff_lite.learning.templates.processes import DistributionProcess
from tff_lite.templates import MeasuredProcessOutput
from tff_lite.types import at_server


def build_broadcast_process(value_type: Any) -> DistributionProcess:
    """A distributor with no state and no measurements."""

    @federated_computation(at_server(()), at_server(value_type))
    def broadcast(state: Value, value: Value) -> MeasuredProcessOutput:
        return MeasuredProcessOutput(state, federated_broadcast(value), nothing())

    return DistributionProcess(federated_computation(nothing), broadcast)
