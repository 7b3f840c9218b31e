import functools

import keras
import numpy as np
import pytest
import tensorflow as tf

from tests.learning.zoo import assert_close, floats, labels
from tff_lite import types
from tff_lite.learning import metrics, models

SCORES = 1 / (1 + np.exp(-floats(2)))
TRUTH = labels(2, classes=2).astype(np.float32)
TRUTH[:3] = 0  # The first client has one class only.
CLIENTS = [slice(3), slice(3, 4), slice(4, 13)]
SPEC = (tf.TensorSpec([None, 2]),) * 2


class Running(keras.Metric):
    def __init__(self, combine, start):
        super().__init__(name="running")
        self.combine, self.start = combine, start
        self.value = self.add_variable((), keras.initializers.Constant(start), name="value")

    def update_state(self, y_true, y_pred, sample_weight=None):
        self.value.assign(self.combine(self.value, y_pred))

    def reset_state(self):
        self.value.assign(self.start)

    def result(self):
        return self.value


def identity_model(chosen):
    network = keras.Sequential([keras.Input((2,)), keras.layers.Identity()])
    return models.from_keras_model(network, "mse", SPEC, metrics=chosen)


def client_states(model):
    weights = model.initial_weights
    forwards = (model.forward(weights, (SCORES[c], TRUTH[c]), training=False, seed=(0, 0)) for c in CLIENTS)
    return [model.update_metrics(model.initial_metrics(), forward) for forward in forwards]


@pytest.mark.parametrize(
    "build",
    [
        keras.metrics.AUC,
        lambda: keras.metrics.AUC(multi_label=True, curve="PR"),
        keras.metrics.Precision,
        lambda: keras.metrics.Recall(thresholds=[0.3, 0.6]),
        lambda: keras.metrics.PrecisionAtRecall(0.5),
        lambda: keras.metrics.F1Score(threshold=0.5),
        lambda: keras.metrics.F1Score("weighted"),
        keras.metrics.R2Score,
        keras.metrics.RootMeanSquaredError,
        keras.metrics.BinaryIoU,
        keras.metrics.FalsePositives,
        metrics.NumExamplesCounter,
        lambda: Running(lambda old, p: keras.ops.maximum(old, keras.ops.max(-p)), -np.inf),
        lambda: Running(lambda old, p: keras.ops.minimum(keras.ops.min(p), old), np.inf),
        lambda: Running(lambda old, p: old - keras.ops.sum(p), 100.0),
    ],
)
def test_merged_metrics_equal_keras_on_the_pooled_data(build):
    metric = build()
    model = identity_model([metric])

    merged = functools.reduce(model.merge_metrics, client_states(model), model.initial_metrics())

    reported = tf.function(model.finalize_metrics, autograph=False)(merged)
    assert_close(reported[metric.name], metric(TRUTH, SCORES))
    assert_close(reported["loss"], np.mean((SCORES - TRUTH) ** 2))
    assert list(reported)[-3:] == ["loss", "num_examples", "num_batches"]
    assert (reported["num_examples"], reported["num_batches"]) == (13, 3)


@pytest.mark.parametrize(
    "combine",
    [
        lambda old, p: 0.9 * old + keras.ops.mean(p),
        lambda old, p: keras.ops.mean(p),
        lambda old, p: old + (keras.ops.mean(p) - old) / 2,
        lambda old, p: keras.ops.maximum(old + keras.ops.sum(p), 1.0),
        lambda old, p: keras.ops.sum(p) - old,
    ],
)
def test_metrics_that_cannot_be_merged_are_refused(combine):
    with pytest.raises(ValueError, match="'running' cannot be combined across clients: its variable 'value'"):
        identity_model([Running(combine, 0.0)])


def test_a_keras_metric_finalizer_reads_the_values_it_is_given():
    finalize = metrics.create_keras_metric_finalizer(keras.metrics.Mean)

    assert finalize([6.0, 4.0]) == 1.5
    with pytest.raises(ValueError, match="has 2 variables, but got 1"):
        finalize([6.0])


def test_the_batch_counter_counts_calls():
    counter = metrics.NumBatchesCounter()
    assert [int(counter(TRUTH, SCORES)) for _ in range(2)] == [1, 2]


def pooled():
    return {
        "precision": keras.metrics.Precision()(TRUTH, SCORES),
        "loss": np.mean((SCORES - TRUTH) ** 2),
        "num_examples": 13,
        "num_batches": 3,
    }


def test_summing_plainly_or_securely_gives_the_pooled_metrics():
    model = identity_model([keras.metrics.Precision(name="precision")])
    finalizers, states = model.metric_finalizers(), client_states(model)
    state_type = types.infer_type(states[0])

    secure = metrics.secure_sum_then_finalize(finalizers, state_type)(states)
    narrow = metrics.secure_sum_then_finalize(finalizers, state_type, {"num_examples": (0, 4)})(states)

    assert_close(metrics.sum_then_finalize(finalizers, state_type)(states), pooled())
    assert secure.pop("secure_sum_measurements")["num_examples"]["secure_upper_clipped_count"] == 0
    assert_close(secure, pooled(), tolerance=3 * 2**-12 / 13)
    assert narrow["num_examples"] == 3 + 1 + 4
    assert narrow["secure_sum_measurements"]["num_examples"]["secure_upper_clipped_count"] == 1


def test_sampling_gives_each_clients_own_metrics():
    model = identity_model([])
    states = client_states(model)

    rows = metrics.finalize_then_sample(model.metric_finalizers(), types.infer_type(states[0]))(states)

    expected = sorted((len(SCORES[c]), np.mean((SCORES[c] - TRUTH[c]) ** 2)) for c in CLIENTS)
    assert_close(sorted(zip(rows["num_examples"], rows["loss"], strict=True)), expected)


def test_the_summing_process_keeps_totals_over_rounds():
    model = identity_model([keras.metrics.Precision(name="precision")])
    states = client_states(model)
    process = metrics.SumThenFinalizeFactory().create(model.metric_finalizers(), types.infer_type(states[0]))

    current, total = process.next(process.next(process.initialize(), states[:2]).state, states[2:]).result

    assert current["num_examples"] == 9
    assert_close(total, pooled())


def test_a_maximum_is_never_summed(tmp_path):
    model = identity_model([Running(lambda old, p: keras.ops.maximum(old, keras.ops.max(p)), 0.0)])
    models.save(model, tmp_path)

    for either in model, models.load(tmp_path):
        with pytest.raises(ValueError, match=r"\['running'\] keep a maximum"):
            metrics.sum_then_finalize(either.metric_finalizers())
