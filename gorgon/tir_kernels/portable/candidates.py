"""One sequence's draft candidates: a tree that the drafter and prompt lookup both grow."""

from collections.abc import Mapping

from tvm import tirx

from gorgon.formats.state import MAX_DEPTH, MAX_NODES, Node, NodeSource
from gorgon.tir_kernels.dsl.arrays import Array
from gorgon.tir_kernels.dsl.builder import Builder
from gorgon.tir_kernels.dsl.expressions import Expr, Index, Number, equal, select
from gorgon.tir_kernels.ops.candidates import SMALLEST_SCORE
from gorgon.tir_kernels.ops.confidence import NOT_PROPOSED, NOT_RUN
from gorgon.tir_kernels.portable import confidence, lookup

_UNSET = {Node.EXPANSION: -1, Node.RANK: -1}  # a new node's other fields are zero


class Candidates:
    """The candidates of the batch's sequence number `entry`. A node's score is the chance that its path is accepted."""

    def __init__(self, k: Builder, entry: Expr) -> None:
        s = k.state
        self._k = k
        self.entry = entry
        self.slot = k.let(s.batch_slot[entry])
        self.root_position = k.let(s.batch_start[entry] + s.batch_chain[entry] - 1)
        self.nodes = s.nodes.view(entry)
        self.scores = s.node_score.view(entry)
        self.fixed = k.let(s.choice_count[self.slot] > 0)  # whether the request fixes the tree's shape
        # Accepting a node at depth d yields d + 1 tokens, and all must fit the sequence's length limit.
        room = s.length_limit[self.slot] - self.root_position - 2
        self.max_depth = k.let(tirx.min(tirx.min(room, s.batch_budget[entry]), MAX_DEPTH))

    @property
    def count(self) -> Expr:
        return self._k.state.node_count[self.entry]

    def plant(self) -> None:
        """Starts again from the root and the host's hints."""
        k = self._k
        s = k.state
        s.node_count[self.entry] = 0
        s.expansion_count[self.entry] = 0
        self._append({Node.TOKEN: s.tokens[self.slot, self.root_position], Node.PARENT: -1}, score=1.0, prior=1.0)
        with k.loop(s.batch_hint_count[self.entry]) as index:
            token = k.let(s.batch_hints[self.entry, index, 0])
            parent = k.let(s.batch_hints[self.entry, index, 1])
            depth = k.let(self.nodes[parent, Node.DEPTH] + 1)
            self.nodes[parent, Node.GROWN] = 1
            self._append(
                {Node.TOKEN: token, Node.PARENT: parent, Node.DEPTH: depth, Node.SOURCES: int(NodeSource.HINT)},
                score=select(depth > self.max_depth, 0.0, 1.0),
                prior=1.0,
            )

    def grow(self, parent: Index, tokens: Array | None = None, probabilities: Array | None = None) -> Expr:
        """Adds lookup's continuation and any proposals of the drafter. Returns the score that the drafter added."""
        k = self._k
        s = k.state
        self.nodes[parent, Node.GROWN] = 1
        copied = k.register(-1)
        match = k.register(0)
        with k.when(s.use_lookup[0] > 0, tirx.Not(self.fixed)):
            history = s.tokens.view(self.slot)
            copied.value, match.value = lookup.continuation(k, history, self.root_position + 1, self.nodes, parent)
        unclaimed = k.register(match.value)  # zero once the drafter has proposed lookup's token too
        gain = k.register(0.0, "float32")
        if tokens and probabilities:
            with k.loop(s.proposals[0]) as rank:
                token = k.let(tokens[rank])
                choice = self._choice(parent, rank)
                is_match = k.let(equal(token, copied.value))
                with k.when(choice >= 0, token >= 0):
                    score = self._add(parent, token, k.let(probabilities[rank]), match.value, is_match, choice)
                    gain.value = gain.value + select(is_match, 0.0, tirx.max(score - s.node_floor[0], 0.0))
                    unclaimed.value = select(is_match, 0, unclaimed.value)
        with k.when(unclaimed.value > 0):
            probability = tirx.const(NOT_PROPOSED if tokens else NOT_RUN, "float32")
            self._add(parent, copied.value, probability, match.value, tirx.const(True, "bool"), choice=0)
        return gain.value

    def can_grow(self, node: Index) -> Expr:
        return tirx.all(self.nodes[node, Node.GROWN] < 1, self.nodes[node, Node.DEPTH] < self.max_depth)

    def has_choices(self, node: Expr) -> Expr:
        """Returns whether a fixed tree, if there is one, goes on below `node`."""
        k = self._k
        found = k.register(select(self.fixed, 0, 1))
        with k.loop(1, k.state.choice_count[self.slot]) as index:
            with k.when(equal(k.state.choices[self.slot, index, 0], self.nodes[node, Node.CHOICE])):
                found.value = 1
        return found.value > 0

    def _choice(self, parent: Index, rank: Expr) -> Expr:
        """Returns the fixed tree's node that a proposal would fill: -1 if there is none, and 0 without a fixed tree."""
        k = self._k
        choices = k.state.choices.view(self.slot)
        found = k.register(select(self.fixed, -1, 0))
        with k.loop(1, k.state.choice_count[self.slot]) as index:
            with k.when(equal(choices[index, 0], self.nodes[parent, Node.CHOICE]), equal(choices[index, 1], rank)):
                found.value = index
        return found.value

    def _add(self, parent: Index, token: Expr, probability: Expr, match: Expr, is_match: Expr, choice: Index) -> Expr:
        """Adds a child if there is room for it, and returns its score."""
        k = self._k
        prior = confidence.prior(k, probability, match, is_match)
        sampled = k.state.temperature[self.slot] > 0.0
        bucket = confidence.classify(k, probability, match, is_match, equal(parent, 0), sampled)
        score = k.let(tirx.max(self.scores[parent] * confidence.chance(k, bucket, prior), SMALLEST_SCORE))
        by_drafter = select(probability >= 0.0, int(NodeSource.DRAFTER), 0)
        by_lookup = select(is_match, int(NodeSource.LOOKUP), 0)
        fields = {
            Node.TOKEN: token,
            Node.PARENT: parent,
            Node.DEPTH: self.nodes[parent, Node.DEPTH] + 1,
            Node.BUCKET: bucket,
            Node.SOURCES: by_drafter + by_lookup,
            Node.CHOICE: choice,
        }
        with k.when(self.count < MAX_NODES):
            self._append(fields, select(self.fixed, 1.0, score), prior)
        return score

    def _append(self, fields: Mapping[Node, Index], score: Number, prior: Number) -> None:
        s = self._k.state
        index = self._k.let(self.count)
        for field in Node:
            self.nodes[index, field] = fields.get(field, _UNSET.get(field, 0))
        self.scores[index] = score
        s.node_prior[self.entry, index] = prior
        s.node_count[self.entry] = index + 1
