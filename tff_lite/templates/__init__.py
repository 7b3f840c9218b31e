"""The shapes that stateful federated programs take."""

from tff_lite.templates import errors
from tff_lite.templates.composition import chain_measured_processes, concatenate_measured_processes
from tff_lite.templates.processes import (
    AggregationProcess,
    EstimationProcess,
    IterativeProcess,
    MeasuredProcess,
    MeasuredProcessOutput,
)
