"""A block's passes over one score for each token: sums, the best few, and thresholds found without sorting."""

import operator
from collections.abc import Callable, Iterator
from typing import TypeAlias

from tvm import tirx

from gorgon.support.arithmetic import round_up
from gorgon.tir_kernels.cuda.builder import WARP, GpuBuilder
from gorgon.tir_kernels.cuda.scalars import join, load_four, split
from gorgon.tir_kernels.dsl.arrays import Array
from gorgon.tir_kernels.dsl.expressions import Expr, bits, equal, select
from gorgon.tir_kernels.dsl.maths import LOWEST

Term: TypeAlias = Callable[[Expr, Expr], Expr]  # of a token and its score

_LOADS = 2  # of four scores, that a thread has in flight
_DIGITS = ((19, 12), (9, 10), (0, 9))  # of a distance's bits: the shift and the width
_BINS = 4096
_LARGEST_FLOAT = 0x7F7FFFFF


def threads_for(size: int) -> int:
    return min(max(1 << (size // 16).bit_length(), 2 * WARP), 1024)


def padded_size(size: int) -> int:
    return round_up(size, threads_for(size) * 4 * _LOADS)


class Scores:
    """`memory` has `padded_size`. A thread always visits the same tokens, so its passes need no barrier."""

    def __init__(self, k: GpuBuilder, memory: Array) -> None:
        self._k, self.memory = k, memory
        self._token, self._score = k.register(0), k.register(LOWEST, "float32")  # the thread's best

    def rewrite(self, change: Term, source: Array | None = None) -> None:
        """`source` holds the old scores, if they are elsewhere. Finds the threads' best too."""
        k = self._k
        self._score.value = LOWEST
        for start, scores in self._runs(source):
            changed = [k.let(change(start + lane, score)) for lane, score in enumerate(scores)]
            self.memory[start] = join(changed)
            for lane, score in enumerate(changed):
                self._offer(start + lane, score)

    def each(self) -> Iterator[tuple[Expr, Expr]]:
        for start, scores in self._runs(None):
            for lane, score in enumerate(scores):
                yield start + lane, score

    def rescan(self, merit: Term = lambda token, score: score) -> None:
        self._score.value = LOWEST
        for token, score in self.each():
            self._offer(token, self._k.let(merit(token, score)))

    def best(self) -> tuple[Expr, Expr]:
        """The first of the best tokens, and its score."""
        return self._k.all_argmax(self._token.value, self._score.value)

    def take_best(self) -> tuple[Expr, Expr]:
        token, score = self.best()
        with self._k.when(equal(token, self._token.value), score > LOWEST):
            self.memory[token] = LOWEST
            self.rescan()
        return token, score

    def worst_of_best(self) -> Expr:
        """At least as many tokens as there are threads score this much."""
        return self._k.all_reduce(self._score.value, tirx.min)

    def sum(self, term: Callable[[Expr], Expr]) -> Expr:
        total = self._k.register(0.0, "float32")
        for _, score in self.each():
            total.value = total.value + term(score)
        return self._k.all_reduce(total.value, operator.add)

    def threshold(self, weight: Callable[[Expr], Expr], wanted: Expr, lowest: Expr) -> Expr:
        """The highest floor, not below `lowest`, that keeps `wanted` weight. No score may be positive.

        It finds the floor's distance from zero a digit at a time. Weights are integers, so their sums have no order.
        """
        k, share = self._k, _BINS // self._k.thread_count
        bins, found = k.shared("int32", _BINS), k.shared("int32", 2)
        distance, left = k.register(0), k.register(wanted)
        for shift, width in _DIGITS:
            k.barrier()
            for index in range(share):
                bins[k.thread + index * k.thread_count] = 0
            with k.when(k.thread < 1):
                found[0], found[1] = (1 << width) - 1, 0  # if the weight falls short
            k.barrier()
            for _, score in self.each():
                digit = k.let(((bits(score, "int32") & 0x7FFFFFFF) - distance.value) >> shift)
                with k.when(score >= lowest, digit >= 0, digit < 1 << width):
                    k.atomic("Add", bins, digit, weight(score))
            k.barrier()
            own, total = bins.view(k.thread * share, shape=(share,)), k.register(0)
            with k.loop(share) as index:
                total.value = total.value + own[index]
            total.value = _sum_before(k, total.value)
            with k.loop(share) as index:
                with k.when(total.value < left.value, total.value + own[index] >= left.value):
                    found[0], found[1] = k.thread * share + index, total.value
                total.value = total.value + own[index]
            k.barrier()
            distance.value, left.value = distance.value + (found[0] << shift), left.value - found[1]
        nearest = tirx.min(distance.value, _LARGEST_FLOAT)
        return k.let(tirx.max(bits(nearest, "float32") * -1.0, lowest))

    def _runs(self, source: Array | None) -> Iterator[tuple[Expr, list[Expr]]]:
        k = self._k
        with k.loop(0, self.memory.shape[0], k.thread_count * 4 * _LOADS) as first:
            starts = [k.let(first + (k.thread + index * k.thread_count) * 4) for index in range(_LOADS)]
            runs = [
                load_four(k, source, at, LOWEST) if source else split(k, self.memory.load(at, 4), 4) for at in starts
            ]
            yield from zip(starts, runs, strict=True)

    def _offer(self, token: Expr, score: Expr) -> None:
        self._token.value = select(score > self._score.value, token, self._token.value)
        self._score.value = tirx.max(score, self._score.value)


def _sum_before(k: GpuBuilder, value: Expr) -> Expr:
    """Of the threads before this one."""
    totals, running = k.shared("int32", WARP), value
    for distance in (1, 2, 4, 8, 16):
        running = k.let(running + select(k.lane >= distance, k.from_lane(running, (k.lane - distance) & 31), 0))
    with k.when(equal(k.lane, WARP - 1)):
        totals[k.warp] = running
    k.barrier()
    return k.let(running - value + k.across_lanes(tirx.if_then_else(k.lane < k.warp, totals[k.lane], 0), operator.add))
