"""The draft stage: plant each sequence's root, let the drafter grow it level by level, choose the rows to verify."""

import operator

from tvm import tirx

from gorgon.formats.state import MAX_CHILDREN, MAX_NODES, PAGE, Capacity, Node
from gorgon.tir_kernels.dsl.builder import Array, Builder, Expr, Kernel, Make, Register
from gorgon.tir_kernels.dsl.state import State
from gorgon.tir_kernels.dsl.vector import equal, select
from gorgon.tir_kernels.portable.batch import BatchWriter
from gorgon.tir_kernels.portable.candidates import Candidates

_LIKELY_CHILD = 0.6  # the chance of a drafter's best proposal, typically
_FEW_SEQUENCES = 8


def plant(capacity: Capacity, shift: int, builder: Make = Builder) -> Kernel:
    """Starts the trees, and lays out the drafter's first pass over the sequences that take part in it."""
    k = builder("plant")
    s, sequences = State(k, capacity), k.scalar("sequences")
    batch = BatchWriter(k, s, shift)
    with k.loop(sequences) as entry:
        tree = Candidates(k, s, entry)
        tree.plant()
        with k.when(s.batch_draft_start[entry] >= 0, tree.max_depth > 0):
            tree.nodes[0, Node.EXPANSION] = 0
            s.expansion_count[entry] = 1
            batch.add_chain(tree, s.batch_draft_start[entry], 1)
    return k.finish()


def grow(capacity: Capacity, shift: int, builder: Make = Builder) -> Kernel:
    """Adds the drafter's proposals, and lays out its next pass over the likeliest nodes at depth `level` + 1."""
    k = builder("grow")
    s, sequences, outputs, level = State(k, capacity), *(k.scalar(name) for name in ("sequences", "outputs", "level"))
    tokens = k.tensor("proposed", "int32", (outputs, MAX_CHILDREN))
    probabilities = k.tensor("probabilities", "float32", (outputs, MAX_CHILDREN))
    s.draft_gain[0], s.beam_mass[0] = 0.0, 0.0
    with k.loop(outputs) as output:
        tree = Candidates(k, s, k.let(s.output_entry[output]))
        gain = tree.grow(k.let(s.row_node[s.output_row[output]]), tokens.window(output), probabilities.window(output))
        s.draft_gain[0] = s.draft_gain[0] + gain

    batch = BatchWriter(k, s, shift)
    with k.loop(sequences) as entry:
        tree = Candidates(k, s, entry)
        with k.loop(select(tree.fixed, PAGE, s.beam_width[0])):
            best = _next_in_beam(k, s, tree, level + 1)
            with k.when(best > 0, s.expansion_count[entry] < PAGE, s.row_count[0] < capacity.most_outputs):
                tree.nodes[best, Node.EXPANSION] = s.expansion_count[entry]
                s.expansion_count[entry] = s.expansion_count[entry] + 1
                s.beam_mass[0] = s.beam_mass[0] + tree.scores[best]
                batch.add_node(tree, best, Node.EXPANSION)
    return k.finish()


def _next_in_beam(k: Builder, s: State, tree: Candidates, depth: Expr) -> Expr:
    best, best_score = k.register(0), k.register(s.beam_floor[0])
    with k.spread(1, tree.count) as node:
        waiting = tirx.all(equal(tree.nodes[node, Node.DEPTH], depth), tree.nodes[node, Node.EXPANSION] < 0)
        with k.when(waiting, tree.can_grow(node), tree.scores[node] > best_score.value), k.when(tree.has_choices(node)):
            best.value, best_score.value = node, tree.scores[node]
    best.value, best_score.value = k.first_best(best.value, best_score.value)
    # A node is not worth a pass if enough others already outscore the child that it can expect.
    rivals, child = k.register(0), k.let(best_score.value * _LIKELY_CHILD)
    with k.spread(1, tree.count) as node:
        rivals.value = rivals.value + select(tree.scores[node] > child, 1, 0)
    rivals.value = k.across(rivals.value, operator.add)
    return k.let(select(tirx.any(tree.fixed, rivals.value < s.batch_budget[tree.entry]), best.value, 0))


