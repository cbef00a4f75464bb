"""The log-probabilities of a prompt's own tokens."""

from dataclasses import dataclass

import numpy as np

from gorgon.formats.state import Place
from gorgon.tir_kernels.ops.base import Arrays, Operand, Operands, Operator
from gorgon.tir_kernels.ops.maths import best_first, log_softmax
from gorgon.tir_kernels.ops.sampler import finite_logits
from gorgon.tir_kernels.ops.step import Step

_IMPOSSIBLE = -3.0e38  # the log-probability of an id that the tokenizer lacks; kernels compute with no infinity


@dataclass(frozen=True)
class ScorePrompt(Operator):
    """For each output that a token of the prompt follows, reports that token's log-probability and the likeliest ones.

    The slot's `logprob_count` says how many. The numbers are those that `Accept` reports for a sampled token.
    """

    name = "score_prompt"
    updates_state = ("prompt_logprobs", "prompt_top_tokens", "prompt_top_logprobs")
    vocabulary: int

    @property
    def inputs(self) -> Operands:
        return {"logits": Operand(("outputs", self.vocabulary))}

    def reference(self, step: Step, logits: np.ndarray) -> Arrays:
        for output, row in enumerate(step.output_row[: step.outputs]):
            slot = step.row_place[row, Place.SLOT]
            following = step.row_place[row, Place.POSITION] + 1
            alternatives = step.logprob_count[slot] - 1
            if alternatives < 0 or following >= step.prompt_length[slot]:
                continue
            logprobs = np.maximum(log_softmax(finite_logits(step, logits[output])), _IMPOSSIBLE)
            likeliest = best_first(logprobs)[:alternatives]
            step.prompt_logprobs[output] = logprobs[step.tokens[slot, following]]
            step.prompt_top_tokens[output, :alternatives] = likeliest
            step.prompt_top_logprobs[output, :alternatives] = logprobs[likeliest]
        return {}
