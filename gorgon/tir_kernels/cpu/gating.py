"""A router's softmax and top-k, by selection: k passes over the scores, each of which takes the best one left."""

import math

from tvm import tirx

from gorgon.support.arithmetic import round_up
from gorgon.tir_kernels.cpu.builder import CpuBuilder
from gorgon.tir_kernels.cpu.scores import argmax, sum_over
from gorgon.tir_kernels.dsl.expressions import like, select
from gorgon.tir_kernels.dsl.maths import LOWEST, exp
from gorgon.tir_kernels.dsl.vector import LANES, splat, vectors
from gorgon.tir_kernels.ops.experts import TopKGating


def topk_gating(k: CpuBuilder, op: TopKGating) -> None:
    logits = k.operand("logits")
    chosen = k.operand("chosen")
    weights = k.operand("weights")
    padded_size = round_up(op.experts, LANES)

    with k.each_row(k.scalar("rows")) as row:
        # Real scores are made finite, so that they all beat the minus infinity of padding and of experts taken.
        scores = k.scratch("float32", padded_size)
        scores[padded_size - LANES] = splat(-math.inf)
        for start, lanes in vectors(k, op.experts):
            logit = k.let(logits.load((row, start), lanes))
            scores[start] = select(logit >= LOWEST, tirx.min(logit, like(-LOWEST, logit)), LOWEST)

        peak = k.register(LOWEST, "float32")
        total = k.register(0.0, "float32")
        with k.loop(op.top_k) as rank:
            expert, score = argmax(k, scores)
            scores[expert] = -math.inf
            peak.value = tirx.max(peak.value, score)
            weight = exp(k, score - peak.value)
            chosen[row, rank] = expert
            weights[row, rank] = weight
            total.value = total.value + weight
        if not op.renormalize:
            total.value = total.value + sum_over(k, scores, lambda rest, _: exp(k, rest - peak.value))
        with k.loop(op.top_k) as rank:
            weights[row, rank] = weights[row, rank] / total.value
