"""The arithmetic of a router's top-k. A back end holds the keys that rank the experts, and takes the best in turn."""

import math
from collections.abc import Callable

from tvm import tirx

from gorgon.tir_kernels.dsl.arrays import Array
from gorgon.tir_kernels.dsl.builder import Builder
from gorgon.tir_kernels.dsl.expressions import Expr, Index, Number, like, select
from gorgon.tir_kernels.dsl.maths import LOWEST, exp, sigmoid
from gorgon.tir_kernels.ops.experts import TopKGating

EXCLUDED = -math.inf  # the key of padding and of experts that are taken or dropped; any other is finite


class RowGate:
    """One row's keys, and the running sum of its chosen scores."""

    def __init__(self, k: Builder, op: TopKGating, row: Expr) -> None:
        self._k = k
        self._op = op
        self._logits = k.operand("logits").view(row)
        self._bias = k.operand("selection_bias") if op.has_selection_bias else None
        self._expert_scales = k.operand("expert_scales") if op.has_expert_scales else None
        self._peak = k.register(LOWEST, "float32")
        self._total = k.register(op.epsilon if op.sigmoid else 0.0, "float32")

    def keys(self, start: Index, lanes: int = 1) -> Expr:
        """Returns what ranks those experts: the logits for a softmax, and else the biased scores."""
        if not self._op.sigmoid:
            return self._finite_logits(start, lanes)
        scores = sigmoid(self._k, self._finite_logits(start, lanes))
        return scores + self._bias.load(start, lanes) if self._bias else scores

    def take(self, expert: Expr, key: Expr) -> Expr:
        """Counts the next best expert, and returns the numerator of its weight."""
        if self._op.sigmoid:
            score = self._k.let(sigmoid(self._k, self._finite_logits(expert, 1)))
        else:
            self._peak.value = tirx.max(self._peak.value, key)
            score = self.exponential(key)
        self._total.value = self._total.value + score
        scaled = score * self._op.scale
        return self._k.let(scaled * self._expert_scales[expert] if self._expert_scales else scaled)

    def exponential(self, key: Expr) -> Expr:
        """Returns a softmax's term, once the best expert is taken."""
        return exp(self._k, key - self._peak.value)

    def denominator(self, sum_of_rest: Callable[[], Expr]) -> Number:
        """`sum_of_rest` adds up the exponentials of the keys that are left."""
        if self._op.renormalize:
            return self._total.value
        return 1.0 if self._op.sigmoid else self._k.let(self._total.value + sum_of_rest())

    def _finite_logits(self, start: Index, lanes: int) -> Expr:
        logits = self._k.let(self._logits.load(start, lanes))
        return self._k.let(select(logits >= LOWEST, tirx.min(logits, like(-LOWEST, logits)), LOWEST))


def score_groups(k: Builder, op: TopKGating, keys: Array, totals: Array) -> None:
    """Sets each group's total to the sum of its two best keys."""
    size = op.experts // op.groups
    with k.thread_loop(op.groups) as group:
        best = k.register(LOWEST, "float32")
        second = k.register(LOWEST, "float32")
        with k.loop(size) as index:
            key = k.let(keys[group * size + index])
            second.value = tirx.max(second.value, tirx.min(key, best.value))
            best.value = tirx.max(best.value, key)
        totals[group] = best.value + second.value


def drop_groups(k: Builder, op: TopKGating, keys: Array, totals: Array) -> None:
    """Excludes the experts of each group that `top_groups` others beat. The lowest index wins a tie."""
    size = op.experts // op.groups
    with k.thread_loop(op.groups) as group:
        rank = k.register(0)
        with k.loop(op.groups) as other:
            beats = select(other < group, totals[other] >= totals[group], totals[other] > totals[group])
            rank.value = rank.value + select(beats, 1, 0)
        with k.when(rank.value >= op.top_groups), k.loop(size) as index:
            keys[group * size + index] = EXCLUDED
