"""From logits to tokens: the target's samples, which accept a path of each tree, and a drafter's proposals.

A token is drawn by the Gumbel-max trick: add noise to the log-weights and take the largest. The noise depends only on
the seed, the position and the token. A draw is thus the same in any batch or tree, and a drafter that adds the same
noise often foresees it.
"""

from dataclasses import dataclass

import numpy as np

from gorgon.formats.state import MAX_CHILDREN, Node, Place
from gorgon.formats.weights import PANEL
from gorgon.support.arithmetic import round_up
from gorgon.tir_kernels.ops.base import Arrays, Operand, Operands, Operator
from gorgon.tir_kernels.ops.maths import best_first, log_softmax, softmax
from gorgon.tir_kernels.ops.sampler import (
    LARGEST_LOGIT,
    adjust,
    draw,
    filter_floor,
    finite_logits,
    gumbel_noise,
    log_weights,
)
from gorgon.tir_kernels.ops.step import Step
from gorgon.tir_kernels.ops.trees import PROPOSAL_PROBABILITIES, PROPOSED_TOKENS

# A drafter's logits are multiplied by this, since its best token is likelier to be the target's best than to be drawn
# from its own distribution.
SHARPNESS = 1.5
NEARLY_GREEDY = 0.01  # up to this temperature the filters hardly change a draw, so a drafter leaves them out
# Medusa's typical acceptance takes a token whose probability exceeds min(threshold, alpha * exp(-entropy)).
TYPICAL_THRESHOLD = 0.09
TYPICAL_ALPHA = 0.3