def choose(capacity: Capacity, builder: Make = Builder) -> Kernel:
    """Takes the batch's likeliest nodes while their expected tokens outweigh `row_price`, and lays out their rows."""
    k = builder("choose")
    s, sequences = State(k, capacity), k.scalar("sequences")
    picks = k.scratch("int32", capacity.most_outputs, 2)  # (entry, node), likeliest first
    kept = _rank(k, s, sequences, picks)
    batch = BatchWriter(k, s)
    with k.loop(sequences) as entry:
        tree = Candidates(k, s, entry)
        batch.add_chain(tree, s.batch_start[entry], s.batch_outputs[entry])
        root = k.let(s.row_count[0] - 1)
        s.root_row[entry], s.root_output[entry] = root, s.output_count[0] - 1
        with k.loop(kept) as pick, k.when(equal(picks[pick, 0], entry)):
            node = k.let(picks[pick, 1])
            batch.add_node(tree, node, Node.RANK, root + tree.nodes[tree.nodes[node, Node.PARENT], Node.RANK])
        s.tree_size[entry] = s.row_count[0] - root
    return k.finish()


def _rank(k: Builder, s: State, sequences: Expr, picks: Array) -> Expr:
    """Fills `picks` and returns how many of them pay. Lookup extends a node only once it is picked."""
    chained, outputs = k.register(0), k.register(0)
    with k.loop(sequences) as entry:
        chained.value = chained.value + s.batch_chain[entry]
        outputs.value = outputs.value + s.batch_outputs[entry]
        s.tree_size[entry] = 0
        _pick(k, s, entry, 0)
    base = chained.value
    room = k.let(tirx.min(s.capacity.rows - base, s.capacity.most_outputs - outputs.value))
    count, kept, expected = k.register(0), k.register(0), k.register(0.0, "float32")
    best_profit, node = k.register(s.row_price[base] * -1.0), k.register(1)
    with k.repeat_while(tirx.all(node.live > 0, count.live < room)):
        entry = _likeliest(k, s, sequences, node)
        with k.when(node.value > 0):
            picks[count.value, 0], picks[count.value, 1] = entry, node.value
            count.value = count.value + 1
            expected.value = expected.value + s.node_score[entry, node.value]
            _pick(k, s, entry, node.value)
            profit = k.let(expected.value - s.row_price[base + count.value])
            with k.when(profit >= best_profit.value):
                kept.value, best_profit.value = count.value, profit
    return kept.value


def _pick(k: Builder, s: State, entry: Expr, node: Expr) -> None:
    tree = Candidates(k, s, entry)
    tree.nodes[node, Node.RANK] = s.tree_size[entry]
    s.tree_size[entry] = s.tree_size[entry] + 1
    with k.when(tree.can_grow(node)):
        tree.grow(node)


def _likeliest(k: Builder, s: State, sequences: Expr, best: Register) -> Expr:
    """Sets `best` to the likeliest node left, or 0; returns its entry. No node outscores or precedes its parent."""
    place, best_score = k.register(0), k.register(s.node_floor[0])
    # A team divides the sequences if there are many, and else their nodes.
    sharers = k.let(select(sequences > _FEW_SEQUENCES, 1, k.team))
    turn, share = k.let(k.member // sharers), k.let(k.member % sharers)
    with k.loop(turn, sequences, k.team // sharers) as entry:
        with k.when(s.tree_size[entry] <= tirx.min(s.batch_budget[entry], PAGE - 1)):
            with k.loop(1 + share, s.node_count[entry], sharers) as node:
                with k.when(s.nodes[entry, node, Node.RANK] < 0, s.node_score[entry, node] > best_score.value):
                    place.value, best_score.value = entry * MAX_NODES + node, s.node_score[entry, node]
    found, _ = k.first_best(place.value, best_score.value)
    best.value = found % MAX_NODES
    return k.let(found // MAX_NODES)
