"""Sending the model to the clients in compressed form, for a builder's `model_distributor`."""

from collections import OrderedDict
from typing import Any

import tensorflow as tf

from tff_lite.aggregators.encoding.payload import BYTES_KEY, payload_size
from tff_lite.aggregators.factory import mapped, nothing
from tff_lite.aggregators.tensors import leaves
from tff_lite.frontend import (
    Value,
    federated_broadcast,
    federated_computation,
    federated_eval,
    federated_zip,
    tf_computation,
)
from tff_lite.learning.models import as_model
from tff_lite.learning.templates import DistributionProcess
from tff_lite.templates import MeasuredProcessOutput
from tff_lite.types import SERVER, at_server, infer_type, leaves_of, to_type, unflatten_as


class EncodedBroadcastProcess(DistributionProcess):
    """Encodes once at the server; each client decodes. The state is each tensor's encoder's.

    Attributes:
        counted_next: `next`, but its measurements give the `encoded_bytes` that one client receives.
    """

    def __init__(self, value_type: Any, encoders: Any) -> None:
        from tff_lite.aggregators.encoding.binding import simple_encoders

        value_type = to_type(value_type)
        bound = simple_encoders(encoders, value_type)

        @tf_computation
        def initial_state() -> Any:
            return unflatten_as(value_type, (encoder.initial_state() for encoder in bound))

        def encode(state: Any, value: Any) -> tuple[Any, Any, tf.Tensor]:
            inputs = zip(bound, leaves(value), leaves_of(state, value_type), strict=True)
            outputs = [encoder.encode(tensor, tuple(own)) for encoder, tensor, own in inputs]
            payloads = tuple(payload for payload, _ in outputs)
            return unflatten_as(value_type, (own for _, own in outputs)), payloads, payload_size(payloads)

        def decode(payloads: Any) -> Any:
            pairs = zip(bound, payloads, strict=True)
            return unflatten_as(value_type, (encoder.decode(payload) for encoder, payload in pairs))

        initialize = federated_computation(lambda: federated_eval(initial_state, SERVER))
        parameters = initialize.type_signature.result, at_server(value_type)

        @federated_computation(*parameters)
        def counted_next(state: Value, value: Value) -> MeasuredProcessOutput:
            state, payloads, size = mapped(encode, state, value)
            received = mapped(decode, federated_broadcast(payloads))
            return MeasuredProcessOutput(state, received, federated_zip(OrderedDict({BYTES_KEY: size})))

        @federated_computation(*parameters)
        def next_fn(state: Value, value: Value) -> MeasuredProcessOutput:
            output = counted_next(state, value)
            return MeasuredProcessOutput(output.state, output.result, nothing())

        super().__init__(initialize, next_fn)
        self.counted_next = counted_next


def build_encoded_broadcast_process(value_type: Any, encoders: Any) -> DistributionProcess:
    """Broadcasts a tensor or a structure of them through `tensor_encoding` encoders.

    `encoders` is a function from a `tf.TensorSpec` to an `Encoder` or `SimpleEncoder`, such as the recipes
    in `tff.aggregators.encoders`; or an encoder, or a structure of them like that of the value.
    """
    return EncodedBroadcastProcess(value_type, encoders)


def build_encoded_broadcast_process_from_model(model_fn: Any, encoder_fn: Any) -> DistributionProcess:
    """`build_encoded_broadcast_process` for the weights of a model, or of a function that returns one."""
    return EncodedBroadcastProcess(infer_type(as_model(model_fn).initial_weights), encoder_fn)
