"""The reference of one sequence's draft candidates: a tree that all the drafters grow."""

from collections.abc import Sequence

import numpy as np

from gorgon.formats.state import IMAGE_ROW, MAX_DEPTH, MAX_NODES, PAGE, Node, NodeSource
from gorgon.tir_kernels.ops import learned
from gorgon.tir_kernels.ops.confidence import NOT_PROPOSED, NOT_RUN, Evidence, LearnedProposal, Proposal
from gorgon.tir_kernels.ops.step import Step

LONGEST_MATCH = 16  # that prompt lookup tells apart; no suffix of the learned drafter is longer
SEARCHED_TOKENS = 16384  # bounds its cost in a long context
NEAR_FLOOR = 0.25  # of `node_floor`; a learned successor below that is not even worth scoring
RIVALLING_TABLE = 2  # in a tree that a drafter grows, successors of shorter suffixes add nothing but time
SMALLEST_SCORE = 1e-30  # above zero, which marks a node that must not be taken


class Candidates:
    """The candidates of one batch entry. A node's score is the chance that its whole path is accepted."""

    def __init__(self, step: Step, entry: int) -> None:
        self._step = step
        self.entry = entry
        self.slot = step.batch_slot[entry]
        self.root_position = step.batch_start[entry] + step.batch_chain[entry] - 1
        self.nodes = step.nodes[entry]
        self.scores = step.node_score[entry]
        self.priors = step.node_prior[entry]
        self.fixed = step.choice_count[self.slot] > 0  # whether the request fixes the tree's shape
        # The index of each node of that shape, by its parent's index and its rank among the drafter's proposals.
        choices = step.choices[self.slot, 1 : step.choice_count[self.slot]].tolist()
        self._choices = {(parent, rank): index for index, (parent, rank) in enumerate(choices, start=1)}
        # Accepting a node at depth d yields d + 1 tokens, and all must fit the sequence's length limit.
        room = step.length_limit[self.slot] - self.root_position - 2
        self.max_depth = min(room, step.batch_budget[entry], MAX_DEPTH)

    @property
    def count(self) -> int:
        return int(self._step.node_count[self.entry])

    def children(self, node: int) -> np.ndarray:
        return np.flatnonzero(self.nodes[: self.count, Node.PARENT] == node)

    def lineage(self, node: int) -> list[int]:
        """Returns the nodes from below the root down to `node`."""
        return [*self.lineage(self.nodes[node, Node.PARENT]), node] if node > 0 else []

    def can_grow(self, node: int) -> bool:
        return not self.nodes[node, Node.GROWN] and self.nodes[node, Node.DEPTH] < self.max_depth

    def has_choices(self, node: int) -> bool:
        """Returns whether the fixed tree goes on below a node."""
        return any(parent == self.nodes[node, Node.CHOICE] for parent, _ in self._choices)

    def plant(self) -> None:
        """Starts again from the root and the host's hints. Hints are certain, unless they lie too deep."""
        step = self._step
        step.node_count[self.entry] = 0
        step.expansion_count[self.entry] = 0
        self._append({Node.TOKEN: step.tokens[self.slot, self.root_position], Node.PARENT: -1}, score=1.0, prior=1.0)
        for token, parent in step.batch_hints[self.entry, : step.batch_hint_count[self.entry]]:
            depth = self.nodes[parent, Node.DEPTH] + 1
            self.nodes[parent, Node.GROWN] = 1
            fields = {Node.TOKEN: token, Node.PARENT: parent, Node.DEPTH: depth, Node.SOURCES: NodeSource.HINT}
            self._append(fields, score=float(depth <= self.max_depth), prior=1.0)

    def expand(self, node: int) -> None:
        """Notes that the drafter runs on a node."""
        self.nodes[node, Node.EXPANSION] = self._step.expansion_count[self.entry]
        self._step.expansion_count[self.entry] += 1

    def grow(self, parent: int, proposals: Sequence[tuple[int, float]] | None = None) -> float:
        """Adds the drafter's (token, probability) pairs, if it has run, the learned successors and lookup's token.

        A token is added once. Returns the drafter's gain: how far the scores of its tokens exceed both `node_floor` and
        what the learned drafter would give them. Lookup's token gains nothing.
        """
        step = self._step
        self.nodes[parent, Node.GROWN] = 1
        copied, match_length = self._look_up(parent)
        successors, known_in = self._successors(parent)
        sampled = step.temperature[self.slot] > 0
        floor = step.node_floor[0]
        unproposed = NOT_RUN if proposals is None else NOT_PROPOSED

        gain = 0.0
        added = set()
        for rank, (token, probability) in enumerate(proposals or ()):
            choice = self._choices.get((self.nodes[parent, Node.CHOICE], rank), 0)
            estimate = successors.get(token, 0.0)
            if token < 0 or (self.fixed and not choice) or estimate > probability:
                continue
            proposal = Proposal(probability, match_length, token == copied, sampled, parent == 0)
            score = self._add_child(parent, token, proposal, choice)
            added.add(token)
            if token != copied:
                gain += max(score - max(floor, self.scores[parent] * estimate), 0)
        for token, estimate in successors.items():
            if token not in added and self.scores[parent] * estimate > NEAR_FLOOR * floor:
                probability = dict(proposals or ()).get(token, unproposed)
                evidence = LearnedProposal(probability, match_length, token == copied, sampled, estimate, known_in)
                self._add_child(parent, token, evidence)
                added.add(token)
        if copied is not None and copied not in added:
            self._add_child(parent, copied, Proposal(unproposed, match_length, True, sampled, parent == 0))
        return gain

    def next_to_take(self) -> int | None:
        """Returns the likeliest node that is left, if it scores above `node_floor` and the tree has room for it."""
        left = self.nodes[: self.count, Node.RANK] < 0
        if np.sum(~left) > min(self._step.batch_budget[self.entry], PAGE - 1):
            return None
        scores = np.where(left, self.scores[: self.count], -np.inf)
        return int(np.argmax(scores)) if scores.max() > self._step.node_floor[0] else None

    def take(self, node: int) -> None:
        """Gives a node the next rank in the tree, and lets the drafters without weights extend it."""
        self.nodes[node, Node.RANK] = np.sum(self.nodes[: self.count, Node.RANK] >= 0)
        if self.can_grow(node):
            self.grow(node)

    def _text(self, node: int) -> list[int]:
        history = self._step.tokens[self.slot, : self.root_position + 1].tolist()
        return history + self.nodes[self.lineage(node), Node.TOKEN].tolist()

    def _successors(self, node: int) -> tuple[dict[int, float], int]:
        if not self._step.use_learned[0] or self.fixed:
            return {}, 0
        successors, known_in = learned.successors(self._step, self.slot, self._text(node))
        is_rivalled = self._step.expansion_count[self.entry] > 0
        return ({}, 0) if is_rivalled and known_in < RIVALLING_TABLE else (successors, known_in)

    def _look_up(self, node: int) -> tuple[int | None, int]:
        """Finds the longest, and then latest, earlier occurrence of the text that ends in `node`.

        Returns the token that follows that occurrence, and the length of the match.
        """
        if not self._step.use_lookup[0] or self.fixed:
            return None, 0
        history = self._text(0)
        text = self._text(node)
        latest_first = range(len(history) - 1, max(len(history) - SEARCHED_TOKENS, 0), -1)
        ends = [end for end in latest_first if history[end - 1] == text[-1] and history[end] != IMAGE_ROW]
        for length in range(LONGEST_MATCH, 0, -1):
            for end in ends:
                if end >= length and history[end - length : end] == text[-length:]:
                    return history[end], length
        return None, 0

    def _add_child(self, parent: int, token: int, proposal: Evidence, choice: int = 0) -> float:
        """Adds a child if there is room for it, and returns its score. The nodes of a fixed tree count as certain."""
        score = max(self.scores[parent] * proposal.chance(self._step.calibration), SMALLEST_SCORE)
        by_drafter = NodeSource.DRAFTER if proposal.probability >= 0 else 0
        by_lookup = NodeSource.LOOKUP if proposal.continues_match else 0
        fields = {
            Node.TOKEN: token,
            Node.PARENT: parent,
            Node.DEPTH: self.nodes[parent, Node.DEPTH] + 1,
            Node.BUCKET: proposal.bucket,
            Node.SOURCES: by_drafter | by_lookup or NodeSource.LEARNED,
            Node.CHOICE: choice,
        }
        if self.count < MAX_NODES:
            self._append(fields, 1.0 if self.fixed else score, proposal.prior)
        return score

    def _append(self, fields: dict[Node, int], score: float, prior: float) -> None:
        """The node has been neither expanded nor ranked, and its other fields are zero."""
        node = self.count
        fields = {Node.EXPANSION: -1, Node.RANK: -1, **fields}
        self.nodes[node] = [fields.get(field, 0) for field in Node]
        self.scores[node] = score
        self.priors[node] = prior
        self._step.node_count[self.entry] += 1
