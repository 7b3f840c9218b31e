"""Evaluation: TFF's three forms, and the table by client."""

from collections import OrderedDict

import keras
import numpy as np
import pytest
import tensorflow as tf

import tff_lite as tff
from tests.learning import regression as r
from tests.learning.regression import START, assert_close
from tff_lite.learning import algorithms, models
from tff_lite.learning.optimizers import build_sgdm

SPEC = OrderedDict(temp=tf.TensorSpec([None]))


class CountOver(models.VariableModel):
    """Counts the readings above its one weight."""

    input_spec = SPEC
    non_trainable_variables = ()

    def __init__(self):
        self.limit, self.num_over = tf.Variable(0.0), tf.Variable(0.0, trainable=False)

    trainable_variables = property(lambda self: [self.limit])
    local_variables = property(lambda self: [self.num_over])

    def predict_on_batch(self, x, training=True):
        return x > self.limit

    def forward_pass(self, batch_input, training=True):
        over = tf.cast(self.predict_on_batch(batch_input["temp"]), tf.float32)
        self.num_over.assign_add(tf.reduce_sum(over))
        return models.BatchOutput(tf.constant(0.0), over, tf.size(over))

    def report_local_unfinalized_metrics(self):
        return OrderedDict(num_over=self.num_over)

    def metric_finalizers(self):
        return OrderedDict(num_over=tf.identity)

    def reset_metrics(self):
        self.num_over.assign(0.0)


LIMIT = OrderedDict(trainable=[5.0], non_trainable=[])


def readings(*batches):
    return [{"temp": np.float32(batch)} for batch in batches]


def test_stateless_evaluation_takes_plain_lists_and_dictionaries():
    evaluate = tff.learning.build_federated_evaluation(CountOver)
    clients = [readings([1, 10, 2, 7], [6, 11]), readings([9, 12, 13]), readings([1], [22, 23])]

    assert evaluate(LIMIT, clients) == {"eval": {"num_over": 9.0}}
    assert str(evaluate.type_signature) == (
        "(<server_model_weights=<trainable=<float32>,non_trainable=<>>@SERVER,"
        "federated_dataset={<temp=float32[?]>*}@CLIENTS> -> <eval=<num_over=float32>>@SERVER)"
    )


def test_local_evaluation():
    weights_type = models.weights_type_from_model(CountOver)
    evaluate = tff.learning.build_local_evaluation(CountOver, weights_type, tff.to_type(SPEC))

    result = evaluate(incoming_model_weights=LIMIT, dataset=readings([1, 10, 2, 8], [6, 11]))

    assert result == {"local_outputs": {"num_over": 4.0}, "num_examples": 6}
    assert result["num_examples"].dtype == np.int64


def loss(w, ids):
    return np.mean(r.errors(w, *r.pooled(ids)) ** 2)


def test_the_evaluation_process_keeps_totals_over_rounds():
    process = algorithms.build_fed_eval(r.linear())

    _, history = r.train(process, ["ab", ["c", "empty"]])

    metrics = history[1]["client_work"]["eval"]
    assert_close(metrics["current_round_metrics"]["loss"], loss(START, "c"))
    assert_close(metrics["total_rounds_metrics"]["loss"], loss(START, "abc"))


def test_a_row_for_each_client_with_pooled_unweighted_and_worst_figures():
    network = r.linear().keras_model
    model = models.from_keras_model(network, "mse", r.SPEC, metrics=[keras.metrics.CosineSimilarity(axis=1)])
    evaluate, losses = algorithms.build_evaluation_by_client(model), {i: loss(START, i) for i in "abc"}

    report = evaluate(model.initial_weights, r.DATA.select(["a", "empty", "b", "c"]))

    assert {i: report.clients[i]["loss"] for i in "abc"} == pytest.approx(losses)
    assert np.isnan(report.clients["empty"]["loss"])
    assert_close(
        [report.pooled["loss"], report.unweighted["loss"]], [loss(START, "abc"), np.mean([*losses.values()])]
    )
    assert report.worst_clients["loss"] == max(losses, key=losses.get)
    assert report.worst["cosine_similarity"] == min(report.clients[i]["cosine_similarity"] for i in "abc")
    assert list(report.to_dataframe().index[3:]) == ["c", "(pooled)", "(unweighted)", "(worst)"]
    assert evaluate(model.initial_weights, r.cohort(["a", "nan"])).worst_clients["loss"] == "nan"
    with pytest.raises(ValueError, match="nothing to evaluate"):
        evaluate(model.initial_weights, r.cohort(["empty"]))


def test_each_client_is_scored_with_its_own_local_layers():
    model = r.linear()
    process = algorithms.build_weighted_fed_avg(model, build_sgdm(0.05), local_layers="line/bias")
    state, _ = r.train(process, ["ab"])

    report = algorithms.build_evaluation_by_client(model)(state, r.cohort("bc"))

    kernel = r.vector(state.global_model_weights.trainable)[:2]
    assert_close(report.clients["b"]["loss"], loss(np.r_[kernel, r.descend(START, "b", 0.05)[2]], "b"))
    assert_close(report.clients["c"]["loss"], loss(np.r_[kernel, START[2]], "c"))


def test_clients_are_fine_tuned_on_their_own_data_whatever_its_order():
    model = r.linear()
    evaluate = algorithms.build_evaluation_by_client(model, build_sgdm(0.05))
    test = {"a": r.DATA["b"], "c": r.DATA["a"]}

    report = evaluate(model.initial_weights, test, fine_tune_on=r.cohort("cba"))

    assert_close(report.clients["a"]["loss"], loss(r.descend(START, "a", 0.05), "b"))
    assert_close(report.clients["c"]["loss"], loss(r.descend(START, "c", 0.05), "a"))
    with pytest.raises(ValueError, match=r"no data for the clients \['c'\]"):
        evaluate(model.initial_weights, test, fine_tune_on=r.cohort("a"))
    with pytest.raises(TypeError, match="fine_tune_on"):
        evaluate(model.initial_weights, test)
