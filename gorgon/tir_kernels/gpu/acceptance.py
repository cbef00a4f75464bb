"""Verifies draft trees by sampling at all their nodes at once."""

from gorgon.tir_kernels.dsl.arrays import Array
from gorgon.tir_kernels.dsl.expressions import Expr
from gorgon.tir_kernels.gpu.builder import GpuBuilder
from gorgon.tir_kernels.gpu.limits import WARP
from gorgon.tir_kernels.gpu.logprobs import record_logprobs
from gorgon.tir_kernels.gpu.sampling import BlockSampler
from gorgon.tir_kernels.gpu.scores import BlockScores, padded_scores, score_threads
from gorgon.tir_kernels.ops.sampling import Accept
from gorgon.tir_kernels.portable.acceptance import accept_path
from gorgon.tir_kernels.portable.logprobs import each_accepted_token


def accept(k: GpuBuilder, op: Accept) -> None:
    """Turns logits [outputs, vocabulary] into each sequence's accepted tokens, in three launches.

    1. A block for each node draws its token. A CPU samples only along the path, but here the other draws are free.
    2. A warp for each sequence descends its tree by those draws.
    3. A block for each sequence that wants log-probabilities computes them along the path.
    """
    s = k.state
    logits = k.operand("logits")
    threads = score_threads(op.vocabulary)
    most_outputs = k.capacity.most_outputs
    scores = k.workspace("scores", "float32", most_outputs, padded_scores(op.vocabulary))
    counts = k.workspace("counts", "int32", most_outputs, padded_scores(op.vocabulary))
    drawn_tokens = k.workspace("drawn_tokens", "int32", most_outputs)
    typical_floors = k.workspace("typical_floors", "float32", most_outputs)

    with k.block_for_each("outputs", threads) as output:
        entry = k.let(s.output_entry[output])
        slot = k.let(s.batch_slot[entry])
        rank = k.let(output - s.root_output[entry])
        with k.when(s.batch_samples[entry] > 0, rank >= 0, rank < s.tree_size[entry]):
            sampler = BlockSampler(k, slot, BlockScores(k, scores.view(output)), counts.view(output))
            token = sampler.sample(logits.view(output), k.let(s.output_row[output]), output)
            floor = k.register(0.0, "float32")
            with k.when(s.typical[slot] > 0, s.temperature[slot] > 0.0):
                floor.value = sampler.typical_floor()
            with k.when(k.thread < 1):
                drawn_tokens[output] = token
                typical_floors[output] = floor.value

    with k.block_for_each("sequences", WARP, lockstep=True) as entry:
        s.accepted_count[entry] = 0
        with k.when(s.batch_samples[entry] > 0):
            draws = _StoredDraws(k.let(s.batch_slot[entry]), scores, drawn_tokens, typical_floors)
            accept_path(k, entry, draws, logits)

    with k.block_for_each("sequences", threads) as entry, each_accepted_token(k, entry) as query:
        record_logprobs(k, query, logits, BlockScores(k, scores.view(entry)))


class _StoredDraws:
    """Answers the descent's questions from what the first launch left, by output."""

    def __init__(self, slot: Expr, scores: Array, tokens: Array, floors: Array) -> None:
        self.slot = slot
        self.scores = scores
        self._all_scores = scores
        self._tokens = tokens
        self._floors = floors

    def sample(self, logits: Array, row: Expr, output: Expr) -> Expr:
        self.scores = self._all_scores.view(output)
        self._floor = self._floors[output]
        return self._tokens[output]

    def typical_floor(self) -> Expr:
        return self._floor
