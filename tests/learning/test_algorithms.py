"""Each algorithm against a few lines of NumPy from its paper, over three rounds with uneven clients."""

import keras
import numpy as np
import pytest
import tensorflow as tf

import tff_lite as tff
from tests.learning import regression as r
from tests.learning.regression import ARRAYS, COHORTS, START, assert_close, descend, gradient, mean, trained
from tff_lite.learning import algorithms
from tff_lite.learning.optimizers import build_adam, build_sgdm

RATE = 0.05
SGD = build_sgdm(RATE)


@pytest.fixture(scope="module")
def model():
    return r.linear()


def test_fed_avg_with_server_momentum(model):
    w, velocity = START, 0
    for ids in COHORTS:
        velocity = 0.9 * velocity + mean([w - descend(w, i, RATE) for i in ids], ids)
        w = w - 0.7 * velocity

    assert_close(trained(algorithms.build_weighted_fed_avg(model, SGD, build_sgdm(0.7, 0.9))), w)


def test_unweighted_fed_adam(model):
    w, m, v = START, 0, 0
    for t, ids in enumerate(COHORTS, 1):
        delta = np.mean([w - descend(w, i, RATE) for i in ids], 0)
        m, v = 0.9 * m + 0.1 * delta, 0.99 * v + 0.01 * delta**2
        w = w - 0.1 * np.sqrt(1 - 0.99**t) / (1 - 0.9**t) * m / (np.sqrt(v) + 1e-3)

    server = build_adam(0.1, 0.9, 0.99, 1e-3)
    assert_close(trained(algorithms.build_unweighted_fed_avg(model, SGD, server)), w)


def test_schedules_follow_the_round_even_a_skipped_one_and_are_logged(model):
    cohorts, client_rates, server_rates = ["abc", [], "bc"], [0.06, 0.03, 0.02], [1.0, 0.5, 0.25]
    w = START
    for t in 0, 2:
        ids = cohorts[t]
        w = w - server_rates[t] * mean([w - descend(w, i, client_rates[t]) for i in ids], ids)
    process = algorithms.build_weighted_fed_avg_with_optimizer_schedule(
        model,
        lambda t: 0.06 / tf.cast(t + 1, tf.float32),
        build_sgdm,
        keras.optimizers.SGD(keras.optimizers.schedules.ExponentialDecay(1.0, 1, 0.5)),
    )

    state, history = r.train(process, cohorts)

    assert_close(r.vector(state.global_model_weights.trainable), w)
    assert_close([metrics["client_work"]["hparams"]["learning_rate"] for metrics in history], client_rates)
    assert_close([metrics["finalizer"]["learning_rate"] for metrics in history], server_rates)


def test_fed_sgd_is_gradient_descent_on_the_pooled_data(model):
    w = START
    for ids in COHORTS:
        w = w - 0.1 * gradient(w, *r.pooled(ids))

    assert_close(trained(algorithms.build_fed_sgd(model)), w)


def test_fed_prox_pulls_towards_the_server(model):
    w = START
    for ids in COHORTS:
        w = mean([descend(w, i, RATE, lambda y, g, w=w: g + 3 * (y - w)) for i in ids], ids)

    assert_close(trained(algorithms.build_weighted_fed_prox(model, 3.0, SGD)), w)


def with_momentum(momentum):
    velocity = np.zeros(3)

    def direction(_, g):
        velocity[:] = momentum * velocity + g
        return velocity

    return direction


@pytest.mark.parametrize(("optimizer", "rho"), [(SGD, 0.0), (keras.optimizers.SGD(RATE, 0.5), 0.5)])
def test_fed_nova(model, optimizer, rho):
    w = START
    for ids in COHORTS:
        steps = np.array([len(r.batches(i)) for i in ids])
        norms = (steps - rho * (1 - rho**steps) / (1 - rho)) / (1 - rho)
        moves = np.array([w - descend(w, i, RATE, with_momentum(rho)) for i in ids])
        w = w - mean(norms, ids) * mean(moves / norms[:, None], ids)

    assert_close(trained(algorithms.build_fed_nova(model, optimizer)), w)


