"""A faster time loop for Keras's LSTM and GRU layers on a CPU.

Keras projects the input and takes both kernels' gradients at every time step. Here each of those
is one matrix product over all steps, and the loop keeps only what depends on the previous state.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import keras
import tensorflow as tf

Tensors = Sequence[tf.Tensor]


class _Lstm:
    saves, sums = 6, 1  # How many tensors `step` saves, and `back` returns for the sums.

    @staticmethod
    def step(projected: tf.Tensor, recurrent: tf.Tensor, state: Tensors) -> tuple[Tensors, Tensors]:
        """Returns the new state, and what `back` needs."""
        i, f, g, o = tf.split(recurrent + projected, 4, axis=1)
        i, f, g, o = tf.sigmoid(i), tf.sigmoid(f), tf.tanh(g), tf.sigmoid(o)
        carry = f * state[1] + i * g
        squashed = tf.tanh(carry)
        return [o * squashed, carry], [i, f, g, o, state[1], squashed]

    @staticmethod
    def back(saved: Tensors, d_state: Tensors) -> tuple[Tensors, Sequence[tf.Tensor | None]]:
        """Returns the gradients of `projected` and `recurrent`, here one, and of the state's other uses."""
        i, f, g, o, old_carry, squashed = saved
        d_carry = d_state[1] + _through_tanh(squashed, d_state[0] * o)
        d_gates = [
            _through_sigmoid(i, d_carry * g),
            _through_sigmoid(f, d_carry * old_carry),
            _through_tanh(g, d_carry * i),
            _through_sigmoid(o, d_state[0] * squashed),
        ]
        return [tf.concat(d_gates, 1)], [None, d_carry * f]


class _Gru:
    saves, sums = 5, 2

    @staticmethod
    def step(projected: tf.Tensor, recurrent: tf.Tensor, state: Tensors) -> tuple[Tensors, Tensors]:
        (x_z, x_r, x_n), (h_z, h_r, h_n) = tf.split(projected, 3, axis=1), tf.split(recurrent, 3, axis=1)
        z, r = tf.sigmoid(x_z + h_z), tf.sigmoid(x_r + h_r)
        candidate = tf.tanh(x_n + r * h_n)
        gap = state[0] - candidate
        return [candidate + z * gap], [z, r, candidate, h_n, gap]

    @staticmethod
    def back(saved: Tensors, d_state: Tensors) -> tuple[Tensors, Sequence[tf.Tensor | None]]:
        z, r, candidate, h_n, gap = saved
        d_kept = d_state[0] * z
        d_n = _through_tanh(candidate, d_state[0] - d_kept)
        d_gates = [_through_sigmoid(z, d_state[0] * gap), _through_sigmoid(r, d_n * h_n)]
        return [tf.concat([*d_gates, d_n], 1), tf.concat([*d_gates, d_n * r], 1)], [d_kept]


_CELLS: dict[type, Any] = {keras.layers.LSTM: _Lstm, keras.layers.GRU: _Gru}


def fast_inner_loop(layer: keras.Layer) -> Callable[..., Any] | None:
    """Returns a stand-in for `layer.inner_loop`, or None if Keras's own should stay."""
    if type(layer) not in _CELLS or layer.unroll or tf.config.get_visible_devices("GPU"):
        return None
    cell = layer.cell
    is_standard = (
        cell.activation is keras.activations.tanh
        and cell.recurrent_activation is keras.activations.sigmoid
        and getattr(cell, "reset_after", True)
        and cell.compute_dtype in ("float32", "float64")
        and cell.compute_dtype == cell.variable_dtype
        and cell.activity_regularizer is None
    )
    return functools.partial(_inner_loop, layer) if is_standard else None


def _inner_loop(layer: Any, sequences: Any, initial_state: Tensors, mask: Any, training: bool = False) -> Any:
    cell = layer.cell
    if training and (cell.recurrent_dropout or cell.dropout):
        if cell.implementation == 1:  # Each gate has a dropout mask of its own.
            return type(layer).inner_loop(layer, sequences, initial_state, mask, training)
        sequences *= cell.get_dropout_mask(sequences[:, 0])[:, None]

    def time_major(tensor: tf.Tensor) -> tf.Tensor:
        tensor = tf.transpose(tensor, [1, 0, 2])
        return tf.reverse(tensor, [0]) if layer.go_backwards else tensor

    if (mask := keras.tree.flatten(mask)[0]) is not None:
        mask = time_major(tf.cast(mask if mask.shape.rank == 3 else mask[..., None], tf.bool))
    inputs = time_major(tf.cast(sequences, cell.compute_dtype))
    projected = tf.matmul(_rows(inputs), cell.kernel)
    biases = tf.unstack(tf.reshape(cell.bias, [-1, cell.bias.shape[-1]])) if cell.use_bias else []
    if biases:
        projected = tf.nn.bias_add(projected, biases[0])
    projected = tf.reshape(projected, [*keras.ops.shape(inputs)[:2], projected.shape[-1]])
    weights = [tf.convert_to_tensor(cell.recurrent_kernel), *biases[1:]]
    outputs, *state = _recur(_CELLS[type(layer)], projected, weights, keras.tree.flatten(initial_state), mask)
    if mask is not None:
        # At a masked step the output is zero or repeats the last one, of which there may be none.
        shown = mask if layer.zero_output_for_mask else tf.cumsum(tf.cast(mask, tf.int32)) > 0
        outputs = tf.where(shown, outputs, tf.zeros((), outputs.dtype))
    return state[0] if mask is None else outputs[-1], tf.transpose(outputs, [1, 0, 2]), state


