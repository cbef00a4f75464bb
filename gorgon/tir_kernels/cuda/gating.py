"""Picks each row's experts, with a warp that holds the row's logits in registers."""

import math
import operator

from tvm import tirx

from gorgon.tir_kernels.cuda.builder import WARP, GpuBuilder
from gorgon.tir_kernels.dsl.expressions import equal, select
from gorgon.tir_kernels.dsl.maths import LOWEST, exp
from gorgon.tir_kernels.ops.experts import TopKGating


def topk_gating(k: GpuBuilder, op: TopKGating) -> None:
    experts = op.experts
    count = op.top_k
    renormalize = op.renormalize
    spare_columns = op.spare_columns
    rows = k.scalar("rows")
    logits = k.tensor("logits", "float32", ("rows", experts + spare_columns))
    chosen = k.tensor("chosen", "int32", ("rows", count), output=True)
    weights = k.tensor("weights", "float32", ("rows", count), output=True)

    with k.launch(lambda rows: (rows,), WARP), k.when(k.block[0] < rows):
        row, scores, picked = k.block[0], {}, k.shared("float32", count)
        for first in range(0, experts, WARP):
            logit = k.let(logits[row, tirx.min(first + k.lane, experts - 1)])
            finite = select(logit >= LOWEST, tirx.min(logit, -LOWEST), LOWEST)
            scores[first] = k.register(select(first + k.lane < experts, finite, -math.inf))
        highest, total = k.register(LOWEST, "float32"), k.register(0.0, "float32")
        with k.loop(count) as rank:
            own, best = k.lane, scores[0].value
            for first, score in list(scores.items())[1:]:
                own, best = k.let(select(score.value > best, first + k.lane, own)), k.let(tirx.max(score.value, best))
            expert, best = k.all_argmax(own, best)
            for first, score in scores.items():
                score.value = select(equal(first + k.lane, expert), -math.inf, score.value)
            highest.value = tirx.max(highest.value, best)
            weight = exp(k, best - highest.value)
            total.value = total.value + weight
            with k.when(k.lane < 1):
                chosen[row, rank], picked[rank] = expert, weight
        if not renormalize:
            rest = sum(exp(k, score.value - highest.value) for score in scores.values())
            total.value = total.value + k.all_reduce(rest, operator.add)
        k.barrier()
        with k.thread_loop(count) as rank:
            weights[row, rank] = picked[rank] / total.value
