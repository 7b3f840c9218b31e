"""Models and optimizers of every kind, through federated averaging."""

from collections import OrderedDict

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers

import tff_lite as tff
from tests.learning.hand_written import BATCHES, Regression, functional_regression, train_in_numpy
from tests.learning.zoo import RATE, ZOO, Specimen, assert_close, classifier, compiled, floats, labels
from tff_lite.backends.native import local_execution_context
from tff_lite.learning import models, optimizers
from tff_lite.learning.algorithms import build_fed_eval, build_unweighted_fed_avg, build_weighted_fed_avg

SGD = optimizers.build_sgdm(RATE)


def run(process, clients, rounds=1):
    """Returns the weights after each round, and the last round's metrics."""
    state, history = process.initialize(), []
    for _ in range(rounds):
        state, metrics = process.next(state, clients)
        history.append(process.get_model_weights(state))
    return history, metrics["client_work"]


def split(specimen):
    """Two clients, of 5 and 8 examples."""
    batches = list(specimen.dataset.as_numpy_iterator())
    return [batches[:1], batches[1:]]


@pytest.mark.parametrize("name", ZOO)
def test_one_client_at_server_rate_one_matches_keras_fit(name):
    specimen = ZOO[name]()
    start = specimen.wrap().initial_weights

    [weights], _ = run(build_weighted_fed_avg(specimen.wrap(), SGD), [list(specimen.dataset)])

    assert_close(weights, specimen.fit())
    assert not np.allclose(weights.trainable[-1], start.trainable[-1], atol=1e-4)


@pytest.mark.parametrize("name", ["two_heads", "sample_weights", "masked_lstm", "text"])
def test_evaluation_matches_keras_on_the_pooled_data(name):
    specimen = ZOO[name]()

    _, metrics = run(build_fed_eval(specimen.wrap()), split(specimen))

    expected = specimen.model.evaluate(specimen.dataset.rebatch(13), return_dict=True, verbose=0)
    assert_close(metrics["eval"]["current_round_metrics"], expected | {"num_examples": 13, "num_batches": 3})


def test_statistics_are_the_clients_weighted_mean_whatever_the_server_optimizer():
    clients, expected = split(ZOO["nested_batch_norm"]()), 0
    for batches, share in zip(clients, (5 / 13, 8 / 13), strict=True):
        local = ZOO["nested_batch_norm"]().model
        for batch in batches:
            local.train_on_batch(*batch)
        expected += share * np.array(local.non_trainable_weights)

    process = build_weighted_fed_avg(ZOO["nested_batch_norm"]().wrap(), SGD, optimizers.build_adam(5.0))

    assert_close(np.array(run(process, clients)[0][0].non_trainable), expected)


def test_sparse_steps_spare_the_weights_that_other_clients_start_from():
    specimen = ZOO["attention"]()
    process = build_weighted_fed_avg(specimen.wrap(), SGD)
    state, start = process.initialize(), specimen.wrap().initial_weights

    after, _ = process.next(state, [list(specimen.dataset.as_numpy_iterator())] * 40)

    assert_close(process.get_model_weights(state), start, tolerance=0)
    assert_close(process.get_model_weights(after), specimen.fit())


def test_frozen_weights_survive_weight_decay_and_privacy_noise():
    specimen = ZOO["frozen_backbone"]()
    supplied = models.ModelWeights.from_model(specimen.model).convert_variables_to_arrays()
    noise = tff.aggregators.DifferentiallyPrivateFactory.gaussian_fixed(1.0, 2, 1.0)
    decay = keras.optimizers.AdamW(RATE, weight_decay=0.1)
    process = build_unweighted_fed_avg(specimen.wrap(), decay, decay, model_aggregator=noise)

    history, _ = run(process, split(specimen), rounds=10)

    assert_close(process.get_model_weights(process.initialize()), supplied, tolerance=0)
    assert len(supplied.non_trainable) == 6
    assert_close(history[-1].non_trainable, supplied.non_trainable, tolerance=0)


def test_dropout_differs_by_client_round_and_step_and_repeats_with_the_seed():
    # Each step adds its mask to the kernel.
    dense = layers.Dense(1, use_bias=False, kernel_initializer="zeros")
    network = compiled(
        keras.Sequential([keras.Input((200,)), layers.Dropout(0.5), dense]), lambda y, p: -p / 2
    )
    batch = np.ones((1, 200), np.float32), np.zeros((1, 1), np.float32)
    model = models.from_keras_model(network, input_spec=tff.types.infer_type(batch))

    def levels(clients, seed=0):
        history, _ = run(build_weighted_fed_avg(model, optimizers.build_sgdm(1.0), seed=seed), clients, 2)
        return [weights.trainable[0] for weights in history]

    one, two = levels([[batch]])

    assert (set(one.flat), set(two.flat)) == ({0, 1}, {0, 1, 2})
    assert set(levels([[batch, batch]])[0].flat) == {0, 1, 2}
    assert set(levels([[batch], [batch]])[0].flat) == {0, 0.5, 1}
    assert np.array_equal(levels([[batch]])[1], two)
    assert not np.array_equal(levels([[batch]], seed=1)[0], one)


def test_a_keras_optimizer_on_the_client_matches_keras_fit():
    specimen = ZOO["attention"]()
    specimen.model.optimizer = keras.optimizers.SGD(RATE, momentum=0.9, weight_decay=0.1, clipvalue=9.0)

    [weights], _ = run(build_weighted_fed_avg(specimen.wrap(), specimen.model.optimizer), [specimen.dataset])

    assert_close(weights, specimen.fit())


