"""One warp's part of FlashAttention: 16 queries in registers, against one stage of keys and values after another."""

import itertools
import operator

from tvm import tirx

from gorgon.tir_kernels.cuda import ptx
from gorgon.tir_kernels.cuda.builder import CudaBuilder
from gorgon.tir_kernels.cuda.kv_pages import TensorCoreKvCodec
from gorgon.tir_kernels.dsl.arrays import Array, Register
from gorgon.tir_kernels.dsl.expressions import Expr, select
from gorgon.tir_kernels.dsl.maths import LOWEST, fma, soft_cap
from gorgon.tir_kernels.gpu.kv_pages import padded_head_size
from gorgon.tir_kernels.gpu.maths import LOG2_E, saturated_halves, sum_in_order
from gorgon.tir_kernels.gpu.split_context import NO_PEAK, Partial, Span
from gorgon.tir_kernels.gpu.vectors import unpack_vector

# `mma` multiplies [16 x 16] by [16 x 8].
WARP_QUERIES = 16
_MMA_DEPTH = 16
_MMA_COLUMNS = 8
_QUERY_LANES = 4  # that share a query


class OnlineSoftmax:
    """Keeps, for each query, the peak m of its scores, the total l of its weights and the weighted sum O of its values.

        S = Q @ K.T * log2(e)      m' = max(m, max S)      P = 2**(S - m')
        l = l * 2**(m - m') + sum P      O = O * 2**(m - m') + P @ V

    Lane 4 g + t serves the warp's queries g and g + 8, which are its queries 0 and 1. Of every eight columns of S and
    of O it holds 2 t and 2 t + 1. That is also how `mma` takes its A operand, so P never leaves the registers.

    With several `slices`, that many consecutive warps have the same queries. Each computes all of S, and a slice of O.
    """

    def __init__(
        self, k: CudaBuilder, codec: TensorCoreKvCodec, cap: float | None, spans: list[Span], slices: int = 1
    ) -> None:
        size = padded_head_size(codec.cache)
        self._k = k
        self._codec = codec
        self._cap = cap
        self._spans = spans
        self._column = k.let((k.lane & 3) * 2)  # the first of this lane's two
        self._queries = [[k.register(0) for _ in range(4)] for _ in range(0, size, _MMA_DEPTH)]  # each an A operand
        self._outputs = _zeroed_tiles(k, size // slices)
        self._first_output = k.let(k.warp % slices * (size // slices)) if slices > 1 else 0
        self._peaks = [k.register(NO_PEAK, "float32") for _ in spans]
        self._totals = [k.register(0.0, "float32") for _ in spans]  # of this lane's columns alone

    def load_queries(self, queries: list[Array]) -> None:
        for step, registers in enumerate(self._queries):
            parts = itertools.product((0, _MMA_COLUMNS), queries)
            for register, (offset, query) in zip(registers, parts, strict=True):
                register.value = self._load_pair(query, step * _MMA_DEPTH + offset)

    def attend(self, keys: Array, values: Array, first_cell: Expr) -> None:
        """Takes in one stage, whose keys and values are [cell][word] in shared memory."""
        score_tiles = self._scores(keys)
        weights = []
        for query in (0, 1):
            scores = self._masked_scores(query, score_tiles, first_cell)
            weights.append(self._update_softmax(query, scores))
        self._accumulate(weights, values)

    @property
    def elements(self) -> list[Expr]:
        """The elements of a head that this lane holds of O, which come in pairs."""
        first = self._first_output + self._column
        return [first + tile * _MMA_COLUMNS + offset for tile in range(len(self._outputs)) for offset in (0, 1)]

    def take(self, query: int) -> Partial:
        """Returns one query's m, l and O, and starts them afresh. All lanes must call it together."""
        outputs = [output for tile in self._outputs for output in _of_query(tile, query)]
        total = self._k.warp_reduce(self._totals[query].value, operator.add, _QUERY_LANES)
        partial = Partial(self._peaks[query].value, total, [output.value for output in outputs])
        self._peaks[query].value = NO_PEAK
        for register in (self._totals[query], *outputs):
            register.value = 0.0
        return partial

    def _load_pair(self, query: Array, start: int) -> Expr:
        """Returns this lane's two of the eight elements from `start` on, as float16, with zeros past the head's end."""
        size = query.extent()
        elements = [self._column + start + offset for offset in (0, 1)]
        if start + _MMA_COLUMNS <= size and size % 2 == 0:
            low, high = unpack_vector(self._k, query.load(elements[0], 2))
        else:
            low, high = (tirx.if_then_else(element < size, query[element], 0.0) for element in elements)
        return saturated_halves(self._k, low, high)

    def _scores(self, keys: Array) -> list[list[Register]]:
        """Returns Q @ K.T, as a tile for each eight cells."""
        k = self._k
        scores = _zeroed_tiles(k, keys.extent())
        read = self._codec.key_reader(keys)
        for step, queries in enumerate(self._queries):
            for tile in range(0, len(scores), 2):
                fragments = read(tile * _MMA_COLUMNS, step * _MMA_DEPTH)
                ptx.mma(k, *scores[tile], *queries, *fragments[:2])
                ptx.mma(k, *scores[tile + 1], *queries, *fragments[2:])
        return scores

    def _masked_scores(self, query: int, tiles: list[list[Register]], first_cell: Expr) -> list[Register]:
        """Returns one query's S. Most stages lie within the text that it sees, and skip the mask."""
        k = self._k
        span = self._spans[query]
        scores = []
        cells = []  # of each score, counted from this lane's first
        for index, tile in enumerate(tiles):
            for offset, product in enumerate(_of_query(tile, query)):
                capped = soft_cap(k, product.value, self._cap) if self._cap else product.value
                score = k.register(capped * LOG2_E)
                scores.append(score)
                cells.append(index * _MMA_COLUMNS + offset)
        with k.when(tirx.any(first_cell < span.first, first_cell + len(tiles) * _MMA_COLUMNS > span.end)):
            first = k.let(span.first - first_cell - self._column)
            end = k.let(span.end - first_cell - self._column)
            for score, cell in zip(scores, cells, strict=True):
                score.value = select(tirx.all(first <= cell, end > cell), score.value, LOWEST)
        return scores

    def _update_softmax(self, query: int, scores: list[Register]) -> list[Expr]:
        """Updates one query's m and l, rescales its O, and returns its P as a pair of float16 for each eight cells."""
        k = self._k
        peak = self._peaks[query].value
        for score in scores:
            peak = k.let(tirx.max(peak, score.value))
        peak = k.warp_reduce(peak, tirx.max, _QUERY_LANES)
        correction = k.fast_exp2(self._peaks[query].value - peak)
        weights = [k.fast_exp2(score.value - peak) for score in scores]
        self._peaks[query].value = peak
        self._totals[query].value = fma(self._totals[query].value, correction, sum_in_order(weights))
        for tile in self._outputs:
            for output in _of_query(tile, query):
                output.value = output.value * correction
        return [k.pack_halves(low, high) for low, high in zip(weights[::2], weights[1::2], strict=True)]

    def _accumulate(self, weights: list[list[Expr]], values: Array) -> None:
        """O += P @ V."""
        k = self._k
        read = self._codec.value_reader(values.view(0, self._first_output // 2, shape=values.shape))
        for step in range(values.extent() // _MMA_DEPTH):
            a_operand = [pairs[2 * step + offset] for offset in (0, 1) for pairs in weights]
            for tile in range(0, len(self._outputs), 2):
                fragments = read(step * _MMA_DEPTH, tile * _MMA_COLUMNS)
                ptx.mma(k, *self._outputs[tile], *a_operand, *fragments[:2])
                ptx.mma(k, *self._outputs[tile + 1], *a_operand, *fragments[2:])


def _zeroed_tiles(k: CudaBuilder, columns: int) -> list[list[Register]]:
    """Returns the sums of `mma` for that many columns: this lane's four registers for each eight of them."""
    return [[k.register(0.0, "float32") for _ in range(4)] for _ in range(columns // _MMA_COLUMNS)]


def _of_query(tile: list[Register], query: int) -> list[Register]:
    return tile[2 * query : 2 * query + 2]
