"""Flash-Decoding: where queries alone make too few blocks, several blocks split their context, and a launch merges.

Each split leaves its softmax unnormalised: the peak m of its scores in base 2, the total l of its weights, and its
weighted sum o of the values. The result is sum(o * 2**(m - M)) / sum(l * 2**(m - M)), where M is the highest peak.
"""

import operator
from collections.abc import Callable

from tvm import tirx

from gorgon.tir_kernels.dsl.arrays import Array
from gorgon.tir_kernels.dsl.expressions import Expr, select
from gorgon.tir_kernels.gpu.builder import GpuBuilder
from gorgon.tir_kernels.gpu.launches import Grid
from gorgon.tir_kernels.gpu.limits import WARP, block_threads
from gorgon.tir_kernels.ops.attention import CacheShape

MAX_SPLITS = WARP  # the merge gives each split a lane

_PEAK = 0
_TOTAL = 1


class PartialAttention:
    """The workspace of the splits' results. `split_count` takes a bucket's rows and sequences."""

    def __init__(self, k: GpuBuilder, cache: CacheShape, split_count: Callable[[int, int], int]) -> None:
        self._k = k
        self._cache = cache
        self._split_count = split_count
        # One sequence is split the most.
        parts = [rows * split_count(rows, 1) for rows in k.bounds("rows") if split_count(rows, 1) > 1]
        most_parts = max(parts, default=0)  # by row, and then by split
        self._sums = k.workspace("partial_sums", "float32", most_parts, cache.heads, cache.head_size)
        self._statistics = k.workspace("softmax_statistics", "float32", most_parts, cache.heads, 2)

    def store(self, row: Expr, head: Expr, peak: Expr, total: Expr, store_sums: Callable[[Array], None]) -> None:
        """Stores the result of split `block_z` for one query. A split that saw no cell stores no sums."""
        k = self._k
        part = k.let(row * k.split_count + k.block_z)
        self._statistics[part, head, _PEAK] = peak
        self._statistics[part, head, _TOTAL] = total
        with k.when(total > 0.0):
            store_sums(self._sums.view(part, head))

    def merge(self, result: Array) -> None:
        """Adds the launch that writes result [rows, heads * size], for the buckets that are split.

        A block takes one head of one row, and a thread one element. Each warp works out all the splits' weights.
        """
        k = self._k
        size = self._cache.head_size
        rows = k.scalar("rows")

        def grid(rows: int, sequences: int) -> Grid | None:
            splits = self._split_count(rows, sequences)
            return Grid(self._cache.heads, rows, split_count=splits) if splits > 1 else None

        with k.launch(["rows", "sequences"], grid, block_threads(size)), k.when(k.block_y < rows):
            head = k.block_x
            row = k.block_y
            first_part = k.let(row * k.split_count)
            lane_weight = self._lane_weight(first_part, head)
            element = k.let(tirx.min(k.thread, size - 1))
            merged = k.register(0.0, "float32")
            # Unrolled and in three steps, so that all the loads are in flight at once.
            weights = [k.shuffle(lane_weight, split) for split in range(MAX_SPLITS)]
            values = []
            for split, weight in enumerate(weights):
                value = k.let(tirx.if_then_else(weight > 0.0, self._sums[first_part + split, head, element], 0.0))
                values.append(value)
            for weight, value in zip(weights, values, strict=True):
                merged.value = merged.value + weight * value
            with k.when(k.thread < size):
                result[row, head * size + element] = merged.value

    def _lane_weight(self, first_part: Expr, head: Expr) -> Expr:
        """Returns the factor of the sums of split number `lane`, which is zero if it saw nothing or does not exist."""
        k = self._k
        statistics = self._statistics.view(first_part + tirx.min(k.lane, k.split_count - 1), head)
        peak = k.let(statistics[_PEAK])
        total = k.let(select(k.lane < k.split_count, statistics[_TOTAL], 0.0))
        weight = k.let(select(total > 0.0, k.fast_exp2(peak - k.warp_reduce(peak, tirx.max)), 0.0))
        return k.let(weight / k.warp_reduce(weight * total, operator.add))
