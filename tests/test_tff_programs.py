"""Programs in the manner of TensorFlow Federated's tutorials, spelled as their readers would type them."""

from collections import OrderedDict
from typing import Any, NamedTuple

import attrs
import keras
import numpy as np
import pytest
import tensorflow as tf

import tff_lite as tff

FLOATS = tff.FederatedType(np.float32, tff.CLIENTS)
RATE = 0.1


def writers():
    """Three clients of unequal size, whose examples have EMNIST's fields and 2x2 pixels."""
    rng = np.random.default_rng(0)
    examples = {}
    for name, size in ("f0", 8), ("f1", 13), ("f2", 20):
        pixels = rng.normal(size=(size, 2, 2)).astype(np.float32)
        labels = pixels.reshape(size, 4)[:, :3].argmax(1).astype(np.int32)
        examples[name] = OrderedDict(label=labels, pixels=pixels)
    return tff.simulation.datasets.TestClientData(examples)


def preprocess(dataset):
    def flatten(batch):
        return OrderedDict(x=tf.reshape(batch["pixels"], [-1, 4]), y=tf.reshape(batch["label"], [-1, 1]))

    return dataset.batch(5).map(flatten).prefetch(2)


@pytest.fixture(scope="module")
def clients():
    data = writers()
    return [preprocess(data.create_tf_dataset_for_client(name)) for name in data.client_ids]


def network():
    dense = keras.layers.Dense(3, kernel_initializer="zeros")
    return keras.Sequential([keras.layers.InputLayer(shape=(4,)), dense, keras.layers.Softmax()])


@pytest.fixture(scope="module")
def model_fn(clients):
    return lambda: tff.learning.models.from_keras_model(
        network(),
        input_spec=clients[0].element_spec,
        loss=keras.losses.SparseCategoricalCrossentropy(),
        metrics=[keras.metrics.SparseCategoricalAccuracy()],
    )


@pytest.fixture(scope="module")
def functional_model(clients):
    return tff.learning.models.functional_model_from_keras(
        network(),
        loss_fn=keras.losses.SparseCategoricalCrossentropy(),
        input_spec=clients[0].element_spec,
        metrics_constructor=OrderedDict(accuracy=keras.metrics.SparseCategoricalAccuracy),
    )


def kernel_by_hand(clients, weights=(8, 13, 20)):
    """The mean kernel after each client's epoch of SGD on softmax regression, from zero."""
    kernels = []
    for dataset in clients:
        kernel, bias = np.zeros((4, 3)), np.zeros(3)
        for batch in dataset.as_numpy_iterator():
            odds = np.exp(batch["x"] @ kernel + bias)
            error = (odds / odds.sum(1, keepdims=True) - np.eye(3)[batch["y"][:, 0]]) / len(odds)
            kernel, bias = kernel - RATE * batch["x"].T @ error, bias - RATE * error.sum(0)
        kernels.append(kernel)
    return np.average(kernels, axis=0, weights=weights)


def one_round(process, clients):
    result = process.next(process.initialize(), clients)
    return process.get_model_weights(result.state).trainable[0], result.metrics


def sgd(rate=RATE):
    return tff.learning.optimizers.build_sgdm(learning_rate=rate)


def test_the_core_language():
    @tff.federated_computation
    def greet():
        return "Hello, World!"

    @tff.tensorflow.computation(tff.SequenceType(np.float32))
    def local_mean(readings):
        total, count = readings.reduce((0.0, 0), lambda so_far, x: (so_far[0] + x, so_far[1] + 1))
        return total / tf.cast(count, tf.float32)

    @tff.federated_computation(tff.FederatedType(tff.SequenceType(np.float32), tff.CLIENTS))
    def summary(readings):
        means = tff.federated_map(local_mean, readings)
        return tff.federated_mean(means), tff.federated_min(means), tff.federated_max(means)

    assert greet() == b"Hello, World!"
    assert str(local_mean.type_signature) == "(float32* -> float32)"
    assert str(summary.type_signature.parameter) == "{float32*}@CLIENTS"
    assert (str(FLOATS.member), str(FLOATS.placement), FLOATS.all_equal) == ("float32", "CLIENTS", False)
    assert summary([[68.0, 70.0], [71.0], [68.0, 72.0, 70.0]]) == (70, 69, 71)
    assert isinstance(summary, tff.Computation)


