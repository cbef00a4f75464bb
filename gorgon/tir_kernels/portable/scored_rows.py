"""What biases and penalties need to know of a row: the text that it ends, and where each token's score lies."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

from gorgon.formats.state import IMAGE_ROW, Node, Place
from gorgon.tir_kernels.dsl.arrays import Array
from gorgon.tir_kernels.dsl.builder import Builder
from gorgon.tir_kernels.dsl.expressions import Condition, Expr, clamp, equal
from gorgon.tir_kernels.dsl.maths import LOWEST


class ScoredRow:
    """A row of the target's, which has a score for every token. `shift` is how far its position lags the text."""

    def __init__(self, k: Builder, row: Expr, shift: int = 0) -> None:
        self._k = k
        self._row = row
        self._shift = shift
        self.slot = k.let(k.state.row_place[row, Place.SLOT])

    @property
    def next_position(self) -> Expr:
        """The position of the token that the scores are for."""
        return self._k.let(self._k.state.row_place[self._row, Place.POSITION] + self._shift + 1)

    def add_biases(self, scores: Array) -> None:
        """Leaves the scores that are LOWEST, since their tokens are ruled out."""
        k = self._k
        s = k.state
        with k.thread_loop(s.bias_count[self.slot]) as bias:
            token = k.let(s.bias_ids[self.slot, bias])
            with k.when(token < s.token_limit[0]), self._index_of(token) as index, k.when(scores[index] > LOWEST):
                scores[index] = scores[index] + s.bias_values[self.slot, bias]

    def each_seen(self, visit: Callable[[Expr, Condition], None]) -> None:
        """Visits each token of the text and of the row's ancestors, with its score's index and if it was generated."""
        k = self._k
        s = k.state
        with k.thread_loop(s.row_place[self._row, Place.SHARED] + self._shift) as position:
            token = k.let(s.tokens[self.slot, position])
            with k.when(token > IMAGE_ROW), self._index_of(token) as index:
                visit(index, position >= s.prompt_length[self.slot])
        with k.when(k.thread < 1), self._each_drafted() as token, self._index_of(token) as index:
            visit(index, True)

    @contextmanager
    def _index_of(self, token: Expr) -> Iterator[Expr]:
        """Runs the body if the token has a score."""
        yield token

    @contextmanager
    def _each_drafted(self) -> Iterator[Expr]:
        k = self._k
        row = k.register(self._row)
        with k.repeat_while(k.state.row_parent[row.live] >= 0):
            yield k.let(k.state.row_token[row.value])
            row.value = k.state.row_parent[row.value]


class DraftRow(ScoredRow):
    """A drafter's output, with a score for each token of `vocabulary`. `invert_vocabulary` has to fill `indices`."""

    def __init__(self, k: Builder, output: Expr, shift: int, vocabulary: Array, indices: Array) -> None:
        super().__init__(k, k.let(k.state.output_row[output]), shift)
        self._output = output
        self._vocabulary = vocabulary
        self._indices = indices

    @contextmanager
    def _index_of(self, token: Expr) -> Iterator[Expr]:
        # The entry of a token that the drafter lacks may hold anything, but cannot lead back to that token.
        index = self._k.let(clamp(self._indices[token], 0, self._vocabulary.extent() - 1))
        with self._k.when(equal(self._vocabulary[index], token)):
            yield index

    @contextmanager
    def _each_drafted(self) -> Iterator[Expr]:
        """Its ancestors were rows of earlier passes, so only the candidates link them."""
        k = self._k
        nodes = k.state.nodes.view(k.state.output_entry[self._output])
        node = k.register(k.state.row_node[self._row])
        with k.repeat_while(node.live > 0):
            yield k.let(nodes[node.value, Node.TOKEN])
            node.value = nodes[node.value, Node.PARENT]


def invert_vocabulary(k: Builder, vocabulary: Array, indices: Array) -> None:
    """Notes where each of the drafter's tokens lies. A draft model may have spare ones that the target lacks."""
    with k.thread_loop(vocabulary.extent()) as index:
        token = k.let(vocabulary[index])
        with k.when(token < k.state.token_limit[0]):
            indices[token] = index
