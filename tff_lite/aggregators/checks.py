"""Checks of the numbers that configure an aggregator."""

import math
import numbers
from typing import Any


def checked_number(
    value: Any, argument: str, low: float = 0, high: float = math.inf, *, low_allowed: bool = False
) -> float:
    """Returns a finite number above `low` (or at it, if allowed) and at most `high`."""
    if not isinstance(value, numbers.Real) or isinstance(value, bool):
        raise TypeError(f"`{argument}` must be a number, but got {value!r}.")
    number = float(value)
    if not (math.isfinite(number) and low <= number <= high) or (number == low and not low_allowed):
        limit = "finite" if high == math.inf else f"at most {high}"
        relation = "at least" if low_allowed else "above"
        raise ValueError(f"`{argument}` must be {relation} {low} and {limit}, but got {value}.")
    return number


def checked_integer(value: Any, argument: str, low: int, high: float = math.inf) -> int:
    if not isinstance(value, numbers.Integral):
        raise TypeError(f"`{argument}` must be an integer, but got {value!r}.")
    checked_number(value, argument, low, high, low_allowed=True)
    return int(value)
