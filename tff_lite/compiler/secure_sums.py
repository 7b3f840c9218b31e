"""The arithmetic of the secure sums: range checks and no silent overflow, but no cryptography.

Clients add their values as int64 limbs of 32 bits, which fewer than 2**31 clients cannot overflow.
"""

import tensorflow as tf

_LIMB_BITS = 32
_LIMB_MASK = 2**_LIMB_BITS - 1
_MAX_BITWIDTH = 62


def _limbs(value: tf.Tensor, dtype: tf.DType) -> tuple[tf.Tensor, ...]:
    """Splits int64 values that are not negative, low limb first."""
    if dtype.size * 8 <= _LIMB_BITS:
        return (value,)
    return value & _LIMB_MASK, tf.bitwise.right_shift(value, _LIMB_BITS)


def _checked(holds: tf.Tensor, value: tf.Tensor, *complaint: object) -> tf.Tensor:
    with tf.control_dependencies([tf.raw_ops.Assert(condition=tf.reduce_all(holds), data=list(complaint))]):
        return tf.identity(value)


def bounded_limbs(value: tf.Tensor, max_input: tf.Tensor) -> tuple[tf.Tensor, ...]:
    wide, limit = tf.cast(value, tf.int64), tf.cast(max_input, tf.int64)
    low, high = tf.reduce_min(wide), tf.reduce_max(wide)
    complaint = ("A secure sum takes values from 0 to", limit, "but got values from", low, "to", high)
    return _limbs(_checked((low >= 0) & (high <= limit), wide, *complaint), value.dtype)


def bitwidth_limbs(value: tf.Tensor, bitwidth: tf.Tensor) -> tuple[tf.Tensor, ...]:
    bits = tf.cast(bitwidth, tf.int64)
    bits = _checked(
        (bits >= 1) & (bits <= _MAX_BITWIDTH),
        bits,
        f"The bitwidth must be from 1 to {_MAX_BITWIDTH}, but is",
        bits,
    )
    return bounded_limbs(value, tf.bitwise.left_shift(tf.constant(1, tf.int64), bits) - 1)


def residue_limbs(value: tf.Tensor, modulus: tf.Tensor) -> tuple[tf.Tensor, ...]:
    wide = tf.uint64 if value.dtype == tf.uint64 else tf.int64
    modulus = tf.cast(modulus, tf.int64)
    fits = (modulus >= 1) & (modulus - 1 <= min(value.dtype.max, tf.int64.max))
    modulus = _checked(
        fits,
        modulus,
        f"The modulus must be positive and its residues fit {value.dtype.name}, but it is",
        modulus,
    )
    return _limbs(tf.cast(tf.cast(value, wide) % tf.cast(modulus, wide), tf.int64), value.dtype)


def bounded_total(sums: tuple[tf.Tensor, ...], _: tf.Tensor, dtype: tf.DType) -> tf.Tensor:
    if len(sums) == 1:
        total, fits = sums[0], sums[0] <= dtype.max
    else:
        high = sums[1] + tf.bitwise.right_shift(sums[0], _LIMB_BITS)
        total = tf.bitwise.left_shift(high, _LIMB_BITS) | (sums[0] & _LIMB_MASK)
        fits = high <= dtype.max >> _LIMB_BITS
    return tf.cast(
        _checked(fits, total, f"The secure sum overflows {dtype.name}. Use a wider dtype or a lower bound."),
        dtype,
    )


def modular_total(sums: tuple[tf.Tensor, ...], modulus: tf.Tensor, dtype: tf.DType) -> tf.Tensor:
    modulus = tf.cast(modulus, tf.int64)

    def add(a: tf.Tensor, b: tf.Tensor) -> tf.Tensor:
        return tf.where(a >= modulus - b, a - (modulus - b), a + b)

    total = sums[0] % modulus
    if len(sums) > 1:  # Shifting would overflow, so double one bit at a time.
        [high] = tf.while_loop(
            lambda _: True, lambda high: [add(high, high)], [sums[1] % modulus], maximum_iterations=_LIMB_BITS
        )
        total = add(total, high)
    return tf.cast(total, dtype)