def test_scaffold_remembers_clients_that_sit_out_a_round(model):
    w, c, own = START, np.zeros(3), dict.fromkeys("abc", np.zeros(3))
    for ids in COHORTS:
        ends = {i: descend(w, i, RATE, lambda _, g, i=i, c=c: g - own[i] + c) for i in ids}
        new = {i: own[i] - c + (w - ends[i]) / (len(r.batches(i)) * RATE) for i in ids}
        c = c + sum(new[i] - own[i] for i in ids) / 5
        w = np.mean(list(ends.values()), 0)
        own.update(new)

    state, _ = r.train(algorithms.build_scaffold(model, SGD, num_clients=5))

    assert_close(r.vector(state.global_model_weights.trainable), w)
    assert_close(r.vector(state.client_work["shared"]), c)
    assert_close([r.vector(state.client_work["memory"][i]) for i in "abc"], list(own.values()))


def test_scaffold_with_momentum_still_remembers_the_mean_gradient(model):
    seen, direction = [], with_momentum(0.9)
    descend(START, "c", RATE, lambda w, g: seen.append(g) or direction(w, g))
    process = algorithms.build_scaffold(model, build_sgdm(RATE, 0.9), num_clients=2)

    state, _ = r.train(process, ["c"])

    assert_close(r.vector(state.client_work["memory"]["c"]), np.mean(seen, 0))
    with pytest.raises(Exception, match="`num_clients` must be the whole population"):
        process.next(state, r.cohort("abc"))
    with pytest.raises(ValueError, match="has no id"):
        process.next(state, [r.batches("a")])


@pytest.mark.parametrize("apart", [None, tff.aggregators.MeanFactory()], ids=["together", "apart"])
def test_mime_lite(model, apart):
    w, velocity = START, 0
    for t, ids in enumerate(COHORTS):
        ends = [descend(w, i, RATE / (t + 1), lambda _, g, v=velocity: 0.9 * v + g) for i in ids]
        velocity = 0.9 * velocity + gradient(w, *r.pooled(ids))
        w = mean(ends, ids)
    process = algorithms.build_mime_lite_with_optimizer_schedule(
        model,
        lambda t: RATE / tf.cast(t + 1, tf.float32),
        build_sgdm(1.0, 0.9),
        full_gradient_aggregator=apart,
    )

    assert_close(trained(process), w)


@pytest.mark.parametrize("batched", [False, True])
def test_k_means(batched):
    process = algorithms.build_fed_kmeans(3, (2,), (1, 2), batched=batched)
    state = process.initialize()
    centroids, counts = np.float64(process.get_model_weights(state)), np.ones(3)
    for ids in COHORTS:
        points = r.pooled(ids)[0]
        members = np.eye(3)[np.linalg.norm(points[:, None] - centroids, axis=2).argmin(1)]
        centroids = (counts[:, None] * centroids + members.T @ points) / (counts + members.sum(0))[:, None]
        counts += members.sum(0)
        data = [
            [x for x, _ in r.batches(i)] if batched else list(ARRAYS[i][0]) for i in [*ids, "nan", "empty"]
        ]
        state, metrics = process.next(state, data)

    assert_close(process.get_model_weights(state), centroids)
    assert (metrics["client_work"]["num_examples"], metrics["cohort"]["left_out"]) == (len(points), 2)


