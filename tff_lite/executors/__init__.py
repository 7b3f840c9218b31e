"""Executors, which stack:

[tracing] -> [caching] -> reference-resolving -> federating -> thread pool -> eager, one for each device
"""
