"""One sequence's draft candidates: a tree that the drafter and lookup both grow."""

from tvm import tirx

from gorgon.formats.state import MAX_DEPTH, MAX_NODES, Node
from gorgon.tir_kernels.dsl.builder import Array, Builder, Expr
from gorgon.tir_kernels.dsl.state import State
from gorgon.tir_kernels.dsl.vector import equal, select
from gorgon.tir_kernels.portable import confidence as calibration
from gorgon.tir_kernels.portable import lookup

_SMALLEST_SCORE = 1e-30


class Candidates:
    def __init__(self, k: Builder, s: State, entry: Expr) -> None:
        self.k, self.s, self.entry = k, s, entry
        self.slot = k.let(s.batch_slot[entry])
        self.root_position = k.let(s.batch_start[entry] + s.batch_chain[entry] - 1)
        self.nodes, self.scores = s.nodes.window(entry), s.node_score.window(entry)
        self.fixed = k.let(s.choice_count[self.slot] > 0)
        # Accepting a node at depth d yields d + 1 tokens, and all must fit the sequence's length limit.
        room = s.length_limit[self.slot] - self.root_position - 2
        self.max_depth = k.let(tirx.min(tirx.min(room, s.batch_budget[entry]), MAX_DEPTH))

    @property
    def count(self) -> Expr:
        return self.s.node_count[self.entry]

    def plant(self) -> None:
        self.s.node_count[self.entry] = 0
        self.s.expansion_count[self.entry] = 0
        self._append({Node.TOKEN: self.s.tokens[self.slot, self.root_position], Node.PARENT: -1}, 1.0, 1.0)
        with self.k.loop(self.s.batch_hint_count[self.entry]) as index:
            token, parent = (self.k.let(self.s.batch_hints[self.entry, index, field]) for field in (0, 1))
            depth = self.k.let(self.nodes[parent, Node.DEPTH] + 1)
            self.nodes[parent, Node.GROWN] = 1
            fields = {Node.TOKEN: token, Node.PARENT: parent, Node.DEPTH: depth, Node.SOURCES: 4}
            self._append(fields, select(depth > self.max_depth, 0.0, 1.0), 1.0)

    def grow(self, parent: Expr, tokens: Array | None = None, probabilities: Array | None = None) -> Expr:
        """Adds lookup's continuation and any proposals of the drafter. Returns the score that the drafter added."""
        k, s = self.k, self.s
        self.nodes[parent, Node.GROWN] = 1
        copied, match = k.register(-1), k.register(0)
        with k.when(s.use_lookup[0] > 0, tirx.Not(self.fixed)):
            history = s.tokens.window(self.slot)
            copied.value, match.value = lookup.continuation(k, history, self.root_position + 1, self.nodes, parent)
        uncovered, gain = k.register(match.value), k.register(0.0, "float32")
        if tokens and probabilities:
            with k.loop(s.proposals[0]) as rank:
                token, choice = k.let(tokens[rank]), self._choice(parent, rank)
                is_match = k.let(equal(token, copied.value))
                with k.when(choice >= 0, token >= 0):
                    score = self._add(parent, token, k.let(probabilities[rank]), match.value, is_match, choice)
                    gain.value = gain.value + select(is_match, 0.0, tirx.max(score - s.node_floor[0], 0.0))
                    uncovered.value = select(is_match, 0, uncovered.value)
        with k.when(uncovered.value > 0):
            probability = tirx.const(calibration.NOT_PROPOSED if tokens else calibration.NOT_RUN, "float32")
            self._add(parent, copied.value, probability, match.value, tirx.const(True, "bool"), 0)
        return gain.value

    def _choice(self, parent: Expr, rank: Expr) -> Expr:
        """The entry of the fixed tree that a proposal would fill, -1 if there is none, 0 without a fixed tree."""
        k, choices = self.k, self.s.choices.window(self.slot)
        found = k.register(select(self.fixed, -1, 0))
        with k.loop(1, self.s.choice_count[self.slot]) as index:
            with k.when(equal(choices[index, 0], self.nodes[parent, Node.CHOICE]), equal(choices[index, 1], rank)):
                found.value = index
        return found.value

    def _add(self, parent: Expr, token: Expr, probability: Expr, match: Expr, is_match: Expr, choice: Expr) -> Expr:
        k, s = self.k, self.s
        prior = calibration.prior(k, probability, match, is_match)
        bucket = calibration.classify(k, probability, match, is_match, parent < 1, s.temperature[self.slot] > 0.0)
        score = k.let(tirx.max(self.scores[parent] * calibration.chance(k, s, bucket, prior), _SMALLEST_SCORE))
        fields = {
            Node.TOKEN: token,
            Node.PARENT: parent,
            Node.DEPTH: self.nodes[parent, Node.DEPTH] + 1,
            Node.BUCKET: bucket,
            Node.SOURCES: select(probability >= 0.0, 1, 0) + select(is_match, 2, 0),
            Node.CHOICE: choice,
        }
        with k.when(self.count < MAX_NODES):
            self._append(fields, select(self.fixed, 1.0, score), prior)
        return score

    def _append(self, fields: dict[Node, Expr], score: Expr, prior: Expr) -> None:
        index = self.k.let(self.count)
        for field in Node:
            self.nodes[index, field] = fields.get(field, -1 if field in (Node.EXPANSION, Node.RANK) else 0)
        self.scores[index] = score
        self.s.node_prior[self.entry, index] = prior
        self.s.node_count[self.entry] = index + 1

    def can_grow(self, node: Expr) -> Expr:
        return tirx.all(self.nodes[node, Node.GROWN] < 1, self.nodes[node, Node.DEPTH] < self.max_depth)

    def has_choices(self, node: Expr) -> Expr:
        """Whether a fixed tree, if there is one, goes on below `node`."""
        k = self.k
        found = k.register(select(self.fixed, 0, 1))
        with k.loop(1, self.s.choice_count[self.slot]) as index:
            with k.when(equal(self.s.choices[self.slot, index, 0], self.nodes[node, Node.CHOICE])):
                found.value = 1
        return found.value > 0
