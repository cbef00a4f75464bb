"""Log-probabilities: of one token with its alternatives, and of a prompt's tokens. A block takes a row of logits."""

from gorgon.tir_kernels.dsl.arrays import Array
from gorgon.tir_kernels.dsl.maths import log
from gorgon.tir_kernels.gpu.builder import GpuBuilder
from gorgon.tir_kernels.gpu.sampling import load_logits, weight_of
from gorgon.tir_kernels.gpu.scores import BlockScores, padded_scores, score_threads
from gorgon.tir_kernels.ops.scoring import ScorePrompt
from gorgon.tir_kernels.portable.logprobs import LogprobQuery, following_prompt_token


def score_prompt(k: GpuBuilder, op: ScorePrompt) -> None:
    logits = k.operand("logits")
    scores = k.workspace("scores", "float32", k.capacity.most_outputs, padded_scores(op.vocabulary))
    with (
        k.block_for_each("outputs", score_threads(op.vocabulary)) as output,
        following_prompt_token(k, output) as query,
    ):
        record_logprobs(k, query, logits, BlockScores(k, scores.view(output)))


def record_logprobs(k: GpuBuilder, query: LogprobQuery, logits: Array, scores: BlockScores) -> None:
    load_logits(k, logits.view(query.output), scores)
    _, peak = scores.best()
    log_total = log(k, scores.sum(lambda score: weight_of(k, score - peak)))
    with k.when(k.thread < 1):
        query.logprob[0] = scores.memory[query.token] - peak - log_total
    k.barrier()  # that score may be the next one to be taken out
    with k.loop(query.alternatives) as rank:
        token, score = scores.take_best()
        with k.when(k.thread < 1):
            query.top_tokens[rank] = token
            query.top_logprobs[rank] = score - peak - log_total
