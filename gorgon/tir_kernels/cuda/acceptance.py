"""Accepting on a GPU samples at every node at once, and then descends the tree as a CPU does."""

from tvm import tirx

from gorgon.tir_kernels.cuda.builder import WARP, GpuBuilder
from gorgon.tir_kernels.cuda.sampling import Sampler, load_logits
from gorgon.tir_kernels.cuda.scalars import exp
from gorgon.tir_kernels.cuda.scores import Scores, padded_size, threads_for
from gorgon.tir_kernels.dsl.arrays import Array
from gorgon.tir_kernels.dsl.expressions import Expr
from gorgon.tir_kernels.dsl.maths import log
from gorgon.tir_kernels.dsl.state import State
from gorgon.tir_kernels.ops.sampling import Accept
from gorgon.tir_kernels.portable.acceptance import accept_path


class _Drawn:
    """Answers from what the first launch left."""

    def __init__(self, slot: Expr, scores: Array, tokens: Array, floors: Array) -> None:
        self.slot, self.scores = slot, scores
        self._all_scores, self._tokens, self._floors = scores, tokens, floors

    def sample(self, logits: Array, row: Expr, output: Expr) -> Expr:
        self.scores, self._floor = self._all_scores.view(output), self._floors[output]
        return self._tokens[output]

    def typical_floor(self) -> Expr:
        return self._floor


def accept(k: GpuBuilder, op: Accept) -> None:
    s, sequences, outputs = k.state, k.scalar("sequences"), k.scalar("outputs")
    most, threads = k.capacity.most_outputs, threads_for(k.capacity.vocabulary)
    logits = k.tensor("logits", "float32", (most, k.capacity.vocabulary))
    scores, counts = (k.workspace(dtype, most, padded_size(k.capacity.vocabulary)) for dtype in ("float32", "int32"))
    tokens, floors = k.workspace("int32", most), k.workspace("float32", most)

    with k.launch(lambda outputs: (outputs,), threads), k.when(k.block[0] < outputs):
        output = k.block[0]
        entry = k.let(s.output_entry[output])
        slot, rank = k.let(s.batch_slot[entry]), k.let(output - s.root_output[entry])
        with k.when(s.batch_samples[entry] > 0, rank >= 0, rank < s.tree_size[entry]):
            sampler = Sampler(k, s, slot, Scores(k, scores.view(output)), counts.view(output))
            token = sampler.sample(logits.view(output), k.let(s.output_row[output]), output)
            floor = k.register(0.0, "float32")
            with k.when(s.typical[slot] > 0, s.temperature[slot] > 0.0):
                floor.value = sampler.typical_floor()
            with k.when(k.thread < 1):
                tokens[output], floors[output] = token, floor.value

    with k.launch(lambda sequences: (sequences,), WARP, team=True), k.when(k.block[0] < sequences):
        entry = k.block[0]
        s.accepted_count[entry] = 0
        with k.when(s.batch_samples[entry] > 0):
            accept_path(k, entry, _Drawn(k.let(s.batch_slot[entry]), scores, tokens, floors), logits)

    with k.launch(lambda sequences: (sequences,), threads), k.when(k.block[0] < sequences):
        _record_logprobs(k, s, k.block[0], logits, Scores(k, scores.view(k.block[0])))


def _record_logprobs(k: GpuBuilder, s: State, entry: Expr, logits: Array, scores: Scores) -> None:
    wanted = k.let(s.logprob_count[s.batch_slot[entry]])
    with k.when(wanted > 0), k.loop(s.accepted_count[entry]) as depth:
        load_logits(k, s, logits.view(s.root_output[entry] + s.accepted_rows[entry, depth] - s.root_row[entry]), scores)
        peak = scores.best()[1]
        offset = log(k, scores.sum(lambda score: exp(k, tirx.max(score - peak, -1e4))))
        with k.when(k.thread < 1):
            s.accepted_logprobs[entry, depth] = scores.memory[s.accepted_tokens[entry, depth]] - peak - offset
        k.barrier()
        with k.loop(wanted - 1) as rank:
            token, score = scores.take_best()
            with k.when(k.thread < 1):
                s.top_tokens[entry, depth, rank], s.top_logprobs[entry, depth, rank] = token, score - peak - offset