def test_federated_averaging_from_sequence_operators(clients):
    batch_type = tff.types.tensorflow_to_type(clients[0].element_spec)
    model_type = tff.to_type(OrderedDict(kernel=(np.float32, [4, 3]), bias=(np.float32, [3])))
    data_type = tff.SequenceType(batch_type)

    @tf.function
    def forward(model, batch):
        predicted = tf.nn.softmax(batch["x"] @ model["kernel"] + model["bias"])
        return -tf.reduce_mean(tf.reduce_sum(tf.one_hot(batch["y"][:, 0], 3) * tf.math.log(predicted), 1))

    @tff.tensorflow.computation(model_type, batch_type)
    def batch_loss(model, batch):
        return forward(model, batch)

    @tff.tensorflow.computation(model_type, batch_type, np.float32)
    def batch_train(initial, batch, rate):
        variables = OrderedDict((k, tf.Variable(name=k, initial_value=v)) for k, v in initial.items())
        optimizer = keras.optimizers.SGD(RATE)

        @tf.function
        def step(variables, batch):
            with tf.GradientTape() as tape:
                loss = forward(variables, batch)
            gradients = tape.gradient(loss, variables)
            optimizer.apply_gradients(
                zip(tf.nest.flatten(gradients), tf.nest.flatten(variables), strict=True)
            )
            return variables

        return step(variables, batch)

    @tff.federated_computation(model_type, np.float32, data_type)
    def local_train(initial, rate, batches):
        @tff.tensorflow.computation(data_type, np.float32)
        def with_rate(dataset, rate):
            return dataset.map(lambda batch: (batch, rate))

        batches = with_rate(batches, rate)

        @tff.federated_computation(model_type, batches.type_signature.element)
        def step(model, batch_and_rate):
            batch, rate = batch_and_rate
            return batch_train(model, batch, rate)

        return tff.sequence_reduce(batches, initial, step)

    @tff.federated_computation(model_type, data_type)
    def local_loss(model, batches):
        loss = tff.federated_computation(lambda batch: batch_loss(model, batch), batch_type)
        return tff.sequence_sum(tff.sequence_map(loss, batches))

    @tff.federated_computation(
        tff.FederatedType(model_type, tff.SERVER),
        tff.FederatedType(np.float32, tff.SERVER),
        tff.FederatedType(data_type, tff.CLIENTS),
    )
    def train(model, rate, data):
        sent = [tff.federated_broadcast(model), tff.federated_broadcast(rate), data]
        return tff.federated_mean(tff.federated_map(local_train, sent))

    zeros = OrderedDict(kernel=np.zeros([4, 3], np.float32), bias=np.zeros([3], np.float32))
    lists = [list(dataset.as_numpy_iterator()) for dataset in clients]

    assert local_loss(zeros, lists[1]) == pytest.approx(3 * np.log(3))
    np.testing.assert_allclose(train(zeros, RATE, lists)["kernel"], kernel_by_hand(clients, None), atol=1e-6)


