"""Log-probabilities under the model's own distribution, before biases, penalties, masks and temperature."""

from gorgon.tir_kernels.cpu.sampling import load_logits
from gorgon.tir_kernels.dsl.builder import Array, Builder, Expr
from gorgon.tir_kernels.dsl.state import State
from gorgon.tir_kernels.dsl.vector import LANES, LOWEST, argmax, exp, log, splat, sum_lanes


def record_logprobs(k: Builder, s: State, entry: Expr, logits: Array, scores: Array) -> None:
    """For each accepted token: its own, and those of the likeliest tokens at its place. `scores` is work space."""
    wanted = k.let(s.logprob_count[s.batch_slot[entry]])
    with k.when(wanted > 0), k.loop(s.accepted_count[entry]) as depth:
        output = s.root_output[entry] + s.accepted_rows[entry, depth] - s.root_row[entry]
        load_logits(k, s, logits.window(output), scores)
        peak, total = argmax(k, scores)[1], k.register(splat(0.0))
        with k.loop(0, scores.shape[0], LANES) as start:
            total.value = total.value + exp(k, scores.load(start, LANES) - peak)
        offset = log(k, sum_lanes(k, total.value))
        s.accepted_logprobs[entry, depth] = scores[s.accepted_tokens[entry, depth]] - peak - offset
        with k.loop(wanted - 1) as rank:
            token, score = argmax(k, scores)
            s.top_tokens[entry, depth, rank], s.top_logprobs[entry, depth, rank] = token, score - peak - offset
            scores[token] = LOWEST
