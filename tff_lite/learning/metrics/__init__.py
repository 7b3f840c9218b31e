"""Metrics, and ways to combine them across clients."""