@pytest.mark.parametrize("kind", ["tff", "keras"])
def test_an_algorithm_of_ones_own_on_a_variable_model(clients, model_fn, kind):
    @attrs.define(eq=False, frozen=True)
    class ServerState:
        weights: Any
        rounds: Any

    @tf.function
    def client_update(model, dataset, server_weights, optimizer):
        weights = model.trainable_variables
        tf.nest.map_structure(lambda variable, value: variable.assign(value), weights, server_weights)
        specs = tf.nest.map_structure(lambda variable: tf.TensorSpec(variable.shape), weights)
        state = optimizer.initialize(specs) if kind == "tff" else ()
        for batch in iter(dataset):
            with tf.GradientTape() as tape:
                outputs = model.forward_pass(batch)
            gradients = tape.gradient(outputs.loss, weights)
            if kind == "tff":
                state, updated = optimizer.next(state, weights, gradients)
                tf.nest.map_structure(lambda variable, value: variable.assign(value), weights, updated)
            else:
                optimizer.apply_gradients(zip(gradients, weights, strict=True))
        return weights

    @tff.tensorflow.computation
    def server_init():
        return ServerState(model_fn().trainable_variables, 0)

    state_type = server_init.type_signature.result
    data_type = tff.SequenceType(tff.types.tensorflow_to_type(model_fn().input_spec))

    @tff.tensorflow.computation(data_type, state_type.weights)
    def train(dataset, weights):
        optimizer = sgd() if kind == "tff" else keras.optimizers.SGD(RATE, momentum=0.0)
        return client_update(model_fn(), dataset, weights, optimizer)

    @tff.tensorflow.computation(state_type, state_type.weights)
    def server_update(state, weights):
        return tff.structure.update_struct(state, weights=weights, rounds=state.rounds + 1)

    @tff.federated_computation(
        tff.FederatedType(state_type, tff.SERVER), tff.FederatedType(data_type, tff.CLIENTS)
    )
    def next_fn(state, data):
        trained = tff.federated_map(train, (data, tff.federated_broadcast(state.weights)))
        return tff.federated_map(server_update, (state, tff.federated_mean(trained)))

    initialize = tff.federated_computation(lambda: tff.federated_eval(server_init, tff.SERVER))
    process = tff.templates.IterativeProcess(initialize_fn=initialize, next_fn=next_fn)
    state = process.next(process.initialize(), clients)

    assert state.rounds == 1
    np.testing.assert_allclose(state.weights[0], kernel_by_hand(clients, None), atol=1e-6)
    network().set_weights(state.weights)


def test_composing_a_process_around_ones_own_client_work(clients, functional_model):
    model, optimizer, templates = functional_model, sgd(), tff.learning.templates

    @tf.function
    def client_update(dataset, initial):
        weights, fixed = initial.trainable, initial.non_trainable
        state = optimizer.initialize(tf.nest.map_structure(tf.TensorSpec.from_tensor, weights))
        examples = 0.0
        for batch in dataset:
            with tf.GradientTape() as tape:
                tape.watch(weights)
                output = model.predict_on_batch(model_weights=(weights, fixed), x=batch["x"], training=True)
                loss = model.loss(output=output, label=batch["y"])
            state, weights = optimizer.next(state, weights, tape.gradient(loss, weights))
            examples += tf.cast(tf.shape(output)[0], tf.float32)
        return templates.ClientResult(
            tf.nest.map_structure(tf.subtract, initial.trainable, weights), examples
        )

    @tff.tensorflow.computation
    def initial_weights():
        return tff.learning.models.ModelWeights(*map(tuple, model.initial_weights))

    weights_type = initial_weights.type_signature.result
    data_type = tff.SequenceType(tff.types.tensorflow_to_type(model.input_spec))
    initialize = tff.federated_computation(lambda: tff.federated_value((), tff.SERVER))

    @tff.federated_computation(
        initialize.type_signature.result,
        tff.FederatedType(weights_type, tff.CLIENTS),
        tff.FederatedType(data_type, tff.CLIENTS),
    )
    def next_fn(state, weights, data):
        update = tff.tensorflow.computation(client_update, data_type, weights_type)
        result = tff.federated_map(update, (data, weights))
        return tff.templates.MeasuredProcessOutput(state, result, tff.federated_value((), tff.SERVER))

    process = templates.compose_learning_process(
        initial_weights,
        templates.build_broadcast_process(weights_type),
        templates.ClientWorkProcess(initialize, next_fn),
        tff.aggregators.MeanFactory().create(weights_type.trainable, tff.TensorType(np.float32)),
        templates.build_apply_optimizer_finalizer(sgd(1.0), weights_type),
    )

    np.testing.assert_allclose(one_round(process, clients)[0], kernel_by_hand(clients), atol=1e-6)


