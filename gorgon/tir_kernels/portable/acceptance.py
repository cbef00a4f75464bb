"""The descent down a verified tree, which every back end's `Accept` ends in."""

from typing import Protocol

from tvm import tirx

from gorgon.formats.state import PAGE, Node, Place
from gorgon.tir_kernels.dsl.arrays import Array
from gorgon.tir_kernels.dsl.builder import Builder
from gorgon.tir_kernels.dsl.expressions import Expr, equal, select
from gorgon.tir_kernels.dsl.maths import LOWEST

_DEPTH_MERIT = 1024.0  # outweighs the log-weights of any accepted path, yet leaves float32 the precision to rank them


class Draws(Protocol):
    """What the descent asks of a sampler. `scores` and the floor are those of the last draw."""

    slot: Expr
    scores: Array  # the log-weight of each token

    def sample(self, logits: Array, row: Expr, output: Expr) -> Expr:
        """Returns the token that follows `row`."""

    def typical_floor(self) -> Expr:
        """Returns the log-weight above which Medusa's typical acceptance takes a token."""


def accept_path(k: Builder, entry: Expr, sampler: Draws, logits: Array) -> None:
    """Writes the accepted tokens of the batch's sequence number `entry`."""
    sampled = k.scratch("int32", PAGE)  # by the node's rank in the tree
    last_row = _descend(k, entry, sampler, logits, sampled)
    _record_path(k, entry, last_row, sampled)


def _descend(k: Builder, entry: Expr, sampler: Draws, logits: Array, sampled: Array) -> Expr:
    """Returns the last row of the accepted path: the deepest one reached, and among those the likeliest."""
    s = k.state
    slot = sampler.slot
    root = k.let(s.root_row[entry])
    size = k.let(s.tree_size[entry])
    typical = k.let(tirx.all(s.typical[slot] > 0, s.temperature[slot] > 0.0))
    merit = k.scratch("float32", PAGE)  # LOWEST until the node is reached
    with k.thread_loop(size) as rank:
        merit[rank] = select(rank > 0, LOWEST, 0.0)
    best = k.register(0)
    with k.loop(size) as rank, k.when(merit[rank] > LOWEST):
        output = k.let(s.root_output[entry] + rank)
        sampled[rank] = sampler.sample(logits.view(output), root + rank, output)
        best.value = select(merit[rank] > merit[best.value], rank, best.value)
        floor = k.register(0.0, "float32")
        with k.when(typical):
            floor.value = sampler.typical_floor()
        with k.thread_loop(rank + 1, size) as child, k.when(equal(s.row_parent[root + child], root + rank)):
            token = k.let(s.row_token[root + child])
            is_typical = tirx.all(typical, sampler.scores[token] > floor.value)
            with k.when(tirx.any(equal(token, sampled[rank]), is_typical), tirx.Not(_is_stop(k, slot, token))):
                merit[child] = merit[rank] + _DEPTH_MERIT + select(typical, sampler.scores[token], 0.0)
    return root + best.value


def _is_stop(k: Builder, slot: Expr, token: Expr) -> Expr:
    found = k.register(0)
    with k.loop(k.state.stop_count[slot]) as index:
        found.value = select(equal(k.state.stop_ids[slot, index], token), 1, found.value)
    return found.value > 0


def _record_path(k: Builder, entry: Expr, last_row: Expr, sampled: Array) -> None:
    """Walks from the path's last row back to the root."""
    s = k.state
    root = k.let(s.root_row[entry])
    count = k.let(s.row_place[last_row, Place.POSITION] - s.row_place[root, Place.POSITION] + 1)
    row = k.register(last_row)
    token = k.register(sampled[last_row - root])
    sources = k.register(0)  # nobody foresaw the last token
    s.accepted_count[entry] = count
    with k.loop(count) as step:
        depth = count - 1 - step
        s.accepted_rows[entry, depth] = row.value
        s.accepted_tokens[entry, depth] = token.value
        s.accepted_sources[entry, depth] = sources.value
        token.value = s.row_token[row.value]
        sources.value = s.nodes[entry, s.row_node[row.value], Node.SOURCES]
        row.value = s.row_parent[row.value]