BUILDERS = {
    "fed_avg": lambda model, **options: algorithms.build_unweighted_fed_avg(model, SGD, **options),
    "fed_prox": lambda model, **options: algorithms.build_unweighted_fed_prox(model, 1.0, SGD, **options),
    "fed_sgd": algorithms.build_fed_sgd,
    "fed_nova": lambda model, **options: algorithms.build_fed_nova(model, SGD, effective_steps=3, **options),
    "scaffold": lambda model, **options: algorithms.build_scaffold(model, SGD, num_clients=3, **options),
    "mime_lite": lambda model, **options: algorithms.build_unweighted_mime_lite(
        model, build_sgdm(RATE, 0.9), **options
    ),
}


def moving_statistics(client_id):
    moving = np.array([[0.0, 0.0], [1.0, 1.0]])
    for x, _ in r.batches(client_id):
        moving = (moving + np.array([x.mean(0), x.var(0)])) / 2
    return moving


@pytest.mark.parametrize("name", BUILDERS)
def test_statistics_are_averaged_and_unusable_clients_change_nothing(name):
    process = BUILDERS[name](r.normalized(), model_aggregator=tff.aggregators.UnweightedMeanFactory())

    state, _ = r.train(process, ["bc"])
    assert_close(
        state.global_model_weights.non_trainable, (moving_statistics("b") + moving_statistics("c")) / 2
    )

    clean = trained(process, ["bc", "ab"])
    dirty = trained(process, [["b", "nan", "c"], ["nan", "empty"], [], ["empty", "a", "b"]])
    assert_close(dirty, clean)


@pytest.mark.parametrize("name", ["fed_avg", "scaffold", "mime_lite"])
def test_nothing_reaches_the_server_around_a_private_aggregator(name):
    """With a clip of nearly 0 and no noise, whatever went through the aggregator stays as it was."""
    private = tff.aggregators.DifferentiallyPrivateFactory.gaussian_fixed(0.0, 2, clip=1e-7)
    process = BUILDERS[name](r.normalized(), model_aggregator=private)

    before, after = process.initialize(), r.train(process, ["bc"])[0]

    def at_server(state):
        return r.vector(tf.nest.flatten((state.global_model_weights, state.client_work["shared"])))

    assert_close(at_server(after), at_server(before))
    assert np.any(at_server(after) != at_server(before))


def test_statistics_and_control_variates_go_through_a_secure_sum():
    secure = tff.aggregators.UnweightedMeanFactory(tff.aggregators.SecureSumFactory(0.01, -0.01))
    process = BUILDERS["scaffold"](r.normalized(), model_aggregator=secure)

    state, _ = r.train(process, ["c"])

    assert_close(state.global_model_weights.non_trainable[0], [0.01, 0.01])
    assert_close(abs(r.vector(state.client_work["shared"])).max(), 0.01 / 3)


def test_what_cannot_be_done_rightly_is_refused(model):
    private, secure = tff.learning.dp_aggregator(0.1, 100), tff.learning.secure_aggregator()
    plain, kernel = tff.aggregators.MeanFactory(), ["line/kernel"]
    refusals = {
        "effective_steps": lambda: algorithms.build_fed_nova(model, SGD, model_aggregator=private),
        "the same protection": lambda: algorithms.build_weighted_mime_lite(
            model, SGD, model_aggregator=secure, full_gradient_aggregator=plain
        ),
        "build_unweighted_": lambda: algorithms.build_weighted_fed_avg(model, SGD, model_aggregator=private),
        "proximal_strength": lambda: algorithms.build_weighted_fed_prox(model, -1.0, SGD),
        "take no steps": lambda: algorithms.build_fed_sgd(model, local_layers=kernel),
        "nothing to share": lambda: algorithms.build_weighted_fed_avg(model, SGD, local_layers="line"),
        "unchanged": lambda: algorithms.build_weighted_fed_avg_with_optimizer_schedule(
            model, lambda _: 0.1, lambda rate: build_sgdm(rate / 2)
        ),
        "loop_implementation": lambda: algorithms.build_weighted_fed_avg(model, SGD, loop_implementation=1),
    }
    for words, build in refusals.items():
        with pytest.raises((TypeError, ValueError), match=words):
            build()
