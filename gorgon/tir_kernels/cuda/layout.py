"""Sizes of the GPU's own layouts. Weights lie as they do for CPUs."""

from gorgon.support.arithmetic import ceil_div, round_up
from gorgon.tir_kernels.ops.attention import CacheShape

GROUP = 32  # inputs
TILE = 8  # rows
GROUP_WORDS = TILE * GROUP // 2  # of a tile of packed rows


def row_words(size: int) -> int:
    """A packed row's share of its tile. The scales take a whole cache line."""
    return ceil_div(size, GROUP) * GROUP // 2 + 4


def cell_size(shape: CacheShape) -> int:
    """A page holds keys and values alike as [cell][element], padded with zeros to what a tensor core takes."""
    return round_up(shape.head_size, 16)
