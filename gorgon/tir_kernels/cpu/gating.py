"""Picks each row's experts from a router's logits."""

import math

from tvm import tirx

from gorgon.tir_kernels.cpu.packing import each_row
from gorgon.tir_kernels.dsl.builder import Array, Builder, Expr, Kernel
from gorgon.tir_kernels.dsl.vector import (
    LANES,
    LOWEST,
    argmax,
    exp,
    like,
    round_up,
    select,
    splat,
    sum_lanes,
    vectors,
)


def top_k(experts: int, count: int, renormalize: bool, spare_columns: int = 0) -> Kernel:
    """Yields the `count` best experts of each row, best first and lowest index first among equals, and their weights.

    The weights are the softmax over all experts. With `renormalize` they sum to one, which makes them the softmax over
    the chosen logits, so this covers both orders of softmax and top-k. NaN counts as minus infinity.
    """
    k = Builder(f"top_{count}_of_{experts}")
    rows = k.scalar("rows")
    logits = k.tensor("logits", "float32", (rows, experts + spare_columns))
    chosen = k.tensor("chosen", "int32", (rows, count), output=True)
    weights = k.tensor("weights", "float32", (rows, count), output=True)

    with each_row(k, rows) as row:
        # Real scores are made finite, so that they all beat the minus infinity of padding and of experts taken.
        scores = k.scratch("float32", round_up(experts))
        scores[round_up(experts) - LANES] = splat(-math.inf)
        for start, lanes in vectors(k, experts):
            value = k.let(logits.load((row, start), lanes))
            scores[start] = select(value >= LOWEST, tirx.min(value, like(-LOWEST, value)), LOWEST)
        highest, total = k.register(LOWEST, "float32"), k.register(0.0, "float32")
        with k.loop(count) as rank:
            expert, score = argmax(k, scores)
            scores[expert] = -math.inf
            highest.value = tirx.max(highest.value, score)
            weight = exp(k, score - highest.value)
            chosen[row, rank], weights[row, rank] = expert, weight
            total.value = total.value + weight
        if not renormalize:
            total.value = total.value + _sum_of_exponentials(k, scores, highest.value)
        with k.loop(count) as rank:
            weights[row, rank] = weights[row, rank] / total.value
    return k.finish()


def _sum_of_exponentials(k: Builder, scores: Array, shift: Expr) -> Expr:
    sums = k.register(splat(0.0))
    with k.loop(0, scores.shape[0], LANES) as start:
        sums.value = sums.value + exp(k, scores.load(start, LANES) - shift)
    return sum_lanes(k, sums.value)
