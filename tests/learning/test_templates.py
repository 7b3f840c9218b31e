"""What every algorithm gets from the shared parts: unusable clients, hooks, local layers, repeatability."""

import subprocess
import sys
from collections import OrderedDict

import keras
import numpy as np
import pytest
import tensorflow as tf

import tff_lite as tff
from tests.learning import regression as r
from tests.learning.regression import START, assert_close, descend, mean, vector
from tff_lite.backends.native import local_execution_context
from tff_lite.learning import algorithms, models, templates
from tff_lite.learning.optimizers import build_sgdm
from tff_lite.simulation.datasets import ClientData

RATE = 0.05
SGD = build_sgdm(RATE)


@pytest.fixture(scope="module")
def with_momentum():
    return algorithms.build_weighted_fed_avg(r.linear(), SGD, build_sgdm(1.0, 0.9))


def test_a_round_is_one_pass_that_keeps_no_client_value(with_momentum):
    [client_pass] = with_momentum.next.plan.passes

    assert client_pass.kept == ()


def test_empty_and_non_finite_clients_are_left_out_and_counted(with_momentum):
    clean, [expected] = r.train(with_momentum, ["ac"])

    state, [metrics] = r.train(with_momentum, [["nan", "a", "empty", "c", "empty"]])

    assert_close(vector(state.global_model_weights.trainable), vector(clean.global_model_weights.trainable))
    assert metrics["client_work"]["train"] == pytest.approx(expected["client_work"]["train"])
    assert metrics["client_work"]["left_out"] == {"empty": 2, "non_finite": 1}
    assert metrics["cohort"] == {"used": 2, "left_out": 3, "skipped": 0}
    assert metrics["bytes"] == {"broadcast": 5 * 12, "upload": 2 * 12}


@pytest.mark.parametrize("ids", [["nan", "empty"], []], ids=["unusable", "no_clients"])
def test_a_round_with_no_usable_client_changes_nothing_and_says_so(with_momentum, ids):
    before, _ = r.train(with_momentum, ["abc"])

    after, metrics = with_momentum.next(before, r.cohort(ids))

    np.testing.assert_equal(after.global_model_weights, before.global_model_weights)
    np.testing.assert_equal(after.finalizer, before.finalizer)
    assert metrics["cohort"] == {"used": 0, "left_out": len(ids), "skipped": 1}


def test_hyperparameters_change_between_rounds(with_momentum):
    state = with_momentum.initialize()
    hparams = with_momentum.get_hparams(state)
    assert hparams["client_work"] == pytest.approx({"learning_rate": RATE})
    hparams["client_work"]["learning_rate"], hparams["finalizer"]["learning_rate"] = 0.01, 0.5

    state, _ = with_momentum.next(with_momentum.set_hparams(state, hparams), r.cohort("c"))

    assert_close(vector(state.global_model_weights.trainable), (START + descend(START, "c", 0.01)) / 2)


def test_data_that_does_not_fit_names_the_client_the_field_and_both_shapes(with_momentum):
    x, y = r.ARRAYS["a"]
    clients = {"good": [(x, y)], "wide": [(x, np.c_[y, y])]}

    with pytest.raises(TypeError, match=r"(?s)(?=.*wide)(?=.*\[1\])(?=.*\[\?,1\])(?=.*\[3,2\])"):
        with_momentum.next(with_momentum.initialize(), clients)


def test_a_hook_changes_or_drops_updates():
    def hook(client_id, update, weight):
        if client_id == "a":
            update, weight = tuple(-2 * part for part in update), 100.0
        elif client_id == "b":
            weight = 0.0
        elif client_id == "twin":
            update = tuple(part / 0 for part in update)
        return update, weight

    process = algorithms.build_weighted_fed_avg(r.linear(), SGD, update_hook=hook)
    clients = {i: r.DATA[i] for i in "abc"} | {"twin": r.DATA["c"]}

    state, metrics = process.next(process.initialize(), clients)

    a, c = (START - descend(START, i, RATE) for i in "ac")
    assert_close(vector(state.global_model_weights.trainable), START - (100 * -2 * a + 14 * c) / 114)
    assert metrics["client_work"]["left_out"] == {"empty": 0, "non_finite": 1, "dropped": 1}


def test_a_hook_must_return_an_update_and_is_refused_under_secure_aggregation():
    model, secure = r.linear(), tff.aggregators.MeanFactory(tff.aggregators.SecureSumFactory(1.0))

    with pytest.raises(TypeError, match="To drop a client, return a weight of 0"):
        algorithms.build_weighted_fed_avg(model, SGD, update_hook=lambda *_: None)
    with pytest.raises(ValueError, match="secure aggregation"):
        algorithms.build_weighted_fed_avg(model, SGD, model_aggregator=secure, update_hook=lambda *a: a[1:])


def test_local_layers_stay_at_their_client_and_survive_the_rounds_that_it_misses():
    kernel, biases = START[:2], dict.fromkeys("abc", START[2])
    for ids in r.COHORTS:
        ends = {i: descend(np.r_[kernel, biases[i]], i, RATE) for i in ids}
        kernel = 0.9 * kernel + (mean([end[:2] for end in ends.values()], ids) - kernel)
        biases.update({i: end[2] for i, end in ends.items()})
    server = build_sgdm(1.0, weight_decay=0.1)
    process = algorithms.build_weighted_fed_avg(r.linear(), SGD, server, local_layers=["line/bias"])

    state, history = r.train(process, [[*ids, "nan"] for ids in r.COHORTS])

    for i, bias in (biases | {"nan": START[2]}).items():
        assert_close(vector(algorithms.client_model_weights(state, i).trainable), [*kernel, bias])
    assert state.global_model_weights.trainable[1] == np.float32(START[2])
    assert history[0]["bytes"]["upload"] == 3 * 2 * 4


