import math
import subprocess
import sys

import numpy as np
import pytest
import tensorflow as tf
from numpy.testing import assert_allclose, assert_array_equal

from tests.aggregators.helpers import aggregate, create, results, vectors
from tests.aggregators.stateful_stage import shifting_encoder
from tff_lite import aggregators as agg
from tff_lite.aggregators import encoders, tensor_encoding
from tff_lite.aggregators.encoding.gather import Gather
from tff_lite.aggregators.encoding.packing import pack, unpack
from tff_lite.aggregators.randomness import dithered
from tff_lite.frontend import federated_computation, tf_computation
from tff_lite.learning.aggregator_recipes import compression_aggregator
from tff_lite.types import to_type

library = tensor_encoding.encoders


@pytest.mark.parametrize("bits", [1, 2, 3, 4, 7, 8, 9, 12, 16, 18, 31])
def test_packing_is_lossless_and_dense(bits):
    for size in 1, 13, 64:
        numbers = np.random.default_rng(size).integers(2**bits, size=size, dtype=np.int32)
        numbers[0] = 2**bits - 1

        packed = pack(numbers, bits)

        assert_array_equal(unpack(packed, bits, tf.TensorShape([size])), numbers)
        assert 0 <= len(packed.numpy().tobytes()) - size * bits / 8 < (3 if size % 8 else 1)


def test_the_dither_is_uniform_and_uncorrelated():
    draws = np.array([dithered(tf.zeros([12]), tf.constant([1, n], tf.int64)) for n in range(1500)])

    assert_allclose(np.sort(draws, 0).T, np.tile(np.linspace(0, 1, 1500), (12, 1)), atol=0.05)
    assert_allclose(np.corrcoef(draws.T), np.eye(12), atol=0.1)


@pytest.mark.parametrize(
    "recipe",
    [
        encoders.uniform_quantization(1),
        encoders.uniform_quantization(8),
        encoders.rotated_quantization(2, 0.3),
    ],
)
def test_errors_are_unbiased_and_independent_across_clients_rounds_and_tensors(recipe):
    [vector] = vectors(1, 203)
    process = create(agg.EncodedSumFactory(recipe), (vector, vector))

    def errors(clients, rounds):
        state = process.initialize()
        for _ in range(rounds):
            output = process.next(state, [(vector, vector)] * clients)
            state = output.state
            yield np.array(output.result, np.float64) - clients * vector

    variance = np.mean(np.square(list(errors(1, 30))))
    total = sum(errors(50, 20))

    # The errors of 1,000 uploads add like a random walk; bias or repetition would make them add in step.
    assert 0.6 < np.mean(total**2) / (1000 * variance) < 1.5
    assert abs(np.corrcoef(*total)[0, 1]) < 0.3


def test_a_seed_repeats_a_recipe():
    def result(seed):
        factory = agg.EncodedSumFactory(encoders.rotated_quantization(2, 0.5, seed=seed))
        return aggregate(factory, vectors(3, 100)).result.tolist()

    assert result(1) == result(1) != result(2)


@pytest.mark.parametrize(
    ("recipe", "size"),
    [
        (encoders.uniform_quantization(8), 1024 + 8),
        (encoders.uniform_quantization(3), 384 + 8),
        (encoders.uniform_quantization(8, threshold=1024), 4096),
        (encoders.rotated_quantization(4, 0.25), 128 + 8 + 8),
        (encoders.top_k(1 / 16), 64 * 4 + 80),
        (encoders.top_k(1 / 16, bits=4), 32 + 8 + 80),
    ],
)
def test_reported_bytes_are_the_payloads_length(recipe, size):
    values, spec = vectors(3, 1024), tf.TensorSpec([1024])
    encoder = library.as_gather_encoder(recipe(spec), spec)
    payload, _ = encoder.encode(values[0], encoder.get_params()[0])

    measured = aggregate(agg.EncodedSumFactory(recipe), values).measurements["encoded_bytes"]

    assert measured == 3 * sum(len(part.numpy().tobytes()) for part in payload.values()) == 3 * size


def test_bytes_are_found_in_any_nesting():
    def bytes_of(factory):
        process = create(factory, (np.zeros(20_001, np.float32), np.zeros(5, np.float32)))
        measurements = process.next.type_signature.result.measurements
        values = [(np.ones(20_001, np.float32), np.ones(5, np.float32))] * 2

        @federated_computation(measurements)
        def find(measurements):
            return (found,) if (found := agg.encoded_bytes(measurements)) is not None else ()

        return find(process.next(process.initialize(), values, [1.0, 1.0]).measurements)

    assert bytes_of(compression_aggregator()) == (2 * (20_001 + 8 + 20),)
    assert bytes_of(agg.MeanFactory()) == ()


@pytest.mark.parametrize("dtype", [np.float16, np.float32, np.float64])
def test_recipes_take_any_float_and_odd_shapes_and_leave_integers_alone(dtype):
    value = (np.linspace(-1, 1, 30).reshape(2, 3, 5), 0.5, np.full(4, 0.25), np.zeros(0))
    value = (*(np.asarray(part, dtype) for part in value), np.int32([7, 1000]))
    for recipe in encoders.rotated_quantization(12), encoders.top_k(1.0, bits=12):
        result = aggregate(agg.EncodedSumFactory(recipe), [value]).result

        for found, sent in zip(result, value, strict=True):
            assert found.dtype == sent.dtype
            assert_allclose(found, sent, atol=4e-3)