def test_schedules_follow_the_round_on_clients_and_the_server():
    # The gradient is always -1, so a round adds both rates' product for each of its two steps.
    dense = layers.Dense(1, use_bias=False, kernel_initializer="zeros")
    batch = (np.ones((1, 1), np.float32),) * 2
    model = models.from_keras_model(keras.Sequential([dense]), lambda y, p: -p, tff.types.infer_type(batch))
    client = keras.optimizers.SGD(keras.optimizers.schedules.ExponentialDecay(1.0, 1, 0.5))
    server = optimizers.schedule_learning_rate(SGD, lambda n: n + 1)

    history, _ = run(build_weighted_fed_avg(model, client, server), [[batch, batch]], rounds=3)

    assert_close([weights.trainable[0].item() for weights in history], list(np.cumsum([2, 2, 1.5])))


@pytest.mark.parametrize("debug", [False, True])
@pytest.mark.parametrize("build", [Regression, functional_regression])
def test_hand_written_models_match_numpy(build, debug):
    clients = [BATCHES[:1], BATCHES[1:]] * 4
    (first, first_error), (second, second_error) = map(train_in_numpy, clients[:2])

    with local_execution_context(workers=2, debug=debug):
        [weights], metrics = run(build_weighted_fed_avg(build, SGD), clients)

    assert_close(weights.trainable, [(5 * a + 8 * b) / 13 for a, b in zip(first, second, strict=True)])
    assert_close(metrics["train"]["mse"], (5 * first_error + 8 * second_error) / 13)


def test_a_variable_model_may_be_made_of_keras_layers_and_metrics():
    class Wrapper(Regression):
        def __init__(self):
            dense = layers.Dense(1, kernel_initializer=keras.initializers.Constant([[0.5], [-1.0]]))
            self.network = keras.Sequential([keras.Input((2,)), layers.Dropout(1e-9), dense])
            self.error = keras.metrics.Mean()
            self.total, self.count = self.error.variables
            self.last_mean = tf.Variable(0.0, trainable=False)

        trainable_variables = property(lambda self: self.network.trainable_variables)
        non_trainable_variables = property(lambda self: self.network.non_trainable_variables)

        def predict_on_batch(self, x, training=True):
            return self.network(x, training=training) + 0.25

        def record(self, errors):
            self.error.update_state(errors)

    [weights], metrics = run(build_weighted_fed_avg(Wrapper, SGD), [BATCHES])

    assert weights.non_trainable == ()
    assert_close((weights.trainable, metrics["train"]["mse"]), train_in_numpy())


def test_keras_optimizers_can_spare_weights_from_decay_by_name():
    specimen = ZOO["nested_batch_norm"]()
    optimizer = specimen.model.optimizer = keras.optimizers.SGD(RATE, weight_decay=0.5)
    optimizer.exclude_from_weight_decay(var_names=["gamma"])
    server = keras.optimizers.SGD(1.0, weight_decay=0.5)
    server.exclude_from_weight_decay(var_names=["kernel", "bias", "gamma", "beta"])

    [weights], _ = run(build_weighted_fed_avg(specimen.wrap(), optimizer, server), [specimen.dataset])

    assert_close(weights, specimen.fit())


def test_a_loaded_model_trains_federatedly(tmp_path):
    specimen = ZOO["text"]()
    models.save(specimen.wrap(), tmp_path)

    [weights], _ = run(build_weighted_fed_avg(lambda: models.load(tmp_path), SGD), [specimen.dataset])

    assert_close(weights, specimen.fit())


def test_a_keras_model_may_be_built_inside_a_computation():
    specimen = Specimen(classifier(), (floats(4), labels()))
    spec = specimen.dataset.element_spec

    def model_fn():
        return models.from_keras_model(classifier(), input_spec=spec, metrics=["accuracy"])

    @tff.tf_computation(models.weights_type_from_model(model_fn), spec)
    def loss_of(weights, batch):
        model = model_fn()
        weights.assign_weights_to(model)
        return model.forward_pass(batch).loss

    loss = loss_of(specimen.wrap().initial_weights, specimen.data)

    assert_close(loss, specimen.model.evaluate(*specimen.data, verbose=0))


class Thermostat(models.VariableModel):
    """Counts readings above its weight. It has no x or y, no predictions and a constant loss."""

    input_spec = property(lambda self: OrderedDict(temp=tf.TensorSpec([None])))
    trainable_variables = property(lambda self: [self.limit])
    non_trainable_variables = ()
    local_variables = property(lambda self: [self.over])

    def __init__(self):
        self.limit, self.over = tf.Variable(0.0), tf.Variable(0.0, trainable=False)

    def predict_on_batch(self, x, training=True):
        return ()

    def forward_pass(self, batch_input, training=True):
        self.over.assign_add(tf.reduce_sum(tf.cast(batch_input["temp"] > self.limit, tf.float32)))
        return models.BatchOutput(0.0, None, tf.size(batch_input["temp"]))

    def report_local_unfinalized_metrics(self):
        return OrderedDict(num_over=self.over)

    def metric_finalizers(self):
        return OrderedDict(num_over=lambda total: total)


def test_a_variable_model_without_labels_is_evaluated():
    readings = [[[1, 10, 2, 7], [6, 11]], [[9, 12, 13]], [[1], [22, 23]]]
    clients = [[{"temp": np.float32(batch)} for batch in client] for client in readings]
    weights = OrderedDict(trainable=[5.0], non_trainable=[])

    evaluate = tff.learning.build_federated_evaluation(Thermostat)
    local = tff.learning.build_local_evaluation(Thermostat)(weights, clients[0])

    assert str(evaluate.type_signature.result) == "<eval=<num_over=float32>>@SERVER"
    assert evaluate(weights, clients) == {"eval": {"num_over": 9.0}}
    assert local == {"local_outputs": {"num_over": 4.0}, "num_examples": 6}