class ScaledSum(tff.aggregators.UnweightedAggregationFactory):
    def __init__(self, inner):
        self._inner = inner

    def create(self, value_type):
        inner = self._inner.create(value_type)
        scale = tff.tensorflow.computation(lambda value, by: tf.nest.map_structure(lambda x: x * by, value))
        unscale = tff.tensorflow.computation(lambda value, by: tf.nest.map_structure(lambda x: x / by, value))

        @tff.federated_computation()
        def initialize():
            return tff.federated_zip((tff.federated_value(1.0, tff.SERVER), inner.initialize()))

        @tff.federated_computation(
            initialize.type_signature.result, tff.FederatedType(value_type, tff.CLIENTS)
        )
        def next_fn(state, value):
            factor, inner_state = state
            factor = tff.federated_map(tff.tensorflow.computation(lambda x: x + 1.0), factor)
            output = inner.next(
                inner_state, tff.federated_map(scale, (value, tff.federated_broadcast(factor)))
            )
            return tff.templates.MeasuredProcessOutput(
                state=tff.federated_zip((factor, output.state)),
                result=tff.federated_map(unscale, (output.result, factor)),
                measurements=tff.federated_zip(OrderedDict(scaled=output.result, inner=output.measurements)),
            )

        return tff.templates.AggregationProcess(initialize, next_fn)


def test_an_aggregator_of_ones_own(clients, functional_model):
    factory = ScaledSum(ScaledSum(tff.aggregators.SumFactory()))
    process = factory.create(tff.to_type([(np.float32, (2,)), (np.float32, (1,))]))
    output = process.next(process.initialize(), [[[1.0, 2.0], [3.0]], [[1.0, 1.0], [-5.0]]])

    assert [part.tolist() for part in output.result] == [[2, 3], [-2]]
    assert output.measurements["inner"]["scaled"][1] == -8

    training = tff.learning.algorithms.build_weighted_fed_avg(
        functional_model, sgd(), model_aggregator=tff.aggregators.MeanFactory(value_sum_factory=factory)
    )
    np.testing.assert_allclose(one_round(training, clients)[0], kernel_by_hand(clients), atol=1e-6)


def test_tuned_aggregators_nest(clients, model_fn):
    quantile = tff.aggregators.PrivateQuantileEstimationProcess.no_noise
    bound = quantile(initial_estimate=50.0, target_quantile=0.95, learning_rate=1.0, multiplier=2.0)
    mean = tff.aggregators.MeanFactory(
        value_sum_factory=tff.aggregators.EncodedSumFactory.quantize_above_threshold(
            quantization_bits=12, threshold=5
        ),
        weight_sum_factory=tff.aggregators.SecureSumFactory(upper_bound_threshold=bound),
    )
    clipping = tff.aggregators.clipping_factory(
        clipping_norm=quantile(initial_estimate=1.0, target_quantile=0.8, learning_rate=0.2),
        inner_agg_factory=mean,
    )
    zeroing = tff.aggregators.zeroing_factory(zeroing_norm=1000, inner_agg_factory=clipping)
    process = tff.learning.algorithms.build_weighted_fed_avg(
        model_fn, client_optimizer_fn=sgd(), server_optimizer_fn=sgd(1.0), model_aggregator=zeroing
    )

    kernel, metrics = one_round(process, clients)

    np.testing.assert_allclose(kernel, kernel_by_hand(clients), atol=1e-4)
    assert metrics["aggregator"]["zeroing"]["clipped_count"] == 0


