"""The `tff-lite` command."""
