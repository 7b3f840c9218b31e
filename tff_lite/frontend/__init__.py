"""The language that users write: decorators, values, operators and contexts."""

from tff_lite.frontend.computations import Computation, ConcreteComputation
from tff_lite.frontend.decorators import federated_computation, tf_computation
from tff_lite.frontend.operators import (
    federated_aggregate,
    federated_among,
    federated_broadcast,
    federated_client_ids,
    federated_client_states,
    federated_eval,
    federated_load,
    federated_map,
    federated_max,
    federated_mean,
    federated_min,
    federated_secure_modular_sum,
    federated_secure_select,
    federated_secure_sum,
    federated_secure_sum_bitwidth,
    federated_select,
    federated_stack,
    federated_store,
    federated_sum,
    federated_value,
    federated_zip,
    sequence_map,
    sequence_reduce,
    sequence_sum,
)
from tff_lite.frontend.values import Value, to_value
