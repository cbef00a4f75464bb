"""Runs of rows, each a start and a stop."""

from collections.abc import Iterable, Iterator

import numpy as np

from gorgon.formats.recipes import Run


def consecutive_runs(indices: np.ndarray) -> list[Run]:
    """Returns the fewest runs that give these rows in this order."""
    pieces = np.split(indices, np.flatnonzero(np.diff(indices) != 1) + 1)
    return [(int(piece[0]), int(piece[-1]) + 1) for piece in pieces]


def overlaps(lengths: Iterable[int], start: int, stop: int) -> Iterator[tuple[int, Run]]:
    """Yields the index of each piece that holds some of the rows start..stop, with those rows within it.

    The pieces have the given lengths and lie end to end.
    """
    for index, length in enumerate(lengths):
        if start < length and stop > 0:
            yield index, (max(start, 0), min(stop, length))
        start -= length
        stop -= length
