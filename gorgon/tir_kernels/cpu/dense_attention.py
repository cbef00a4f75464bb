"""FlashAttention (Dao, 2022) over ragged segments, with the queries in the lanes of the vectors.

    S [key][query]       = K [key][element]   @ Q [element][query]
    O [element][query]  += V.T [element][key] @ P [key][query]

Both products thus multiply a vector of queries by single numbers of K or V. Neither needs those transposed or masked,
any head size and any segment's length suit them, and the softmax never reduces across lanes. A query meets its
segment's keys in order, in blocks that are counted from the segment's start, whatever the other rows are.
"""

from collections.abc import Callable

from tvm import tirx

from gorgon.support.arithmetic import ceil_div, round_up
from gorgon.tir_kernels.cpu.builder import CpuBuilder
from gorgon.tir_kernels.cpu.float_tiles import add_outer_product, tile_shape
from gorgon.tir_kernels.dsl.arrays import Array
from gorgon.tir_kernels.dsl.expressions import Expr, Index, like
from gorgon.tir_kernels.dsl.maths import LOWEST, exp
from gorgon.tir_kernels.dsl.vector import copy, splat
from gorgon.tir_kernels.ops.encoder import START, STOP, DenseAttention

_TASK_ROWS = 256  # queries that share each copy of a block of keys and values
_BLOCK_KEYS = 96


