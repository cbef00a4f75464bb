"""A drafter's proposals."""

from tvm import tirx

from gorgon.formats.state import Place
from gorgon.tir_kernels.dsl.expressions import Expr, select
from gorgon.tir_kernels.dsl.maths import LOWEST
from gorgon.tir_kernels.gpu.builder import GpuBuilder
from gorgon.tir_kernels.gpu.maths import fast_exp
from gorgon.tir_kernels.gpu.scores import BlockScores, padded_scores, score_threads
from gorgon.tir_kernels.ops.sampling import SHARPNESS, Propose
from gorgon.tir_kernels.portable.sampling import FAR, Noise, is_finite


def propose(k: GpuBuilder, op: Propose) -> None:
    """Gumbel top-k of logits [outputs, size]: the best tokens by logit + temperature * noise, and their softmax.

    A block takes one output, and selects the best token once for each proposal. Only the thread that owned it then
    reads its scores again, so further proposals cost little.
    """
    s = k.state
    logits = k.operand("logits")
    vocabulary = k.operand("vocabulary")
    proposed = k.operand("proposed")
    probabilities = k.operand("probabilities")
    all_scores = k.workspace("scores", "float32", k.capacity.most_outputs, padded_scores(op.size))

    def token_at(index: Expr) -> Expr:
        return vocabulary[tirx.min(index, op.size - 1)]

    with k.block_for_each("outputs", score_threads(op.size)) as output:
        scores = BlockScores(k, all_scores.view(output))
        place = s.row_place.view(s.output_row[output])
        limit = k.let(s.token_limit[0])
        temperature = k.let(s.temperature[place[Place.SLOT]])

        def usable(index: Expr, logit: Expr) -> Expr:
            return select(tirx.all(is_finite(logit), token_at(index) < limit), logit, LOWEST)

        scores.rewrite(usable, logits.view(output))
        with k.when(temperature > 0.0):
            noise = Noise(k, s.seed.view(place[Place.SLOT]), k.let(place[Place.POSITION] + op.shift + 1))
            scores.rewrite(lambda index, score: score + noise.at(k.let(token_at(index))) * temperature)
        _, peak = scores.best()

        def weight(score: Expr) -> Expr:
            return fast_exp(k, tirx.max(score - peak, -FAR) * SHARPNESS)

        total = scores.sum(weight)
        with k.loop(s.proposals[0]) as rank:
            index, score = scores.take_best()
            with k.when(k.thread < 1):
                proposed[output, rank] = select(score > LOWEST, token_at(index), -1)
                probabilities[output, rank] = weight(score) / total
