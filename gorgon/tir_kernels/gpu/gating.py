"""The router of a mixture of experts."""

import math
import operator

from tvm import tirx

from gorgon.tir_kernels.dsl.arrays import Array, Register
from gorgon.tir_kernels.dsl.expressions import Expr, equal, select
from gorgon.tir_kernels.dsl.maths import LOWEST, exp
from gorgon.tir_kernels.gpu.builder import GpuBuilder
from gorgon.tir_kernels.gpu.limits import WARP
from gorgon.tir_kernels.gpu.maths import sum_in_order
from gorgon.tir_kernels.ops.experts import TopKGating

_TAKEN = -math.inf  # below every real score, which is at least LOWEST


def topk_gating(k: GpuBuilder, op: TopKGating) -> None:
    """Fused top-k and softmax: logits [rows, experts] to chosen and weights [rows, top_k].

    A warp holds one row's logits in registers, and takes their argmax `top_k` times. That needs only shuffles, and for
    so few experts it beats a sort.
    """
    logits = k.operand("logits")
    chosen = k.operand("chosen")
    weights = k.operand("weights")

    with k.block_for_each("rows", WARP, brief=True) as row:
        numerators = k.shared("float32", op.top_k)
        scores = _load_scores(k, logits, row, op.experts)
        peak = k.register(LOWEST, "float32")
        total = k.register(0.0, "float32")
        with k.loop(op.top_k) as rank:
            expert, best = _take_best(k, scores)
            peak.value = tirx.max(peak.value, best)
            numerator = exp(k, best - peak.value)
            total.value = total.value + numerator
            with k.when(k.lane < 1):
                chosen[row, rank] = expert
                numerators[rank] = numerator
        if not op.renormalize:
            unchosen = sum_in_order(exp(k, score.value - peak.value) for score in scores)
            total.value = total.value + k.all_reduce(unchosen, operator.add)
        k.barrier()
        with k.thread_loop(op.top_k) as rank:
            weights[row, rank] = numerators[rank] / total.value


def _load_scores(k: GpuBuilder, logits: Array, row: Expr, experts: int) -> list[Register]:
    """Returns the finite scores of the experts lane, lane + 32, and so on. NaN becomes the lowest score."""
    scores = []
    for first in range(0, experts, WARP):
        logit = k.let(logits[row, tirx.min(first + k.lane, experts - 1)])
        finite = select(logit >= LOWEST, tirx.min(logit, -LOWEST), LOWEST)
        score = k.register(select(first + k.lane < experts, finite, _TAKEN))
        scores.append(score)
    return scores


def _take_best(k: GpuBuilder, scores: list[Register]) -> tuple[Expr, Expr]:
    """Returns the warp's best expert and its score, and takes it out of the running."""
    expert = k.lane
    best = scores[0].value
    for index, score in enumerate(scores[1:], start=1):
        expert = k.let(select(score.value > best, index * WARP + k.lane, expert))
        best = k.let(tirx.max(score.value, best))
    expert, best = k.all_argmax(expert, best)
    for index, score in enumerate(scores):
        score.value = select(equal(index * WARP + k.lane, expert), _TAKEN, score.value)
    return expert, best
