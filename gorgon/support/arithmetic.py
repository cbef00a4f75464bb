"""Rounding for sizes."""

from typing import TypeVar

_Size = TypeVar("_Size")  # an integer, or an integer expression of a kernel


def ceil_div(size: _Size, unit: int) -> _Size:
    return (size + (unit - 1)) // unit  # type: ignore[operator, return-value]


def round_up(size: int, unit: int) -> int:
    return ceil_div(size, unit) * unit
