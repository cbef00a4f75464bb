"""Log-probabilities: of one token with its alternatives, and of a prompt's tokens."""

from gorgon.support.arithmetic import round_up
from gorgon.tir_kernels.cpu.builder import CpuBuilder
from gorgon.tir_kernels.cpu.sampling import load_logits
from gorgon.tir_kernels.cpu.scores import argmax, sum_over
from gorgon.tir_kernels.dsl.arrays import Array
from gorgon.tir_kernels.dsl.maths import LOWEST, exp, log
from gorgon.tir_kernels.dsl.vector import LANES
from gorgon.tir_kernels.ops.scoring import ScorePrompt
from gorgon.tir_kernels.portable.logprobs import LogprobQuery, following_prompt_token

# Each task needs room for a row of scores. With a task for each output, that would double the logits' memory.
_MOST_TASKS = 16


def score_prompt(k: CpuBuilder, op: ScorePrompt) -> None:
    logits = k.operand("logits")
    tasks = min(_MOST_TASKS, k.capacity.most_outputs)
    work = k.tensor("work", "float32", (tasks, round_up(op.vocabulary, LANES)), output=True)
    with (
        k.parallel(tasks) as task,
        k.loop(task, k.scalar("outputs"), tasks) as output,
        following_prompt_token(k, output) as query,
    ):
        record_logprobs(k, query, logits, work.view(task))


def record_logprobs(k: CpuBuilder, query: LogprobQuery, logits: Array, scores: Array) -> None:
    """Answers the query. `scores` is room for the vocabulary in whole vectors."""
    load_logits(k, logits.view(query.output), scores)
    _, peak = argmax(k, scores)
    log_total = log(k, sum_over(k, scores, lambda score, _: exp(k, score - peak)))
    query.logprob[0] = scores[query.token] - peak - log_total
    with k.loop(query.alternatives) as rank:
        token, score = argmax(k, scores)
        query.top_tokens[rank] = token
        query.top_logprobs[rank] = score - peak - log_total
        scores[token] = LOWEST