@dataclass(frozen=True)
class Accept(Operator):
    """Samples at each tree's root, descends to the child that holds that token, and repeats.

    The tokens are thus those of plain decoding. Sampling applies the slot's biases, mask, penalties, temperature,
    top-k, top-p and min-p, in that order. Log-probabilities are those of the model's own distribution, before all that.

    Typical acceptance also descends to each child that is likely enough, and keeps the deepest and then likeliest path.
    No path goes on past a stop id.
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

    def reference(self, step: Step, logits: np.ndarray) -> Arrays:
        for entry in range(step.sequences):
            step.accepted_count[entry] = 0
            if not step.batch_samples[entry]:
                continue
            best = _descend(step, entry, step.root_row[entry], logits)
            count = len(best.rows)
            foreseen = step.nodes[entry, step.row_node[best.rows[1:]], Node.SOURCES]
            step.accepted_count[entry] = count
            step.accepted_rows[entry, :count] = best.rows
            step.accepted_tokens[entry, :count] = best.tokens
            step.accepted_sources[entry, :count] = [*foreseen, 0]
            _record_logprobs(step, entry, logits)
        return {}


@dataclass(frozen=True)
class _Path:
    rows: list[int]
    tokens: list[int]  # the one that follows each row
    log_weight: float = 0.0  # of its draft tokens, under typical acceptance


def _descend(step: Step, entry: int, row: int, logits: np.ndarray) -> _Path:
    """Returns the best path that starts at a row."""
    slot = step.batch_slot[entry]
    output = _output_of(step, entry, row)
    scores = log_weights(step, row, output, logits[output])
    sampled = draw(step, row, scores)
    typical = step.typical[slot] and step.temperature[slot] > 0
    stop_ids = step.stop_ids[slot, : step.stop_count[slot]]

    paths = [_Path([row], [sampled])]
    for child in step.children(entry, row):
        token = int(step.row_token[child])
        acceptable = token == sampled or (typical and _is_typical(scores, token))
        if acceptable and token not in stop_ids:
            rest = _descend(step, entry, child, logits)
            log_weight = scores[token] + rest.log_weight if typical else 0.0
            paths.append(_Path([row, *rest.rows], [token, *rest.tokens], log_weight))
    return max(paths, key=lambda path: (len(path.rows), path.log_weight, -path.rows[-1]))


def _is_typical(scores: np.ndarray, token: int) -> bool:
    probabilities = softmax(scores)
    possible = probabilities[probabilities > 0]
    entropy = -np.sum(possible * np.log(possible))
    return probabilities[token] > min(TYPICAL_THRESHOLD, TYPICAL_ALPHA * np.exp(-entropy))


def _output_of(step: Step, entry: int, row: int) -> int:
    return step.root_output[entry] + row - step.root_row[entry]


def _record_logprobs(step: Step, entry: int, logits: np.ndarray) -> None:
    alternatives = step.logprob_count[step.batch_slot[entry]] - 1
    if alternatives < 0:
        return
    for depth, row in enumerate(step.accepted_path(entry)):
        logprobs = log_softmax(finite_logits(step, logits[_output_of(step, entry, row)]))
        likeliest = best_first(logprobs)[:alternatives]
        step.accepted_logprobs[entry, depth] = logprobs[step.accepted_tokens[entry, depth]]
        step.top_tokens[entry, depth, :alternatives] = likeliest
        step.top_logprobs[entry, depth, :alternatives] = logprobs[likeliest]


@dataclass(frozen=True)
class Propose(Operator):
    """Returns each output's best tokens under the noise that the target will use, and their probabilities.

    It applies the slot's biases, penalties and filters as `Accept` does, so its first token is the one that the target
    would draw from the same logits. The others follow by how far they fall short of being drawn. That includes those
    which a filter removes, since the target's own logits may keep them.

    `vocabulary` has the target's id for each of the drafter's logits, and with `per_output` a row of them for each
    output. Only the first `proposals` columns of the results are defined, and -1 stands where the drafter has no more
    tokens to offer.

    A `shortlist` is for logits that a later operator corrects. It has that many columns. Where the slot has filters,
    it is made without them and without the noise, which both are left to that operator.
    """

    name = "propose"
    reads_state = True
    size: int  # of the drafter's vocabulary
    shift: int  # as in `Plant`
    shortlist: int = 0
    per_output: bool = False

    @property
    def inputs(self) -> Operands:
        padded = round_up(self.size, PANEL)
        return {
            "logits": Operand(("outputs", self.size)),
            "vocabulary": Operand(("outputs", padded) if self.per_output else (padded,), "int32"),
        }

    @property
    def outputs(self) -> Operands:
        return {"proposed": PROPOSED_TOKENS, "probabilities": PROPOSAL_PROBABILITIES}

    def reference(self, step: Step, logits: np.ndarray, vocabulary: np.ndarray) -> Arrays:
        proposed = np.ma.masked_all((step.outputs, MAX_CHILDREN), np.int32)
        probabilities = np.ma.masked_all((step.outputs, MAX_CHILDREN), float)
        for output in range(step.outputs):
            tokens = (vocabulary[output] if self.per_output else vocabulary)[: self.size]
            usable = (np.abs(logits[output]) < LARGEST_LOGIT) & (tokens < step.token_limit[0])
            scores = np.full(self.size, -np.inf)
            if usable.any():
                scores[usable] = self._scores(step, output, logits[output, usable], tokens[usable])
            best = best_first(scores)[: self.shortlist or step.proposals[0]]
            proposed[output, : len(best)] = np.where(usable[best], tokens[best], -1)
            if usable.any():
                probabilities[output, : len(best)] = softmax(SHARPNESS * scores)[best]
        return {"proposed": proposed, "probabilities": probabilities}

    def _scores(self, step: Step, output: int, logits: np.ndarray, tokens: np.ndarray) -> np.ndarray:
        row = step.output_row[output]
        slot, position, _, shared = step.row_place[row, : Place.PATH]
        nodes = step.nodes[step.output_entry[output]]
        text = step.tokens[slot, : shared + self.shift].tolist()
        node = step.row_node[row]
        while node > 0:
            text.append(nodes[node, Node.TOKEN])
            node = nodes[node, Node.PARENT]
        by_token = np.zeros(step.capacity.vocabulary)
        by_token[tokens] = logits
        adjust(step, slot, text, by_token)
        scores = by_token[tokens]

        if self.shortlist and filters_drafts(step, slot):
            return scores
        return draw_margins(step, slot, scores, gumbel_noise(step.seed[slot], position + self.shift + 1, tokens))


def filters_drafts(step: Step, slot: int) -> bool:
    filtered = step.top_k[slot] > 0 or step.top_p[slot] < 1 or step.min_p[slot] > 0
    return bool(filtered and step.temperature[slot] > NEARLY_GREEDY)


def draw_margins(step: Step, slot: int, logits: np.ndarray, noise: np.ndarray) -> np.ndarray:
    """Returns how far each logit falls short of being drawn under that noise, but for a constant."""
    temperature = float(step.temperature[slot])
    noisy = logits + temperature * noise
    if not filters_drafts(step, slot):
        return noisy
    tempered = (logits - logits.max()) / temperature
    above_floor = (tempered - filter_floor(step, slot, tempered)) * temperature
    return np.minimum(above_floor, noisy - noisy[above_floor >= 0].max())
