"""Accept and commit: sample down each tree, then record what was kept."""

from typing import Protocol

from tvm import tirx

from gorgon.formats.state import PAGE, Capacity, Node, Place
from gorgon.tir_kernels.cpu.logprobs import record_logprobs
from gorgon.tir_kernels.cpu.sampling import Sampler
from gorgon.tir_kernels.dsl.builder import Array, Builder, Expr, Kernel, Make
from gorgon.tir_kernels.dsl.state import State
from gorgon.tir_kernels.dsl.vector import LOWEST, equal, round_up, select
from gorgon.tir_kernels.portable import confidence as calibration

_DEPTH_MERIT = 1024.0  # outweighs the log-weights of any accepted path, yet leaves float32 the precision to rank them


def accept(capacity: Capacity) -> Kernel:
    """A child is reached when it holds the token sampled at its parent, so the tokens are those of plain decoding."""
    k = Builder("accept")
    s, sequences = State(k, capacity), k.scalar("sequences")
    logits = k.tensor("logits", "float32", (capacity.rows, capacity.vocabulary))
    work = k.tensor("work", "float32", (sequences, 2, round_up(capacity.vocabulary)), output=True)
    with k.parallel(sequences) as entry:
        s.accepted_count[entry] = 0
        with k.when(s.batch_samples[entry] > 0):
            slot = k.let(s.batch_slot[entry])
            sampler = Sampler(k, s, slot, work.window(entry, 0), work.window(entry, 1))
            accept_path(k, s, entry, sampler, logits)
            record_logprobs(k, s, entry, logits, sampler.spare)
    return k.finish()


class Draws(Protocol):
    """What accepting asks of a sampler. `scores` and the floor are those of the last draw."""

    slot: Expr
    scores: Array

    def sample(self, logits: Array, row: Expr, output: Expr) -> Expr: ...

    def typical_floor(self) -> Expr: ...


def accept_path(k: Builder, s: State, entry: Expr, sampler: Draws, logits: Array) -> None:
    sampled = k.scratch("int32", PAGE)
    _record_path(k, s, entry, _descend(k, s, entry, sampler, logits, sampled), sampled)


def _descend(k: Builder, s: State, entry: Expr, sampler: Draws, logits: Array, sampled: Array) -> Expr:
    """Returns the last row of the accepted path: the deepest one reached, and among those the likeliest."""
    slot, root, size = sampler.slot, k.let(s.root_row[entry]), k.let(s.tree_size[entry])
    typical = k.let(tirx.all(s.typical[slot] > 0, s.temperature[slot] > 0.0))
    merit = k.scratch("float32", PAGE)  # LOWEST until reached
    with k.spread(size) as rank:
        merit[rank] = select(rank > 0, LOWEST, 0.0)
    last = k.register(0)
    with k.loop(size) as rank, k.when(merit[rank] > LOWEST):
        output = k.let(s.root_output[entry] + rank)
        sampled[rank] = sampler.sample(logits.window(output), root + rank, output)
        last.value = select(merit[rank] > merit[last.value], rank, last.value)
        floor = k.register(0.0, "float32")
        with k.when(typical):
            floor.value = sampler.typical_floor()
        with k.spread(rank + 1, size) as child, k.when(equal(s.row_parent[root + child], root + rank)):
            token = k.let(s.row_token[root + child])
            taken = tirx.any(equal(token, sampled[rank]), tirx.all(typical, sampler.scores[token] > floor.value))
            with k.when(taken, tirx.Not(_is_stop(k, s, slot, token))):
                merit[child] = merit[rank] + _DEPTH_MERIT + select(typical, sampler.scores[token], 0.0)
    return root + last.value


def _is_stop(k: Builder, s: State, slot: Expr, token: Expr) -> Expr:
    found = k.register(0)
    with k.loop(s.stop_count[slot]) as index:
        found.value = select(equal(s.stop_ids[slot, index], token), 1, found.value)
    return found.value > 0


def _record_path(k: Builder, s: State, entry: Expr, last: Expr, sampled: Array) -> None:
    root = k.let(s.root_row[entry])
    count = k.let(s.row_place[last, Place.POSITION] - s.row_place[root, Place.POSITION] + 1)
    row, token, sources = k.register(last), k.register(sampled[last - root]), k.register(0)
    s.accepted_count[entry] = count
    with k.loop(count) as step:
        depth = count - 1 - step
        s.accepted_rows[entry, depth] = row.value
        s.accepted_tokens[entry, depth] = token.value
        s.accepted_sources[entry, depth] = sources.value
        token.value = s.row_token[row.value]
        sources.value = s.nodes[entry, s.row_node[row.value], Node.SOURCES]
        row.value = s.row_parent[row.value]


def record_accepted(capacity: Capacity, builder: Make = Builder) -> Kernel:
    """Appends the new tokens, and scores every candidate whose outcome they reveal, verified or not."""
    k = builder("record_accepted")
    s, sequences = State(k, capacity), k.scalar("sequences")
    with k.loop(sequences) as entry, k.loop(s.accepted_count[entry]) as depth:
        row, token = k.let(s.accepted_rows[entry, depth]), k.let(s.accepted_tokens[entry, depth])
        s.tokens[s.batch_slot[entry], s.row_place[row, Place.POSITION] + 1] = token
        with k.loop(1, s.node_count[entry]) as index:
            node = s.nodes.window(entry, index)
            with k.when(equal(node[Node.PARENT], s.row_node[row])):
                calibration.learn(k, s, node[Node.BUCKET], s.node_prior[entry, index], equal(node[Node.TOKEN], token))
    return k.finish()
