"""A drafter's proposals, with a block for each of its outputs."""

from tvm import tirx

from gorgon.formats.state import MAX_CHILDREN, Place
from gorgon.tir_kernels.cuda.builder import GpuBuilder
from gorgon.tir_kernels.cuda.scalars import exp
from gorgon.tir_kernels.cuda.scores import Scores, padded_size, threads_for
from gorgon.tir_kernels.dsl.expressions import Expr, bits, select
from gorgon.tir_kernels.dsl.maths import LOWEST
from gorgon.tir_kernels.ops.sampling import SHARPNESS, Propose
from gorgon.tir_kernels.portable.sampling import FAR, Noise


def propose(k: GpuBuilder, op: Propose) -> None:
    size = op.size
    shift = op.shift
    s, outputs = k.state, k.scalar("outputs")
    logits, vocabulary = k.tensor("logits", "float32", ("outputs", size)), k.tensor("vocabulary", "int32", (size,))
    tokens = k.tensor("proposed", "int32", ("outputs", MAX_CHILDREN), output=True)
    probabilities = k.tensor("probabilities", "float32", ("outputs", MAX_CHILDREN), output=True)
    work = k.workspace("float32", k.capacity.most_outputs, padded_size(size))

    with k.launch(lambda outputs: (outputs,), threads_for(size)), k.when(k.block[0] < outputs):
        output = k.block[0]
        scores, place = Scores(k, work.view(output)), s.row_place.view(s.output_row[output])
        limit, temperature = k.let(s.token_limit[0]), k.let(s.temperature[place[Place.SLOT]])

        def token_at(index: Expr) -> Expr:
            return vocabulary[tirx.min(index, size - 1)]

        def usable(index: Expr, logit: Expr) -> Expr:
            return select(
                tirx.all((bits(logit, "int32") & 0x7FFFFFFF) < 0x7F800000, token_at(index) < limit), logit, LOWEST
            )

        def chance(score: Expr) -> Expr:
            return exp(k, tirx.max(score - peak, -FAR) * SHARPNESS)

        scores.rewrite(usable, logits.view(output))
        with k.when(temperature > 0.0):
            noise = Noise(k, s.seed.view(place[Place.SLOT]), k.let(place[Place.POSITION] + shift + 1))
            scores.rewrite(lambda index, score: score + noise.at(k.let(token_at(index))) * temperature)
        peak = scores.best()[1]
        total = scores.sum(chance)
        with k.loop(s.proposals[0]) as rank:
            index, score = scores.take_best()
            with k.when(k.thread < 1):
                tokens[output, rank] = select(score > LOWEST, token_at(index), -1)
                probabilities[output, rank] = chance(score) / total
