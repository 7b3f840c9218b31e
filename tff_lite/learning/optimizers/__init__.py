"""Optimizers with explicit state, for clients and for the server."""

from tff_lite.learning.optimizers.conversion import as_optimizer, schedule_learning_rate
from tff_lite.learning.optimizers.first_order import (
    build_adagrad,
    build_adam,
    build_adamw,
    build_rmsprop,
    build_sgdm,
    build_yogi,
)
from tff_lite.learning.optimizers.interface import (
    LEARNING_RATE_KEY,
    Optimizer,
    check_weights_gradients_match,
    handle_indexed_slices_gradients,
)
from tff_lite.learning.optimizers.schedules import split_schedule
from tff_lite.missing_names import advise_in_module

__all__ = [
    "LEARNING_RATE_KEY",
    "Optimizer",
    "as_optimizer",
    "build_adagrad",
    "build_adam",
    "build_adamw",
    "build_rmsprop",
    "build_sgdm",
    "build_yogi",
    "check_weights_gradients_match",
    "handle_indexed_slices_gradients",
    "schedule_learning_rate",
    "split_schedule",
]

advise_in_module(__name__)
