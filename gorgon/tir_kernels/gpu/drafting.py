"""A drafter's proposals."""

from tvm import tirx

from gorgon.tir_kernels.dsl.expressions import Expr, select
from gorgon.tir_kernels.dsl.maths import LOWEST
from gorgon.tir_kernels.gpu.builder import GpuBuilder
from gorgon.tir_kernels.gpu.maths import fast_exp
from gorgon.tir_kernels.gpu.sampling import BlockSampler
from gorgon.tir_kernels.gpu.scores import BlockScores, padded_scores, score_threads
from gorgon.tir_kernels.ops.sampling import SHARPNESS, Propose
from gorgon.tir_kernels.portable.sampling import FAR, Noise, adds_noise, filters_drafts, is_adjusted, is_usable, margin
from gorgon.tir_kernels.portable.scored_rows import DraftRow, invert_vocabulary


def propose(k: GpuBuilder, op: Propose) -> None:
    """Gumbel top-k of logits [outputs, size]: the best tokens by logit + temperature * noise, and their softmax.

    A block takes one output, and selects the best token once for each proposal. Only the thread that owned it then
    reads its scores again, so further proposals cost little.
    """
    s = k.state
    logits = k.operand("logits")
    vocabularies = k.operand("vocabulary")
    proposed = k.operand("proposed")
    probabilities = k.operand("probabilities")
    all_scores = k.workspace("scores", "float32", k.capacity.most_outputs, padded_scores(op.size))
    counts = k.workspace("counts", "int32", k.capacity.most_outputs, padded_scores(op.size))
    # Each block inverts the vocabulary for itself, since a launch for that would slow the requests that need none.
    indices = k.workspace("indices", "int32", k.capacity.most_outputs, k.capacity.vocabulary)

    with k.block_for_each("outputs", score_threads(op.size)) as output:
        tokens = (vocabularies.view(output) if op.per_output else vocabularies).reshape(op.size)

        def token_at(index: Expr) -> Expr:
            return tokens[tirx.min(index, op.size - 1)]

        scores = BlockScores(k, all_scores.view(output))
        row = DraftRow(k, output, op.shift, tokens, indices.view(output))
        sampler = BlockSampler(k, row.slot, scores, counts.view(output))
        limit = k.let(s.token_limit[0])
        temperature = k.let(s.temperature[row.slot])

        def usable(index: Expr, logit: Expr) -> Expr:
            return select(tirx.all(is_usable(logit), token_at(index) < limit), logit, LOWEST)

        scores.rewrite(usable, logits.view(output))
        with k.when(is_adjusted(k, row.slot)):
            invert_vocabulary(k, tokens, indices.view(output))
            sampler.adjust(row)
        with k.when(adds_noise(k, op, row.slot)):
            noise = Noise(k, s.seed.view(row.slot), row.next_position)

            def noise_at(index: Expr) -> Expr:
                return noise.at(k.let(token_at(index)))

            with k.when(filters_drafts(k, row.slot)):
                floor = sampler.filter(scores.best()[1])
                _, winner = sampler.draw(noise_at)
                scores.rewrite(lambda index, score: margin(score, score + noise_at(index), floor, winner, temperature))
            with k.otherwise():
                scores.rewrite(lambda index, score: score + noise_at(index) * temperature)
        _, peak = scores.best()

        def weight(score: Expr) -> Expr:
            return fast_exp(k, tirx.max(score - peak, -FAR) * SHARPNESS)

        total = scores.sum(weight)
        with k.loop(op.shortlist or s.proposals[0]) as rank:
            index, score = scores.take_best()
            with k.when(k.thread < 1):
                proposed[output, rank] = select(score > LOWEST, token_at(index), -1)
                probabilities[output, rank] = weight(score) / total
