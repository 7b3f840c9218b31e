import numpy as np
import pytest

import tff_lite as tff
from tff_lite.templates import (
    AggregationProcess,
    EstimationProcess,
    IterativeProcess,
    MeasuredProcess,
    MeasuredProcessOutput,
    chain_measured_processes,
    concatenate_measured_processes,
    errors,
)
from tff_lite.types import at_clients, at_server

SERVER_INT, CLIENT_INT = at_server(np.int32), at_clients(np.int32)
traced = tff.federated_computation
zero = traced(lambda: tff.federated_value(0, tff.SERVER))
Output = MeasuredProcessOutput


def scaling(factor):
    return MeasuredProcess(
        zero, traced(lambda state, x: Output(state + 1, x * factor, x), SERVER_INT, SERVER_INT)
    )


@pytest.mark.parametrize(
    ("template", "initialize", "step", "error"),
    [
        (IterativeProcess, zero, lambda state: state, TypeError),
        (
            IterativeProcess,
            traced(lambda x: x, SERVER_INT),
            traced(lambda x: x, SERVER_INT),
            errors.TemplateInitFnParamNotEmptyError,
        ),
        (IterativeProcess, zero, traced(lambda x: x, np.float32), errors.TemplateStateNotAssignableError),
        (IterativeProcess, zero, traced(lambda x: 1.0, SERVER_INT), errors.TemplateStateNotAssignableError),
        (
            MeasuredProcess,
            zero,
            traced(lambda x: (x, x, x), SERVER_INT),
            errors.TemplateNotMeasuredProcessOutputError,
        ),
        (
            AggregationProcess,
            zero,
            traced(lambda x: Output(x[0], x[0], x[0]), [SERVER_INT]),
            errors.TemplateNextFnNumArgsError,
        ),
        (
            AggregationProcess,
            zero,
            traced(lambda s, x: Output(s, s, ()), SERVER_INT, CLIENT_INT),
            errors.AggregationNotFederatedError,
        ),
        (
            AggregationProcess,
            zero,
            traced(lambda s, x: Output(s, x, s), SERVER_INT, CLIENT_INT),
            errors.AggregationPlacementError,
        ),
    ],
)
def test_named_errors(template, initialize, step, error):
    with pytest.raises(error):
        template(initialize, step)


def test_an_estimation_process_reports_and_maps():
    process = EstimationProcess(
        zero,
        traced(lambda s, x: s + tff.federated_sum(x), SERVER_INT, CLIENT_INT),
        traced(lambda s: s, SERVER_INT),
    )
    doubled = process.map(traced(lambda estimate: 2 * estimate, SERVER_INT))
    assert str(process.state_type) == "int32@SERVER"
    assert doubled.report(doubled.next(doubled.initialize(), [1, 2])) == 6


def test_chaining():
    process = chain_measured_processes({"double": scaling(2), "triple": scaling(3)})
    assert process.next(process.initialize(), 5) == (
        {"double": 1, "triple": 1},
        30,
        {"double": 5, "triple": 10},
    )


def test_concatenation():
    process = concatenate_measured_processes({"double": scaling(2), "triple": scaling(3)})
    output = process.next(process.initialize(), {"double": 1, "triple": 10})
    assert (output.result, output.measurements) == ({"double": 2, "triple": 30}, {"double": 1, "triple": 10})
