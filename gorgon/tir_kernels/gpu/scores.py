"""A block's passes over one score for each token: sums, the best few, and thresholds found without sorting."""

import operator
from collections.abc import Callable, Iterator
from typing import TypeAlias

from tvm import tirx

from gorgon.support.arithmetic import round_up
from gorgon.tir_kernels.dsl.arrays import Array
from gorgon.tir_kernels.dsl.expressions import Expr, Index, bits, equal, select
from gorgon.tir_kernels.dsl.maths import INFINITY_BITS, LOWEST, magnitude_bits
from gorgon.tir_kernels.gpu.builder import GpuBuilder
from gorgon.tir_kernels.gpu.limits import MAX_BLOCK_THREADS, WARP
from gorgon.tir_kernels.gpu.vectors import VECTOR, load_vector, pack_vector, unpack_vector

ScoreFunction: TypeAlias = Callable[[Expr, Expr], Expr]  # of a token and its score

_TOKENS_PER_THREAD = 16  # at most, until the block can grow no further
_FEWEST_THREADS = 2 * WARP
_LOADS_IN_FLIGHT = 2  # vectors of each thread, which hide some of memory's latency

# The digits of a radix select over the 31 bits of a magnitude, most significant first: a shift and a width each.
_DIGITS = ((19, 12), (9, 10), (0, 9))
_BINS = 1 << max(width for _, width in _DIGITS)
# The fields of a digit that the select has found.
_DIGIT = 0
_WEIGHT_BEFORE = 1


