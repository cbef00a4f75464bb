"""A router's scores and top-k, by selection: k passes over the keys, each of which takes the best one left."""

from gorgon.support.arithmetic import round_up
from gorgon.tir_kernels.cpu.builder import CpuBuilder
from gorgon.tir_kernels.cpu.scores import argmax, sum_over
from gorgon.tir_kernels.dsl.vector import LANES, splat, vectors
from gorgon.tir_kernels.ops.experts import TopKGating
from gorgon.tir_kernels.portable.gating import EXCLUDED, RowGate, drop_groups, score_groups


def topk_gating(k: CpuBuilder, op: TopKGating) -> None:
    chosen = k.operand("chosen")
    weights = k.operand("weights")
    padded_size = round_up(op.experts, LANES)

    with k.each_row(k.scalar("rows")) as row:
        gate = RowGate(k, op, row)
        keys = k.scratch("float32", padded_size)
        keys[padded_size - LANES] = splat(EXCLUDED)
        for start, lanes in vectors(k, op.experts):
            keys[start] = gate.keys(start, lanes)
        if op.drops_groups:
            totals = k.scratch("float32", op.groups)
            score_groups(k, op, keys, totals)
            drop_groups(k, op, keys, totals)

        with k.loop(op.top_k) as rank:
            expert, key = argmax(k, keys)
            keys[expert] = EXCLUDED
            chosen[row, rank] = expert
            weights[row, rank] = gate.take(expert, key)
        denominator = gate.denominator(lambda: sum_over(k, keys, lambda rest, _: gate.exponential(rest)))
        with k.loop(op.top_k) as rank:
            weights[row, rank] = weights[row, rank] / denominator