def test_private_training_on_client_ids(clients, model_fn):
    data = writers().preprocess(preprocess)
    process = tff.learning.algorithms.build_unweighted_fed_avg(
        model_fn,
        client_optimizer_fn=sgd(),
        server_optimizer_fn=tff.learning.optimizers.build_sgdm(1.0, momentum=0.9),
        model_aggregator=tff.aggregators.DifferentiallyPrivateFactory.gaussian_fixed(0.0, 3, clip=10.0),
    )
    on_ids = tff.simulation.compose_dataset_computation_with_iterative_process(
        data.dataset_computation, process
    )

    state = on_ids.next(on_ids.initialize(), data.client_ids).state

    kernel = process.get_model_weights(state).trainable[0]
    np.testing.assert_allclose(kernel, kernel_by_hand(clients, None), atol=1e-6)
    assert data.element_type_structure == clients[0].element_spec


def test_sparse_updates_of_selected_rows():
    keys_type = tff.TensorType(np.int32, [2])
    table_type = tff.TensorType(np.float32, [4, 2])
    gather = tff.tensorflow.computation(lambda table, key: tf.gather(table, key), table_type, np.int32)

    @tff.tensorflow.computation
    def doubled(keys, rows):
        stacked = rows.batch(2).get_single_element()
        return tf.cast(keys, tf.int64), 2 * stacked

    @tff.tensorflow.computation
    def accumulate(total, update):
        return tf.tensor_scatter_nd_add(total, update[0][:, None], update[1])

    @tff.federated_computation(
        tff.FederatedType(table_type, tff.SERVER), tff.FederatedType(keys_type, tff.CLIENTS)
    )
    def update(table, keys):
        rows = tff.federated_select(keys, tff.federated_value(4, tff.SERVER), table, gather)
        zero = tff.tensorflow.computation(lambda: tf.zeros([4, 2]))()
        add = tff.tensorflow.computation(lambda a, b: a + b)
        report = tff.tensorflow.computation(lambda total: total)
        return rows, tff.federated_aggregate(
            tff.federated_map(doubled, (keys, rows)), zero, accumulate, add, report
        )

    table = np.arange(8, dtype=np.float32).reshape(4, 2)
    rows, total = update(table, [[0, 3], [3, 1]])

    np.testing.assert_array_equal(list(rows[1]), table[[3, 1]])
    np.testing.assert_array_equal(total, table * [[2], [2], [0], [4]])


def test_random_noise_is_fresh_unless_its_seed_is_state():
    @tff.tensorflow.computation
    def unseeded():
        return tf.random.normal([])

    @tff.tensorflow.computation(tff.TensorType(np.int64, [2]))
    def seeded(seed):
        return tf.random.stateless_normal([], seed), seed + 1

    @tff.tensorflow.computation(np.int32)
    def from_generator(seed):
        generator = tf.random.Generator.from_seed(seed)
        return generator.normal([]), generator.normal([])

    @tff.federated_computation(FLOATS)
    def at_clients(_):
        return tff.federated_eval(unseeded, tff.CLIENTS)

    first, seed = seeded([1, 2])

    assert len({*at_clients([0.0] * 3), *at_clients([0.0] * 3), unseeded(), unseeded()}) == 8
    assert first == seeded([1, 2])[0] != seeded(seed)[0]
    assert from_generator(1) == from_generator(1)
    assert len({*from_generator(1), *from_generator(2)}) == 4


class Variables(NamedTuple):
    kernel: Any
    bias: Any
    examples: Any
    loss_sum: Any


