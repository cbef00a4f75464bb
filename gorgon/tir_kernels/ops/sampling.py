"""From logits to tokens: the target's samples, which accept a path of each tree, and a drafter's proposals.

A token is drawn by the Gumbel-max trick: add noise to the log-weights and take the largest. The noise depends only on
the seed, the position and the token. A draw is thus the same in any batch or tree, and a drafter that adds the same
noise often foresees it.
"""

from dataclasses import dataclass

from gorgon.formats.weights import PANEL
from gorgon.support.arithmetic import round_up
from gorgon.tir_kernels.ops.base import Operand, Operands, Operator
from gorgon.tir_kernels.ops.trees import PROPOSAL_PROBABILITIES, PROPOSED_TOKENS

# A drafter's logits are multiplied by this, since its best token is likelier to be the target's best than to be drawn
# from its own distribution.
SHARPNESS = 1.5
# Medusa's typical acceptance takes a token whose probability exceeds min(threshold, alpha * exp(-entropy)).
TYPICAL_THRESHOLD = 0.09
TYPICAL_ALPHA = 0.3


@dataclass(frozen=True)
class Accept(Operator):
    """Samples at each tree's root, descends to the child that holds that token, and repeats.

    The tokens are thus those of plain decoding. Sampling applies the slot's biases, mask, penalties, temperature,
    top-k, top-p and min-p, in that order. Log-probabilities are those of the model's own distribution, before all that.
    """

    name = "accept"
    updates_state = (
        *("accepted_count", "accepted_tokens", "accepted_rows", "accepted_sources"),
        *("accepted_logprobs", "top_tokens", "top_logprobs"),
    )
    vocabulary: int

    @property
    def inputs(self) -> Operands:
        return {"logits": Operand(("outputs", self.vocabulary))}


@dataclass(frozen=True)
class Propose(Operator):
    """Returns each output's best tokens under the noise that the target will use, and their probabilities.

    `vocabulary` has the target's id for each of the drafter's logits. Only the first `proposals` columns of the results
    are defined, and -1 stands where the drafter has no more tokens to offer.
    """

    name = "propose"
    reads_state = True
    size: int  # of the drafter's vocabulary
    shift: int  # as in `Plant`

    @property
    def inputs(self) -> Operands:
        return {
            "logits": Operand(("outputs", self.size)),
            "vocabulary": Operand((round_up(self.size, PANEL),), "int32"),
        }

    @property
    def outputs(self) -> Operands:
        return {"proposed": PROPOSED_TOKENS, "probabilities": PROPOSAL_PROBABILITIES}
