"""An encoding stage of the kind that a user might write, with every way of updating its state."""

import tensorflow as tf

from tff_lite.aggregators import tensor_encoding

Mode = tensor_encoding.core.StateAggregationMode


class Shift(tensor_encoding.core.AdaptiveEncodingStageInterface):
    """Subtracts the last round's sum, which commutes with the sum given the number of summands."""

    name = "shift"
    compressible_tensors_keys = ("values",)
    commutes_with_sum = True
    decode_needs_input_shape = False

    @property
    def state_update_aggregation_modes(self):
        return {"high": Mode.MAX, "low": Mode.MIN, "spread": Mode.STACK, "sum": Mode.SUM}

    def initial_state(self):
        return {name: tf.constant(0.0) for name in self.state_update_aggregation_modes}

    def update_state(self, state, state_update_tensors):
        return state_update_tensors | {"spread": tf.math.reduce_std(state_update_tensors["spread"])}

    def get_params(self, state):
        return {"by": state["sum"]}, {"by": state["sum"]}

    def encode(self, x, encode_params):
        return {"values": x - encode_params["by"]}, dict.fromkeys(self.initial_state(), tf.reduce_sum(x))

    def decode(self, encoded_tensors, decode_params, num_summands=None, shape=None):
        count = 1.0 if num_summands is None else tf.cast(num_summands, tf.float32)
        return encoded_tensors["values"] + count * decode_params["by"]


def shifting_encoder():
    return tensor_encoding.core.EncoderComposer(Shift()).make()
