"""The sum of values that travel compressed."""

from collections import OrderedDict
from typing import Any, Self

import tensorflow as tf

from tff_lite.aggregators.encoding.encoders import uniform_quantization
from tff_lite.aggregators.encoding.gather import Gather
from tff_lite.aggregators.encoding.payload import BYTES_KEY, payload_size
from tff_lite.aggregators.factory import Outputs, Steps, StepwiseFactory, UnweightedAggregationFactory, mapped
from tff_lite.aggregators.tensors import finite_or_zero, map_leaves, zeros_of
from tff_lite.frontend import (
    Value,
    federated_aggregate,
    federated_broadcast,
    federated_client_ids,
    federated_client_states,
    federated_eval,
    federated_load,
    federated_store,
    federated_sum,
    federated_zip,
    tf_computation,
)
from tff_lite.types import SERVER, Type, without_placements


class EncodedSumFactory(StepwiseFactory, UnweightedAggregationFactory):
    """Encodes at the clients, and decodes and sums at the server. Put it in a `MeanFactory` for a mean.

    `encoder_fn` maps each tensor's `tf.TensorSpec` to a `tensor_encoding` `Encoder` or `GatherEncoder`, as
    the recipes in `tff.aggregators.encoders` do. An encoder, or a structure of them, also serves. The
    measurement `encoded_bytes` is the size of all that the clients sent.

    With `error_feedback`, each client keeps what its encoding lost and adds it to the next value that
    it sends (Stich et al. 2018). That is meant for top-k, and holds one value for every client seen.
    """

    def __init__(self, encoder_fn: Any, *, error_feedback: bool = False) -> None:
        self._encoders, self._error_feedback = encoder_fn, error_feedback

    @classmethod
    def quantize_above_threshold(
        cls, quantization_bits: int = 8, threshold: int = 20000, *, seed: int = 0
    ) -> Self:
        """Quantizes, without bias, each tensor of more than `threshold` entries."""
        return cls(uniform_quantization(quantization_bits, threshold=threshold, seed=seed))

    def _steps(self, value_type: Type, *_: Type) -> Steps:
        gather = Gather(self._encoders, value_type)

        def initialize() -> Value:
            return federated_eval(tf_computation(gather.initial_state), SERVER)

        def send(value: Any, params: Any, client_id: tf.Tensor) -> tuple[Any, tf.Tensor]:
            to_encode, before_sum = params
            payloads, updates = gather.encode(value, to_encode, client_id)
            return (payloads, before_sum, updates), payload_size((payloads, updates))

        def finish(state: Any, total: Any, after_sum: Any) -> tuple[Any, Any]:
            return gather.update_state(state, total), gather.decode_after_sum(total["values"], after_sum)

        def exchange(state: Value, value: Value) -> tuple[Outputs, Value, Value]:
            to_encode, before_sum, after_sum = mapped(gather.get_params, state)
            params = federated_broadcast(federated_zip((to_encode, before_sum)))
            message, size = mapped(send, value, params, federated_client_ids())
            total = federated_aggregate(message, *gather.fold(without_placements(message.type_signature)))
            state, result = mapped(finish, state, total, after_sum)
            return (state, result, OrderedDict({BYTES_KEY: federated_sum(size)})), message, after_sum

        if not self._error_feedback:
            return initialize, lambda state, value: exchange(state, value)[0]

        def loss_of(value: Any, message: Any, after_sum: Any) -> Any:
            received = gather.decode_after_sum((gather.decode_before_sum(*message[:2]), [1]), after_sum)
            return map_leaves(lambda sent, got: finite_or_zero(sent - got), value, received)

        def step(state: Value, value: Value) -> Outputs:
            owed = federated_load(
                state["residuals"], federated_eval(tf_computation(lambda: zeros_of(value_type)), SERVER)
            )
            value = mapped(lambda value, owed: map_leaves(tf.add, value, owed), value, owed)
            (encoders, result, measurements), message, after_sum = exchange(state["encoders"], value)
            residuals = federated_store(
                state["residuals"], mapped(loss_of, value, message, federated_broadcast(after_sum))
            )
            return OrderedDict(encoders=encoders, residuals=residuals), result, measurements

        return lambda: OrderedDict(encoders=initialize(), residuals=federated_client_states(value_type)), step
