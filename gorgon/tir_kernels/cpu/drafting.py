"""A drafter's proposals: the top-k of each output's logits, by selection, with a task for each output."""

from tvm import tirx

from gorgon.formats.state import Place
from gorgon.support.arithmetic import round_up
from gorgon.tir_kernels.cpu.builder import CpuBuilder
from gorgon.tir_kernels.cpu.filters import filter_floor, to_log_weights
from gorgon.tir_kernels.cpu.sampling import WORK_ROWS, adjust
from gorgon.tir_kernels.cpu.scores import argmax, rewrite, sum_over
from gorgon.tir_kernels.dsl.arrays import Array
from gorgon.tir_kernels.dsl.expressions import Expr, select
from gorgon.tir_kernels.dsl.maths import LOWEST, exp, fma
from gorgon.tir_kernels.dsl.vector import LANES, max_lanes, padded, splat, vectors
from gorgon.tir_kernels.ops.sampling import SHARPNESS, Propose
from gorgon.tir_kernels.portable.sampling import Noise, adds_noise, filters_drafts, is_adjusted, is_usable, margin
from gorgon.tir_kernels.portable.scored_rows import DraftRow, invert_vocabulary


def propose(k: CpuBuilder, op: Propose) -> None:
    s = k.state
    logits = k.operand("logits")
    vocabularies = k.operand("vocabulary")
    proposed = k.operand("proposed")
    probabilities = k.operand("probabilities")
    work = k.tensor("work", "float32", ("outputs", WORK_ROWS, round_up(op.size, LANES)), output=True)
    inverses = k.tensor("indices", "int32", ("outputs" if op.per_output else 1, k.capacity.vocabulary), output=True)

    if not op.per_output:
        adjusted = k.register(0)
        with k.loop(k.scalar("outputs")) as output:
            with k.when(is_adjusted(k, k.let(s.row_place[s.output_row[output], Place.SLOT]))):
                adjusted.value = 1
        with k.when(adjusted.value > 0):
            invert_vocabulary(k, vocabularies.reshape(op.size), inverses.view(0))

    with k.parallel(k.scalar("outputs")) as output:
        scores, spare, weights = (work.view(output, row) for row in range(WORK_ROWS))
        vocabulary = vocabularies.view(output) if op.per_output else vocabularies
        tokens = vocabulary.reshape(op.size)
        indices = inverses.view(output if op.per_output else 0)
        row = DraftRow(k, output, op.shift, tokens, indices)
        if op.per_output:
            with k.when(is_adjusted(k, row.slot)):
                invert_vocabulary(k, tokens, indices)
        limit = k.let(s.token_limit[0])
        temperature = k.let(s.temperature[row.slot])
        for start, lanes in vectors(k, op.size):
            logit = k.let(padded(k, logits.load((output, start), lanes), LOWEST))
            usable = select(is_usable(logit), logit, LOWEST)
            scores[start] = select(vocabulary.load(start, LANES) < limit, usable, LOWEST)
        adjust(k, row, scores, spare)
        with k.when(adds_noise(k, op, row.slot)):
            noise = Noise(k, s.seed.view(row.slot), row.next_position)

            def noise_at(start: Expr) -> Expr:
                return noise.at(vocabulary.load(start, LANES))

            with k.when(filters_drafts(k, row.slot)):
                to_log_weights(k, scores, argmax(k, scores)[1], temperature)
                floor = filter_floor(k, row.slot, scores, spare, weights)
                rewrite(k, scores, lambda score, start: score + noise_at(start), spare)
                _to_margins(k, scores, spare, floor, temperature)
            with k.otherwise():
                rewrite(k, scores, lambda score, start: fma(noise_at(start), temperature, score))

        _, peak = argmax(k, scores)
        total = sum_over(k, scores, lambda score, _: exp(k, (score - peak) * SHARPNESS))
        with k.loop(op.shortlist or s.proposals[0]) as rank:
            index, score = argmax(k, scores)
            proposed[output, rank] = select(score > LOWEST, vocabulary[index], -1)
            probabilities[output, rank] = exp(k, (score - peak) * SHARPNESS) / total
            scores[index] = LOWEST


def _to_margins(k: CpuBuilder, scores: Array, noisy: Array, floor: Expr, temperature: Expr) -> None:
    best = k.register(splat(LOWEST))
    with k.loop(0, scores.extent(), LANES) as start:
        kept = select(scores.load(start, LANES) >= floor, noisy.load(start, LANES), LOWEST)
        best.value = tirx.max(best.value, kept)
    winner = max_lanes(k, best.value)
    rewrite(k, scores, lambda score, start: margin(score, noisy.load(start, LANES), floor, winner, temperature))