def _recur(cell: Any, projected: tf.Tensor, weights: Tensors, start: Tensors, mask: Any) -> Tensors:
    """Returns every step's output, then the final state. `weights` is the kernel and perhaps a bias."""
    steps = keras.ops.shape(projected)[0]
    batch = projected.shape[1]

    def history() -> tf.TensorArray:
        return tf.TensorArray(projected.dtype, steps, clear_after_read=False)

    def forward(t: tf.Tensor, state: Tensors, records: Sequence[tf.TensorArray]) -> Any:
        recurrent = tf.matmul(state[0], weights[0])
        if len(weights) > 1:
            recurrent = tf.nn.bias_add(recurrent, weights[1])
        new, saved = cell.step(tf.gather(projected, t), recurrent, state)
        if mask is not None:
            new = [tf.where(tf.gather(mask, t), *pair) for pair in zip(new, state, strict=True)]
        return t + 1, shaped(new), _written(records, t, [new[0], *saved])

    def shaped(state: Tensors) -> Tensors:
        for tensor in state:
            tensor.set_shape([batch, weights[0].shape[0]])
        return list(state)

    @tf.custom_gradient
    def run(*_: tf.Tensor) -> tuple[Tensors, Callable[..., Tensors]]:
        records = [history() for _ in range(1 + cell.saves)]
        _, end, (written, *saved) = tf.while_loop(
            lambda t, *_: t < steps, forward, (0, shaped(start), records)
        )
        outputs = written.stack()
        outputs.set_shape([*projected.shape[:2], weights[0].shape[0]])

        def gradients(d_outputs: Any, *d_end: Any) -> Tensors:
            d_outputs, *d_last = map(tf.convert_to_tensor, (d_outputs, *d_end))
            # A product with a transposed operand is ten times slower than transposing once.
            transposed = tf.transpose(weights[0])

            def backward(t: tf.Tensor, d_state: Tensors, records: Sequence[tf.TensorArray]) -> Any:
                t -= 1
                d_new = d_state = [d_state[0] + tf.gather(d_outputs, t), *d_state[1:]]
                if mask is not None:
                    is_real = tf.gather(mask, t)
                    d_new = [d * tf.cast(is_real, d.dtype) for d in d_state]
                d_sums, (d_direct, *d_rest) = cell.back([record.read(t) for record in saved], d_new)
                d_hidden = tf.matmul(d_sums[-1], transposed)
                d_old = [d_hidden if d_direct is None else d_hidden + d_direct, *d_rest]
                if mask is not None:
                    d_old = [tf.where(is_real, *pair) for pair in zip(d_old, d_state, strict=True)]
                return t, shaped(d_old), _written(records, t, d_sums)

            loop = tf.convert_to_tensor(steps), shaped(d_last), [history() for _ in range(cell.sums)]
            _, d_start, records = tf.while_loop(lambda t, *_: t > 0, backward, loop)
            d_sums = [tf.ensure_shape(record.stack(), projected.shape) for record in records]
            before = tf.concat([start[0][None], outputs[:-1]], 0)
            d_weights = [tf.matmul(tf.transpose(_rows(before)), _rows(d_sums[-1]))]
            d_weights += [tf.reduce_sum(d_sums[-1], [0, 1]) for _ in weights[1:]]
            return [d_sums[0], *d_weights, *d_start]

        return [outputs, *end], gradients

    return run(projected, *weights, *start)


def _written(records: Sequence[tf.TensorArray], t: tf.Tensor, values: Tensors) -> list[tf.TensorArray]:
    return [record.write(t, value) for record, value in zip(records, values, strict=True)]


def _rows(tensor: tf.Tensor) -> tf.Tensor:
    return tf.reshape(tensor, [-1, tensor.shape[-1]])


def _through_sigmoid(output: tf.Tensor, gradient: tf.Tensor) -> tf.Tensor:
    return tf.raw_ops.SigmoidGrad(y=output, dy=gradient)


def _through_tanh(output: tf.Tensor, gradient: tf.Tensor) -> tf.Tensor:
    return tf.raw_ops.TanhGrad(y=output, dy=gradient)
