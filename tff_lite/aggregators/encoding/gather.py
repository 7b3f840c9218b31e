"""A structure of gather encoders, as the TensorFlow steps of one federated sum."""

from collections import OrderedDict
from collections.abc import Iterable
from typing import Any

import tensorflow as tf

from tff_lite.aggregators.encoding.binding import gather_encoders
from tff_lite.aggregators.encoding.library import tensor_encoding
from tff_lite.aggregators.encoding.stages import encoding_for
from tff_lite.aggregators.tensors import leaves, map_leaves, rows_type, zeros_of
from tff_lite.frontend import tf_computation
from tff_lite.types import TensorType, Type, to_type, unflatten_as

_Mode = tensor_encoding.core.StateAggregationMode
_COMBINE = {
    _Mode.SUM: tf.add,
    _Mode.MIN: tf.minimum,
    _Mode.MAX: tf.maximum,
    _Mode.STACK: lambda a, b: tf.concat([a, b], 0),
}


class Gather:
    """States, parameters and payloads are tuples with an entry for each tensor of the value.

    Parameters split three ways: to encode, to decode before the sum, and to decode after it. The
    second set rides to the clients and back, as an aggregate cannot read values at the server.
    """

    def __init__(self, encoders: Any, value_type: Type) -> None:
        self._encoders, self._value_type = gather_encoders(encoders, value_type), value_type

    def _each(self, *parts: Iterable[Any]) -> Iterable[tuple[Any, ...]]:
        return zip(self._encoders, *parts, strict=True)

    def initial_state(self) -> Any:
        return tuple(encoder.initial_state() for encoder in self._encoders)

    def get_params(self, state: Any) -> Any:
        params = [encoder.get_params(tuple(own)) for encoder, own in self._each(state)]
        return tuple(tuple(own[part] for own in params) for part in range(3))

    def encode(self, value: Any, params: Any, client_id: tf.Tensor) -> tuple[Any, Any]:
        """Returns the payloads, and the tensors that update the encoders' states."""
        payloads, updates = [], []
        for index, (encoder, tensor, own) in enumerate(self._each(leaves(value), params)):
            with encoding_for(client_id, index):
                payload, update = encoder.encode(tensor, own)
            payloads.append(payload)
            updates.append(update)
        return tuple(payloads), tuple(updates)

    def decode_before_sum(self, payloads: Any, params: Any) -> Any:
        return tuple(encoder.decode_before_sum(*own) for encoder, *own in self._each(payloads, params))

    def decode_after_sum(self, values: Any, params: Any) -> Any:
        parts, count = values
        tensors = (encoder.decode_after_sum(*own, count[0]) for encoder, *own in self._each(parts, params))
        return unflatten_as(self._value_type, tensors)

    def update_state(self, state: Any, total: Any) -> Any:
        """A round without clients has no minimum or mean to learn from, so it changes nothing."""
        updates, (_, count) = total["state_update_tensors"], total["values"]
        updated = tuple(
            encoder.update_state(tuple(own), update) for encoder, own, update in self._each(state, updates)
        )
        return map_leaves(lambda new, old: tf.where(count[0] > 0, new, old), updated, state)

    def fold(self, message_type: Any) -> tuple[Any, Any, Any, Any]:
        """Zero, accumulate, merge and report, for messages of (payloads, parameters, state updates)."""

        def alone(message: Any) -> Any:
            payloads, params, updates = message
            return OrderedDict(
                values=(self.decode_before_sum(payloads, params), tf.ones([1], tf.int32)),
                state_update_tensors=self._by_mode(
                    lambda mode, x: x[None] if mode is _Mode.STACK else x, updates
                ),
            )

        def merge(a: Any, b: Any) -> Any:
            updates = a["state_update_tensors"], b["state_update_tensors"]
            return OrderedDict(
                values=map_leaves(tf.add, a["values"], b["values"]),
                state_update_tensors=self._by_mode(lambda mode, x, y: _COMBINE[mode](x, y), *updates),
            )

        values_type = tf_computation(alone, message_type).type_signature.result["values"]
        updates_type = self._by_mode(
            lambda mode, x: rows_type(x) if mode is _Mode.STACK else x, message_type[2]
        )
        total_type = to_type(OrderedDict(values=values_type, state_update_tensors=updates_type))

        @tf_computation
        def zero() -> Any:
            return OrderedDict(
                values=zeros_of(values_type),
                state_update_tensors=self._by_mode(_neutral, message_type[2]),
            )

        return (
            zero(),
            tf_computation(lambda total, message: merge(total, alone(message)), total_type, message_type),
            tf_computation(merge, total_type, total_type),
            tf_computation(lambda total: total, total_type),
        )

    def _by_mode(self, fn: Any, *updates: Any) -> Any:
        return tuple(
            tuple(map(fn, encoder.state_update_aggregation_modes, *own))
            for encoder, *own in self._each(*updates)
        )


def _neutral(mode: Any, update: TensorType) -> tf.Tensor:
    dtype = update.spec.dtype
    if mode is _Mode.STACK:
        return tf.zeros([0, *update.spec.shape], dtype)
    return tf.fill(
        update.shape, tf.constant({_Mode.SUM: 0, _Mode.MIN: dtype.max, _Mode.MAX: dtype.min}[mode], dtype)
    )