class SoftmaxRegression(tff.learning.models.VariableModel):
    def __init__(self):
        self._variables = Variables(
            tf.Variable(lambda: tf.zeros((4, 3)), name="kernel"),
            tf.Variable(lambda: tf.zeros(3), name="bias"),
            tf.Variable(0.0, trainable=False),
            tf.Variable(0.0, trainable=False),
        )

    trainable_variables = property(lambda self: list(self._variables[:2]))
    non_trainable_variables = property(lambda self: [])
    local_variables = property(lambda self: list(self._variables[2:]))
    input_spec = property(
        lambda self: OrderedDict(x=tf.TensorSpec([None, 4], tf.float32), y=tf.TensorSpec([None, 1], tf.int32))
    )

    @tf.function
    def predict_on_batch(self, x, training=True):
        return tf.nn.softmax(tf.matmul(x, self._variables.kernel) + self._variables.bias)

    @tf.function
    def forward_pass(self, batch, training=True):
        predicted, size = self.predict_on_batch(batch["x"]), tf.shape(batch["x"])[0]
        loss = -tf.reduce_mean(tf.reduce_sum(tf.one_hot(batch["y"][:, 0], 3) * tf.math.log(predicted), 1))
        self._variables.examples.assign_add(tf.cast(size, tf.float32))
        self._variables.loss_sum.assign_add(loss * tf.cast(size, tf.float32))
        return tff.learning.models.BatchOutput(loss, tf.argmax(predicted, 1), size)

    @tf.function
    def report_local_unfinalized_metrics(self):
        _, _, examples, loss_sum = self._variables
        return OrderedDict(num_examples=[examples], loss=[loss_sum, examples])

    def metric_finalizers(self):
        return OrderedDict(num_examples=tf.function(lambda x: x[0]), loss=tf.function(lambda x: x[0] / x[1]))

    @tf.function
    def reset_metrics(self):
        for variable in self.local_variables:
            variable.assign(tf.zeros_like(variable))


def test_training_and_evaluating_a_hand_written_model(clients):
    training = tff.learning.algorithms.build_weighted_fed_avg(SoftmaxRegression, client_optimizer_fn=sgd())
    evaluation = tff.learning.algorithms.build_fed_eval(SoftmaxRegression)
    state, metrics = training.next(training.initialize(), clients)
    weights = training.get_model_weights(state)

    before = evaluation.next(evaluation.initialize(), clients).metrics["client_work"]["eval"]
    after = evaluation.next(evaluation.set_model_weights(evaluation.initialize(), weights), clients).metrics

    np.testing.assert_allclose(weights.trainable[0], kernel_by_hand(clients), atol=1e-6)
    assert metrics["client_work"]["train"]["num_examples"] == 41
    assert before["current_round_metrics"]["loss"] == pytest.approx(np.log(3))
    assert after["client_work"]["eval"]["current_round_metrics"]["loss"] < np.log(3)
    assert "global_model_weights=<" in training.initialize.type_signature.formatted_representation()


def test_fine_tuning_a_character_model():
    class FlatAccuracy(keras.metrics.SparseCategoricalAccuracy):
        def update_state(self, y_true, y_pred, sample_weight=None):
            return super().update_state(
                tf.reshape(y_true, [-1, 1]), tf.reshape(y_pred, [-1, 4]), sample_weight
            )

    table = tf.lookup.StaticHashTable(tf.lookup.KeyValueTensorInitializer(list("abc"), [1, 2, 3]), 0)

    def to_sequences(dataset):
        characters = dataset.map(
            lambda line: table.lookup(tf.strings.bytes_split(line["snippets"]))
        ).unbatch()
        batches = characters.batch(4, drop_remainder=True).shuffle(9).batch(2, drop_remainder=True)
        return batches.map(lambda chunk: (tf.map_fn(lambda x: x[:-1], chunk), chunk[:, 1:]))

    plays = tff.simulation.datasets.TestClientData(
        {"king": {"snippets": ["abcabcabc", "abcabca"]}, "ghost": {"snippets": ["a"]}}
    )
    roles = [to_sequences(plays.create_tf_dataset_for_client(role)) for role in plays.client_ids]
    layers = [keras.layers.Embedding(4, 4), keras.layers.GRU(4, return_sequences=True), keras.layers.Dense(4)]
    pretrained = keras.Sequential([keras.Input((3,), batch_size=2, dtype="int32"), *layers])
    loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)

    def model_fn():
        return tff.learning.models.from_keras_model(
            keras.models.clone_model(pretrained),
            input_spec=roles[0].element_spec,
            loss=loss,
            metrics=[FlatAccuracy(name="accuracy")],
        )

    process = tff.learning.algorithms.build_weighted_fed_avg(model_fn, client_optimizer_fn=sgd(0.0))
    weights = tff.learning.models.ModelWeights(
        trainable=[v.numpy() for v in pretrained.trainable_weights],
        non_trainable=[v.numpy() for v in pretrained.non_trainable_weights],
    )
    result = process.next(process.set_model_weights(process.initialize(), weights), roles)

    expected = np.mean([loss(y, pretrained(x)) for role in roles for x, y in role])
    assert result.metrics["client_work"]["train"]["loss"] == pytest.approx(expected, rel=1e-5)
    process.get_model_weights(result.state).assign_weights_to(pretrained)