def score_threads(tokens: int) -> int:
    """Returns the size of the block for that many scores. It is a power of two, so that it divides the histogram."""
    threads = 1 << (tokens // _TOKENS_PER_THREAD).bit_length()
    return min(max(threads, _FEWEST_THREADS), MAX_BLOCK_THREADS)


def padded_scores(tokens: int) -> int:
    """Returns the room that so many scores take, which lets a pass run without bounds checks."""
    return round_up(tokens, score_threads(tokens) * VECTOR * _LOADS_IN_FLIGHT)


class BlockScores:
    """Scores in global memory of `padded_scores` floats, and in registers the best one that each thread has seen.

    A thread visits the same tokens in every pass, so the passes need no barrier between them.
    """

    def __init__(self, k: GpuBuilder, memory: Array) -> None:
        self._k = k
        self.memory = memory
        self._best_token = k.register(0)
        self._best_score = k.register(LOWEST, "float32")

    def rewrite(self, change: ScoreFunction, source: Array | None = None) -> None:
        """Replaces each score, and finds each thread's best. `source` holds the old scores, if they are elsewhere."""
        k = self._k
        self._best_score.value = LOWEST
        for start, scores in self._vectors(source):
            changed = [k.let(change(start + offset, score)) for offset, score in enumerate(scores)]
            self.memory[start] = pack_vector(changed)
            for offset, score in enumerate(changed):
                self._keep_if_best(start + offset, score)

    def rescan(self, merit: ScoreFunction = lambda token, score: score) -> None:
        """Finds each thread's best token by `merit`, and leaves the scores as they are."""
        self._best_score.value = LOWEST
        for token, score in self._each():
            self._keep_if_best(token, self._k.let(merit(token, score)))

    def best(self) -> tuple[Expr, Expr]:
        """Returns the first of the best tokens of the last pass, and its score."""
        return self._k.all_argmax(self._best_token.value, self._best_score.value)

    def take_best(self) -> tuple[Expr, Expr]:
        """Does as `best`, and takes that token out. Only the thread that owns it has to look at its scores again."""
        token, score = self.best()
        with self._k.when(equal(token, self._best_token.value), score > LOWEST):
            self.memory[token] = LOWEST
            self.rescan()
        return token, score

    def worst_of_best(self) -> Expr:
        """Returns a score that at least as many tokens reach as the block has threads."""
        return self._k.all_reduce(self._best_score.value, tirx.min)

    def sum(self, term: Callable[[Expr], Expr]) -> Expr:
        total = self._k.register(0.0, "float32")
        for _, score in self._each():
            total.value = total.value + term(score)
        return self._k.all_reduce(total.value, operator.add)

    def threshold(self, weight: Callable[[Expr], Index], wanted: Expr, lowest: Expr) -> Expr:
        """Returns the highest floor, not below `lowest`, at or above which the scores have `wanted` weight.

        This is a radix select: a histogram for each digit of the floor's magnitude. No score may be positive. The
        weights are integers, so the order of the atomic additions does not matter.
        """
        k = self._k
        bins = k.shared("int32", _BINS)
        found = k.shared("int32", 2)
        magnitude = k.register(0)  # the bits of the digits so far
        missing = k.register(wanted)  # the weight that the scores above those digits lack
        for shift, width in _DIGITS:
            k.barrier()
            for first in range(0, _BINS, k.thread_count):
                bins[k.thread + first] = 0
            with k.when(k.thread < 1):  # these stand if the weight falls short
                found[_DIGIT] = (1 << width) - 1
                found[_WEIGHT_BEFORE] = 0
            k.barrier()
            for _, score in self._each():
                digit = k.let((magnitude_bits(score) - magnitude.value) >> shift)
                with k.when(score >= lowest, digit >= 0, digit < 1 << width):
                    k.atomic_add(bins, digit, weight(score))
            k.barrier()
            _find_bin(k, bins, missing.value, found)
            k.barrier()
            magnitude.value = magnitude.value + (found[_DIGIT] << shift)
            missing.value = missing.value - found[_WEIGHT_BEFORE]
        finite = tirx.min(magnitude.value, INFINITY_BITS - 1)
        return k.let(tirx.max(bits(finite, "float32") * -1.0, lowest))

    def _each(self) -> Iterator[tuple[Expr, Expr]]:
        """Loops over this thread's tokens, and yields each with its score."""
        for start, scores in self._vectors(None):
            for offset, score in enumerate(scores):
                yield start + offset, score

    def _vectors(self, source: Array | None) -> Iterator[tuple[Expr, list[Expr]]]:
        """Loops over this thread's vectors of scores, and yields each with its first token."""
        k = self._k
        with k.loop(0, self.memory.extent(), k.thread_count * VECTOR * _LOADS_IN_FLIGHT) as first:
            starts = [k.let(first + (k.thread + load * k.thread_count) * VECTOR) for load in range(_LOADS_IN_FLIGHT)]
            if source:
                vectors = [load_vector(k, source, start, LOWEST) for start in starts]
            else:
                vectors = [unpack_vector(k, self.memory.load(start, VECTOR)) for start in starts]
            yield from zip(starts, vectors, strict=True)

    def _keep_if_best(self, token: Expr, score: Expr) -> None:
        self._best_token.value = select(score > self._best_score.value, token, self._best_token.value)
        self._best_score.value = tirx.max(score, self._best_score.value)


def _find_bin(k: GpuBuilder, bins: Array, wanted: Expr, found: Array) -> None:
    """Writes to `found` the bin in which the running total reaches `wanted`. Each thread takes a run of the bins."""
    count = _BINS // k.thread_count
    own_bins = bins.view(k.thread * count, shape=(count,))
    total = k.register(0)
    with k.loop(count) as index:
        total.value = total.value + own_bins[index]
    total.value = _exclusive_scan(k, total.value)
    with k.loop(count) as index:
        with k.when(total.value < wanted, total.value + own_bins[index] >= wanted):
            found[_DIGIT] = k.thread * count + index
            found[_WEIGHT_BEFORE] = total.value
        total.value = total.value + own_bins[index]


def _exclusive_scan(k: GpuBuilder, value: Expr) -> Expr:
    """Returns the sum of the values of the threads before this one."""
    warp_totals = k.shared("int32", WARP)
    running = value
    for distance in (1, 2, 4, 8, 16):
        earlier = k.shuffle(running, (k.lane - distance) & (WARP - 1))
        running = k.let(running + select(k.lane >= distance, earlier, 0))
    with k.when(equal(k.lane, WARP - 1)):
        warp_totals[k.warp] = running
    k.barrier()
    earlier_warps = k.warp_reduce(tirx.if_then_else(k.lane < k.warp, warp_totals[k.lane], 0), operator.add)
    return k.let(running - value + earlier_warps)
