"""Evaluates lambdas, blocks and references, so that the executors below see only basic calls."""

from typing import Any

from tff_lite import ir
from tff_lite.compiler.reductions import reduce_all
from tff_lite.executors.protocol import Executor
from tff_lite.ir import Leaves


class ReferenceResolvingExecutor(Executor):
    """A compiled plan has no references left, so it goes straight to `target`."""

    def __init__(self, target: Executor) -> None:
        self._target = target
        self._evaluator = ir.Evaluator(lambda literal: literal.value, target.call)

    def call(self, function: Any, leaves: Leaves) -> Leaves:
        if isinstance(function, ir.Node):
            [function] = self._evaluator.evaluate(reduce_all(function), {})
        return function(leaves) if callable(function) else self._target.call(function, leaves)