@pytest.mark.usefixtures("any_context")
def test_writing_into_a_result_changes_nothing_else():
    vector = tff.TensorType(np.float32, [2])
    zeros = tff.tensorflow.computation(lambda: tf.zeros(2))
    first = tff.tensorflow.computation(lambda x, _: x)

    @tff.federated_computation(tff.FederatedType(vector, tff.SERVER), FLOATS)
    def spread(x, clients):
        return tff.federated_map(first, (tff.federated_broadcast(x), clients))

    argument = np.ones(2, np.float32)
    mine, other = spread(argument, [0.0, 0.0])
    mine += 1
    zeros()[:] = 1

    assert (argument.tolist(), other.tolist(), zeros().tolist()) == ([1, 1], [1, 1], [0, 0])


def test_a_computation_is_an_argument_only_inside_another():
    triple = tff.tensorflow.computation(lambda x: 3 * x, np.int32)
    twice = tff.federated_computation(lambda fn, x: fn(fn(x)), triple.type_signature, np.int32)

    assert tff.federated_computation(lambda: twice(triple, 2))() == 18
    with pytest.raises(TypeError, match="only inside a federated_computation"):
        twice(triple, 2)


def test_a_loop_over_a_dataset_without_tf_function_is_refused():
    def total(dataset):
        result = 0.0
        for x in dataset.batch(2):
            result += tf.reduce_sum(x)
        return result

    with pytest.raises(ValueError, match="decorate total with @tf.function"):
        tff.tensorflow.computation(total, tff.SequenceType(np.float32))
    assert tff.tensorflow.computation(tf.function(total), tff.SequenceType(np.float32))([1, 2, 3]) == 6


@tff.test.with_context(lambda: tff.backends.native.local_execution_context(default_num_clients=3))
def test_a_test_can_bring_its_own_context():
    assert tff.federated_computation(lambda: tff.federated_sum(tff.federated_value(1, tff.CLIENTS)))() == 3


@pytest.mark.parametrize("kind", ["layer", "functional"])
def test_dropout_in_ones_own_client_work_differs_by_client_and_round(kind):
    spec = tf.TensorSpec([None, 64])
    dropping = keras.Sequential([keras.Input((64,)), keras.layers.Dropout(0.5)])
    model = tff.learning.models.functional_model_from_keras(dropping, keras.losses.Huber(), (spec, spec))

    @tff.tensorflow.computation
    def drop(value):
        x = tf.fill([1, 64], value)
        if kind == "layer":
            return keras.layers.Dropout(0.5)(x, training=True)
        return model.predict_on_batch(model.initial_weights, x, training=True)

    run = tff.federated_computation(lambda values: tff.federated_map(drop, values), FLOATS)

    assert len({mask.tobytes() for _ in range(2) for mask in run([1.0, 1.0])}) == 4
