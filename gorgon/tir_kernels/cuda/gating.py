"""Picks each row's experts, with a warp that holds the row's logits in registers."""

import math
import operator

from tvm import tirx

from gorgon.tir_kernels.cuda.builder import WARP
from gorgon.tir_kernels.cuda.gpu import Gpu
from gorgon.tir_kernels.dsl.builder import Kernel
from gorgon.tir_kernels.dsl.vector import LOWEST, equal, exp, select


def top_k(gpu: Gpu, experts: int, count: int, renormalize: bool, spare_columns: int) -> Kernel:
    k = gpu.builder(f"top_{count}_of_{experts}")
    rows = k.scalar("rows")
    logits = k.tensor("logits", "float32", (rows, experts + spare_columns))
    chosen = k.tensor("chosen", "int32", (rows, count), output=True)
    weights = k.tensor("weights", "float32", (rows, count), output=True)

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
            expert, best = k.first_best(own, best)
            for first, score in scores.items():
                score.value = select(equal(first + k.lane, expert), -math.inf, score.value)
            highest.value = tirx.max(highest.value, best)
            weight = exp(k, best - highest.value)
            total.value = total.value + weight
            with k.when(k.lane < 1):
                chosen[row, rank], picked[rank] = expert, weight
        if not renormalize:
            rest = sum(exp(k, score.value - highest.value) for score in scores.values())
            total.value = total.value + k.across(rest, operator.add)
        k.barrier()
        with k.spread(count) as rank:
            weights[row, rank] = picked[rank] / total.value
    return k.finish()