def dense_attention(k: CpuBuilder, op: DenseAttention) -> None:
    """A task takes one head of some consecutive rows, a segment at a time."""
    heads = op.heads
    rows = k.scalar("rows")
    projected = k.operand("projected").reshape(rows, heads.count, heads.size)
    segments = k.operand("segments")
    result = k.operand("result").reshape(rows, heads.queries, heads.size)

    with k.parallel(ceil_div(rows, _TASK_ROWS) * heads.queries) as task:
        head = k.let(task % heads.queries)
        key_head = k.let(heads.queries + head // heads.group)
        row = k.register(task // heads.queries * _TASK_ROWS)
        end = k.let(tirx.min(row.value + _TASK_ROWS, rows))
        flash = _Flash(k, heads.size)
        with k.repeat_while(row.live < end):
            first = row.value
            stop = k.let(segments[first, STOP])
            count = k.let(tirx.min(stop, end) - first)
            flash.start(count, lambda index: projected.view(first + index, head), op.scale)
            with k.loop(segments[first, START], stop, flash.block_keys) as block:
                keys = k.let(tirx.min(stop - block, flash.block_keys))
                flash.fetch(keys, lambda index, side: projected.view(block + index, key_head + side * heads.kv))
                flash.attend(count, keys)
            flash.finish(count, lambda index: result.view(first + index, head))
            row.value = first + count


class _Flash:
    """A task's queries in panels of one vector each, with the running peak, total and output of each one's softmax."""

    def __init__(self, k: CpuBuilder, size: int) -> None:
        self._k = k
        self._size = size
        self._tile, self._lanes = tile_shape(k)
        lanes = self._lanes
        self.block_keys = round_up(_BLOCK_KEYS, self._tile)
        panels = _TASK_ROWS // lanes
        self._queries = k.scratch("float32", panels, size, lanes)
        self._outputs = k.scratch("float32", panels, size, lanes)
        self._peaks = k.scratch("float32", panels, lanes)
        self._totals = k.scratch("float32", panels, lanes)
        self._keys = k.scratch("float32", self.block_keys, size)
        self._values = k.scratch("float32", self.block_keys, size)
        self._scores = k.scratch("float32", self.block_keys, lanes)

    def start(self, count: Expr, query_at: Callable[[Expr], Array], scale: float) -> None:
        """Transposes the queries. The last one fills the spare lanes."""
        k = self._k
        with k.loop(ceil_div(count, self._lanes)) as panel:
            queries = self._queries.view(panel)
            with k.loop(self._lanes) as lane:
                query = query_at(tirx.min(panel * self._lanes + lane, count - 1))
                with k.loop(self._size) as element:
                    queries[element, lane] = query[element]
            with k.loop(self._size) as element:
                queries[element, 0] = queries.load((element, 0), self._lanes) * scale
                self._outputs[panel, element, 0] = splat(0.0, self._lanes)
            self._peaks[panel, 0] = splat(LOWEST, self._lanes)
            self._totals[panel, 0] = splat(0.0, self._lanes)

    def fetch(self, keys: Expr, head_at: Callable[[Expr, int], Array]) -> None:
        """Copies a block, whose rows lie too far apart to stay in the first-level cache. The last fills its tile."""
        k = self._k
        with k.loop(ceil_div(keys, self._tile) * self._tile) as key:
            for side, target in enumerate((self._keys, self._values)):
                copy(k, head_at(tirx.min(key, keys - 1), side), target.view(key), self._size)

    def attend(self, count: Expr, keys: Expr) -> None:
        with self._k.loop(ceil_div(count, self._lanes)) as panel:
            peak = self._score(panel, keys)
            correction = self._weigh(panel, keys, peak)
            whole = self._size - self._size % self._tile
            with self._k.loop(0, whole, self._tile) as element:
                self._accumulate(panel, keys, correction, element, self._tile)
            if whole < self._size:
                self._accumulate(panel, keys, correction, whole, self._size - whole)

    def finish(self, count: Expr, result_at: Callable[[Expr], Array]) -> None:
        k = self._k
        with k.loop(ceil_div(count, self._lanes)) as panel:
            outputs = self._outputs.view(panel)
            total = self._totals.load((panel, 0), self._lanes)
            factor = k.let(like(1.0, total) / total)
            with k.loop(self._size) as element:
                outputs[element, 0] = outputs.load((element, 0), self._lanes) * factor
            with k.loop(tirx.min(count - panel * self._lanes, self._lanes)) as lane:
                result = result_at(panel * self._lanes + lane)
                with k.loop(self._size) as element:
                    result[element] = outputs[element, lane]

    def _score(self, panel: Expr, keys: Expr) -> Expr:
        """Fills the scores, and returns each query's peak so far."""
        k = self._k
        queries = self._queries.view(panel)
        peak = k.register(self._peaks.load((panel, 0), self._lanes))
        with k.loop(0, keys, self._tile) as first:
            tile = self._keys.view(first, shape=(self._tile, self._size))
            sums = [k.register(splat(0.0, self._lanes)) for _ in range(self._tile)]
            with k.loop(self._size) as element:
                add_outer_product(k, sums, queries.load((element, 0), self._lanes), lambda key: tile[key, element])
            for key, total in enumerate(sums):
                self._scores[first + key, 0] = total.value
                peak.value = tirx.max(peak.value, total.value)
        return peak.value

    def _weigh(self, panel: Expr, keys: Expr, peak: Expr) -> Expr:
        """Turns the scores into weights, and returns the factor that brings earlier sums to the new peak."""
        k = self._k
        correction = exp(k, self._peaks.load((panel, 0), self._lanes) - peak)
        total = k.register(self._totals.load((panel, 0), self._lanes) * correction)
        with k.loop(keys) as key:
            weight = exp(k, self._scores.load((key, 0), self._lanes) - peak)
            self._scores[key, 0] = weight
            total.value = total.value + weight
        self._peaks[panel, 0] = peak
        self._totals[panel, 0] = total.value
        return correction

    def _accumulate(self, panel: Expr, keys: Expr, correction: Expr, first: Index, elements: int) -> None:
        k = self._k
        outputs = self._outputs.view(panel, first, shape=(elements, self._lanes))
        sums = [k.register(outputs.load((element, 0), self._lanes) * correction) for element in range(elements)]
        with k.loop(keys) as key:
            values = self._values.view(key, first, shape=(elements,))
            add_outer_product(k, sums, self._scores.load((key, 0), self._lanes), values.__getitem__)
        for element, total in enumerate(sums):
            outputs[element, 0] = total.value
