"""Prompts that a mixture of experts routes alike however it is rounded.

Where a router nearly ties, rounding may change a row's experts, and with them that row entirely. With a prompt that has
no near-tie, a test can hold every row to its tolerance.
"""

import numpy as np
import torch
from torch.overrides import TorchFunctionMode

from tests.support import tiny

_LOOKAHEAD = 48  # rows past the first near-tie that one pass mends
_MOST_PASSES = 3000


class _RouterWatch(TorchFunctionMode):
    """Notes the margins of every top-k, which in transformers' models only a router takes."""

    def __init__(self, rows):
        super().__init__()
        self.rows = rows
        self.margins = []

    def __torch_function__(self, function, types, args=(), kwargs=None):
        result = function(*args, **(kwargs or {}))
        if function in (torch.topk, torch.Tensor.topk):
            count = result.values.shape[-1]
            scores_groups = args[0].ndim == 3 and len(args[0]) == self.rows  # by a sum, which a near-tie hardly moves
            if count < args[0].shape[-1] and not scores_groups:
                self._note(args[0].flatten(end_dim=-2), count)
        return result

    def _note(self, scores, count):
        eligible = scores[scores.isfinite()].view(len(scores), -1)
        are_probabilities = bool((eligible >= 0).all())
        logits = (eligible.log() if are_probabilities else eligible).sort(descending=True).values
        margins = ((logits[:, count - 1] - logits[:, count]) / logits.std(dim=1)).cpu().numpy()
        if eligible.shape != scores.shape:  # the same router has just chosen groups
            margins = np.minimum(margins, self.margins.pop())
        self.margins.append(margins)


def routing_margins(model, tokens):
    """Returns, as [router, row], how far the last chosen expert leads the next, in units of the logits' spread."""
    with torch.no_grad(), _RouterWatch(len(tokens)) as watch:
        model(torch.tensor([tokens], device=model.device), use_cache=False)
    return np.reshape(watch.margins, (-1, len(tokens)))


def clearly_routed_prompt(model, length, margin):
    """Returns `tiny.prompt(length)`, with other tokens drawn until every router decides every row by that margin."""
    rng = np.random.default_rng(0)
    tokens = np.array(tiny.prompt(length))
    end = length
    for _ in range(_MOST_PASSES):
        [unclear] = np.nonzero((routing_margins(model, tokens[:end].tolist()) < margin).any(axis=0))
        if end == length and not len(unclear):
            return tokens.tolist()
        tokens[unclear] = rng.integers(2, tiny.TOKENS, len(unclear))
        end = min(unclear.min(initial=end) + _LOOKAHEAD, length)
    raise AssertionError(f"found no prompt whose routing has a margin of {margin}")