def test_fed_bn_keeps_statistics_local_under_scaffold():
    local = [keras.layers.BatchNormalization]
    process = algorithms.build_scaffold(r.normalized(), SGD, num_clients=3, local_layers=local)

    state, [metrics] = r.train(process, ["ab"])

    assert_close(algorithms.client_model_weights(state, "a").non_trainable[0], r.ARRAYS["a"][0].mean(0) / 2)
    assert_close(state.global_model_weights.non_trainable, [[0, 0], [1, 1]])
    assert metrics["bytes"]["upload"] == 2 * 2 * 3 * 4  # The dense layer's update and control variate.


@pytest.mark.parametrize(
    ("build", "floats"),
    [
        (lambda model: algorithms.build_scaffold(model, SGD, num_clients=3), 3 + 3),
        # Besides the weights: a velocity for each, the rate and the momentum.
        (lambda model: algorithms.build_weighted_mime_lite(model, build_sgdm(0.1, 0.9)), 3 + 3 + 2),
    ],
)
def test_an_algorithms_shared_state_counts_as_broadcast(build, floats):
    _, [metrics] = r.train(build(r.linear()), ["ab"])

    assert metrics["bytes"]["broadcast"] == 2 * 4 * floats


def test_a_process_composed_of_a_users_own_parts():
    """Sign descent, written as TFF's tutorials write client work."""
    model = r.linear()
    weights_type, data_type = models.weights_type_from_model(model), tff.SequenceType(r.SPEC)

    @tff.tensorflow.computation(weights_type, data_type)
    def client_update(weights, dataset):
        x, y = dataset.rebatch(100).get_single_element()
        errors = x @ weights.trainable[0] + weights.trainable[1] - y
        signs = tf.sign(tf.transpose(x) @ errors), tf.sign(tf.reduce_sum(errors, 0))
        return templates.ClientResult(signs, tf.cast(tf.shape(x)[0], tf.float32))

    @tff.federated_computation
    def initialize():
        return tff.federated_value((), tff.SERVER)

    placed = [tff.FederatedType(member, tff.CLIENTS) for member in (weights_type, data_type)]

    @tff.federated_computation(initialize.type_signature.result, *placed)
    def next_fn(state, weights, data):
        result = tff.federated_map(client_update, (weights, data))
        seen = tff.federated_zip(OrderedDict(seen=tff.federated_sum(result.update_weight)))
        return tff.templates.MeasuredProcessOutput(state, result, seen)

    parts = [
        tff.tensorflow.computation(lambda: model.initial_weights),
        templates.build_broadcast_process(weights_type),
        templates.ClientWorkProcess(initialize, next_fn),
        tff.aggregators.MeanFactory().create(weights_type.trainable, tff.TensorType(np.float32)),
        templates.build_apply_optimizer_finalizer(build_sgdm(0.1), weights_type),
    ]

    state, [metrics] = r.train(templates.compose_learning_process(*parts), ["abc"])

    signs = [np.sign(r.gradient(START, *r.ARRAYS[i])) for i in "abc"]
    assert_close(vector(state.global_model_weights.trainable), START - 0.1 * mean(signs, "abc"))
    assert metrics["client_work"] == {"seen": 26}
    with pytest.raises(TypeError, match="`model_weights_distributor` must be a DistributionProcess"):
        templates.compose_learning_process(parts[0], parts[2], parts[1], *parts[3:])


def shuffled_runs_with_dropout(seed, *worker_counts):
    keras.utils.set_random_seed(0)
    stack = [
        keras.Input((2,)),
        keras.layers.Dense(16, "relu"),
        keras.layers.Dropout(0.5),
        keras.layers.Dense(1),
    ]
    model = models.from_keras_model(keras.Sequential(stack), "mse", r.SPEC)
    process = algorithms.build_weighted_fed_avg(model, build_sgdm(0.001), seed=seed)
    data = ClientData.from_arrays({i: r.examples(5 + 9 * i, i % 5) for i in range(30)}).shuffle().batch(4)
    for workers in worker_counts:
        with local_execution_context(workers=workers):
            state = process.initialize()
            for round_num in range(3):
                shuffled = data.for_round(round_num, seed=7)
                state, metrics = process.next(state, [shuffled[i] for i in data.client_ids])
                assert metrics["cohort"]["used"] == 30
        yield vector(state.global_model_weights.trainable).tobytes().hex()


def test_one_seed_gives_the_same_bits_for_any_workers_and_in_another_process(request):
    script = "import tff_lite, tests.learning.test_templates as t; print(*t.shuffled_runs_with_dropout(1, 2))"

    def in_new_process():
        command = [sys.executable, "-c", script]
        return subprocess.check_output(command, cwd=request.config.rootpath, text=True).strip()

    [weights] = set(shuffled_runs_with_dropout(1, 1, 2, 7))

    assert in_new_process() == weights
    assert next(shuffled_runs_with_dropout(2, 1)) != weights
