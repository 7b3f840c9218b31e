"""Tracing and running placement-free functions."""
