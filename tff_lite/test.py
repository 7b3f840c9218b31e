"""Assertions for testing federated programs."""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np

from tff_lite import types
from tff_lite.ir.intrinsics import Flow
from tff_lite.ir.traversal import called_intrinsics
from tff_lite.missing_names import advise_in_module
from tff_lite.types import Type


def _asserting(check: Callable[[Type], None], other: Type) -> None:
    try:
        check(other)
    except TypeError as error:
        raise AssertionError(str(error)) from None


def assert_type_assignable_from(target_type: Type, source_type: Type) -> None:
    _asserting(target_type.check_assignable_from, source_type)


def assert_types_equivalent(first_type: Type, second_type: Type) -> None:
    _asserting(first_type.check_equivalent_to, second_type)


def assert_types_identical(first_type: Type, second_type: Type) -> None:
    _asserting(first_type.check_identical_to, second_type)


def _assert_aggregation(computation: Any, flow: Flow, expected: bool) -> None:
    """An aggregation of an empty struct sends nothing, so it does not count."""
    found = sorted(
        {
            intrinsic.uri
            for intrinsic in called_intrinsics(computation.node)
            if intrinsic.definition
            and intrinsic.definition.flow is flow
            and intrinsic.type_signature.children()[-1].leaf_types
        }
    )
    if bool(found) != expected:
        kind = "secure" if flow is Flow.SECURELY_TO_SERVER else "unsecure"
        amount, names = "some" if expected else "no", ", ".join(found) or "none"
        raise AssertionError(f"Expected {amount} {kind} aggregation, but found {names}.")


def assert_contains_secure_aggregation(computation: Any) -> None:
    _assert_aggregation(computation, Flow.SECURELY_TO_SERVER, expected=True)


def assert_not_contains_secure_aggregation(computation: Any) -> None:
    _assert_aggregation(computation, Flow.SECURELY_TO_SERVER, expected=False)


def assert_contains_unsecure_aggregation(computation: Any) -> None:
    _assert_aggregation(computation, Flow.TO_SERVER, expected=True)


def assert_not_contains_unsecure_aggregation(computation: Any) -> None:
    _assert_aggregation(computation, Flow.TO_SERVER, expected=False)


def with_context(context_fn: Callable[[], Any]) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    """A decorator that runs a test in the execution context that `context_fn` makes."""

    def decorate(test: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(test)
        def run(*args: Any, **kwargs: Any) -> Any:
            with context_fn():
                return test(*args, **kwargs)

        return run

    return decorate


def zero_argument(found: Type | None) -> Any:
    """A value to call a computation with: zeros and empty strings, in the type's containers."""

    def zero(leaf: Type) -> Any:
        if not isinstance(leaf, types.TensorType):
            raise NotImplementedError(f"There is no zero of type {leaf}.")
        return np.zeros([size or 0 for size in leaf.shape or ()], leaf.dtype)[()]

    return None if found is None else types.build_as(found, zero)


advise_in_module(__name__)
