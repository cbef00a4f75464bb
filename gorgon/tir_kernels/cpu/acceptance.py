"""Accepts a path of each tree. A task takes one sequence, and samples only at the nodes that it reaches."""

from gorgon.support.arithmetic import round_up
from gorgon.tir_kernels.cpu.builder import CpuBuilder
from gorgon.tir_kernels.cpu.sampling import Sampler, load_logits
from gorgon.tir_kernels.cpu.scores import argmax, sum_over
from gorgon.tir_kernels.dsl.arrays import Array
from gorgon.tir_kernels.dsl.expressions import Expr
from gorgon.tir_kernels.dsl.maths import LOWEST, exp, log
from gorgon.tir_kernels.dsl.vector import LANES
from gorgon.tir_kernels.ops.sampling import Accept
from gorgon.tir_kernels.portable.acceptance import accept_path


def accept(k: CpuBuilder, op: Accept) -> None:
    s = k.state
    logits = k.operand("logits")
    work = k.tensor("work", "float32", ("sequences", 2, round_up(op.vocabulary, LANES)), output=True)
    with k.parallel(k.scalar("sequences")) as entry:
        s.accepted_count[entry] = 0
        with k.when(s.batch_samples[entry] > 0):
            scores = work.view(entry, 0)
            spare = work.view(entry, 1)
            accept_path(k, entry, Sampler(k, k.let(s.batch_slot[entry]), scores, spare), logits)
            _record_logprobs(k, entry, logits, spare)


def _record_logprobs(k: CpuBuilder, entry: Expr, logits: Array, scores: Array) -> None:
    """Writes each accepted token's log-probability, and those of the likeliest tokens at its place."""
    s = k.state
    wanted = k.let(s.logprob_count[s.batch_slot[entry]])
    with k.when(wanted > 0), k.loop(s.accepted_count[entry]) as depth:
        output = s.root_output[entry] + s.accepted_rows[entry, depth] - s.root_row[entry]
        load_logits(k, logits.view(output), scores)
        _, peak = argmax(k, scores)
        log_total = log(k, sum_over(k, scores, lambda score, _: exp(k, score - peak)))
        s.accepted_logprobs[entry, depth] = scores[s.accepted_tokens[entry, depth]] - peak - log_total
        with k.loop(wanted - 1) as rank:
            token, score = argmax(k, scores)
            s.top_tokens[entry, depth, rank] = token
            s.top_logprobs[entry, depth, rank] = score - peak - log_total
            scores[token] = LOWEST
