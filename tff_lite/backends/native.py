"""Contexts that run computations."""

from tff_lite.frontend.contexts import local_execution_context, set_local_execution_context

__all__ = ["local_execution_context", "set_local_execution_context"]