def test_top_k_keeps_the_largest_magnitudes():
    values = [np.float32([1, -5, 2, 4]), np.float32([3, 0, -2, 1])]

    assert aggregate(agg.EncodedSumFactory(encoders.top_k(0.5)), values).result.tolist() == [3, -5, -2, 4]


def test_error_feedback_matches_numpy():
    values = np.array(vectors(3, 10))
    owed, expected = np.zeros_like(values), []
    for _ in range(6):
        owed += values
        sent = np.where(abs(owed) >= np.sort(abs(owed))[:, -2:-1], owed, 0)
        owed -= sent
        expected.append(sent.sum(0))

    outputs = aggregate(
        agg.EncodedSumFactory(encoders.top_k(0.2), error_feedback=True), dict(enumerate(values)), rounds=6
    )

    assert_allclose(results(outputs), expected, atol=1e-5)


def test_one_bad_round_does_not_poison_error_feedback():
    process = create(agg.EncodedSumFactory(encoders.top_k(0.5), error_feedback=True), np.float32([1, 2]))

    state = process.next(process.initialize(), {"a": np.float32([math.nan, math.inf])}).state

    assert process.next(state, {"a": np.float32([1, 2])}).result.tolist() == [0, 2]


@pytest.mark.parametrize(
    "encoder", [library.identity(), library.uniform_quantization(12), library.hadamard_quantization(12)]
)
def test_the_librarys_encoders_give_a_weighted_mean(encoder):
    values = vectors(3, 20)
    factory = agg.MeanFactory(agg.EncodedSumFactory(lambda spec: library.as_gather_encoder(encoder, spec)))

    result = aggregate(factory, values, [1.0, 2.0, 3.0]).result

    assert_allclose(result, np.average(values, 0, [1, 2, 3]), atol=5e-3)


def test_a_stateful_encoder_is_updated_in_every_mode():
    values = vectors(40, 4)
    sums = np.sum(values, 1)
    process = create(agg.EncodedSumFactory({"w": shifting_encoder()}), {"w": values[0]})
    clients = [{"w": value} for value in values]

    state = process.next(process.initialize(), clients).state

    assert_allclose(state, [[sums.max(), sums.min(), sums.std(), sums.sum()]], 1e-5)
    assert_allclose(process.next(state, clients).result["w"], np.sum(values, 0), atol=1e-3)
    assert process.next(state, []).state == state


def test_the_accumulator_holds_partly_decoded_values_and_one_count_for_the_whole_structure():
    value_type = to_type([tf.TensorSpec([3]), tf.TensorSpec([2])])
    gather = Gather([library.hadamard_quantization(8), shifting_encoder()], value_type)

    @tf_computation(value_type)
    def message(value):
        to_encode, before_sum, _ = gather.get_params(gather.initial_state())
        payloads, updates = gather.encode(value, to_encode, tf.constant("a"))
        return payloads, before_sum, updates

    *_, report = gather.fold(message.type_signature.result)

    parts, count = report.type_signature.result["values"]
    assert report.type_signature.parameter == report.type_signature.result
    assert list(map(str, (*parts.leaf_types, count))) == ["float32[1,4]", "float32[2]", "int32[1]"]
    assert (
        str(report.type_signature.result["state_update_tensors"])
        == "<<>,<float32,float32,float32[?],float32>>"
    )


GATHER = library.as_gather_encoder(library.identity(), tf.TensorSpec([2]))
VECTOR = tf.TensorSpec([2])


@pytest.mark.parametrize(
    ("given", "value_type", "error", "message"),
    [
        (GATHER, [VECTOR], ValueError, "One GatherEncoder fits one tensor"),
        ([GATHER], VECTOR, TypeError, "must have the structure"),
        ({"a": GATHER}, {"b": VECTOR}, TypeError, "must have the structure"),
        (GATHER, tf.TensorSpec([3]), TypeError, r"float32\[2\] does not fit float32\[3\]"),
        (
            lambda spec: library.as_simple_encoder(library.identity(), spec),
            VECTOR,
            TypeError,
            "or GatherEncoder",
        ),
    ],
)
def test_an_encoder_that_does_not_fit_is_refused(given, value_type, error, message):
    with pytest.raises(error, match=message):
        agg.EncodedSumFactory(given).create(value_type)


def test_encoders_leave_keras_and_the_environment_alone():
    program = """
import os, sys
import tff_lite as tff, tensorflow as tf
before = dict(os.environ)
tff.aggregators.EncodedSumFactory.quantize_above_threshold()
assert dict(os.environ) == before and "tf_keras" not in sys.modules
assert tf.keras.Model.__module__.startswith("keras.")
import tensorflow_model_optimization as whole
from tensorflow_model_optimization.python.core.internal import tensor_encoding
assert whole.sparsity and tensor_encoding is tff.aggregators.tensor_encoding
"""
    subprocess.run([sys.executable, "-c", program], check=True)
