import pytest

import tff_lite as tff


@pytest.fixture(params=["compiled", "uncompiled", "debug"])
def any_context(request):
    """Runs a test in each way that the language can be executed."""
    options = {"compiled": {}, "uncompiled": {"compile": False}, "debug": {"debug": True}}[request.param]
    with tff.backends.native.local_execution_context(**options):
        yield
