import numpy as np

from gorgon.formats.state import Capacity
from gorgon.tir_kernels.ops.scoring import ScorePrompt
from tests.support.numerics import normal
from tests.tir_kernels.ops.cases import Case, on
from tests.tir_kernels.steps import Entry, lay_out

SIZE = 2501  # takes a GPU's block several turns


@on(Case(ScorePrompt(SIZE), capacity=Capacity(sequences=5, rows=40, context=64, vocabulary=SIZE)))
def test_only_the_tokens_of_prompts_that_ask_are_scored(run, step, rng):
    """The entries are a prompt's middle, a prompt's end, a tree, a prompt that does not ask, and one more token."""
    entries = [Entry(3, 5, 19), Entry(0, 0, 4), Entry(1, 9, 1, (-1, 0, 0)), Entry(4, 0, 3), Entry(2, 7)]
    outputs = lay_out(step, entries)
    step.prompt_length[:] = (4, 10, 9, 30, 20)
    step.logprob_count[:] = (1, 3, 129, 4, 0)
    step.token_limit[0] = SIZE - 10
    step.tokens[:] = rng.integers(SIZE - 10, size=step.tokens.shape)
    step.tokens[3, 6] = SIZE - 1  # which the tokenizer lacks
    logits = 3 * normal(rng, outputs, SIZE)
    logits[1, [7, 2000]] = 20
    logits[2, 5] = np.nan
    logits[3, -1] = 50
    run(logits=logits)
    assert np.flatnonzero(step.prompt_logprobs).tolist() == [*range(22), outputs - 1]
    assert step.prompt_logprobs[0] < -1e38
    assert step.prompt_top_tokens[1, :2].tolist() == [7, 2000]
    assert step.prompt_top_logprobs[outputs - 1].all()
