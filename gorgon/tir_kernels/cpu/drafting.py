"""A drafter's proposals: the top-k of each output's logits, by selection, with a task for each output."""

from gorgon.formats.state import Place
from gorgon.support.arithmetic import round_up
from gorgon.tir_kernels.cpu.builder import CpuBuilder
from gorgon.tir_kernels.cpu.scores import argmax, rewrite, sum_over
from gorgon.tir_kernels.dsl.expressions import select
from gorgon.tir_kernels.dsl.maths import LOWEST, exp, fma
from gorgon.tir_kernels.dsl.vector import LANES, padded, vectors
from gorgon.tir_kernels.ops.sampling import SHARPNESS, Propose
from gorgon.tir_kernels.portable.sampling import Noise, is_finite


def propose(k: CpuBuilder, op: Propose) -> None:
    s = k.state
    logits = k.operand("logits")
    vocabulary = k.operand("vocabulary")
    proposed = k.operand("proposed")
    probabilities = k.operand("probabilities")
    work = k.tensor("work", "float32", ("outputs", round_up(op.size, LANES)), output=True)

    with k.parallel(k.scalar("outputs")) as output:
        scores = work.view(output)
        place = s.row_place.view(s.output_row[output])
        limit = k.let(s.token_limit[0])
        temperature = k.let(s.temperature[place[Place.SLOT]])
        for start, lanes in vectors(k, op.size):
            logit = k.let(padded(k, logits.load((output, start), lanes), LOWEST))
            usable = select(is_finite(logit), logit, LOWEST)
            scores[start] = select(vocabulary.load(start, LANES) < limit, usable, LOWEST)
        with k.when(temperature > 0.0):
            noise = Noise(k, s.seed.view(place[Place.SLOT]), k.let(place[Place.POSITION] + op.shift + 1))
            rewrite(k, scores, lambda score, start: fma(noise.at(vocabulary.load(start, LANES)), temperature, score))

        _, peak = argmax(k, scores)
        total = sum_over(k, scores, lambda score, _: exp(k, (score - peak) * SHARPNESS))
        with k.loop(s.proposals[0]) as rank:
            index, score = argmax(k, scores)
            proposed[output, rank] = select(score > LOWEST, vocabulary[index], -1)
            probabilities[output, rank] = exp(k, (score - peak) * SHARPNESS) / total
            scores[index] = LOWEST
