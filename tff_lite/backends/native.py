"""Contexts that run computations."""

from tff_lite.frontend.contexts import (
    dask_execution_context,
    local_execution_context,
    set_dask_execution_context,
    set_local_execution_context,
)
from tff_lite.missing_names import advise_in_module

__all__ = [
    "dask_execution_context",
    "local_execution_context",
    "set_dask_execution_context",
    "set_local_execution_context",
]

advise_in_module(__name__)
