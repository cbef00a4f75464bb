"""What every neural drafter needs around its layers: its nodes' states, and proposals from its logits."""

from tvm import tirx

from gorgon.formats.state import MAX_CHILDREN, PAGE, Capacity, Node, Place
from gorgon.tir_kernels.cpu.packing import each_row
from gorgon.tir_kernels.cpu.sampling import Noise
from gorgon.tir_kernels.dsl.builder import Array, Builder, Kernel, Make
from gorgon.tir_kernels.dsl.state import State
from gorgon.tir_kernels.dsl.vector import (
    LANES,
    LOWEST,
    argmax,
    bits,
    copy,
    exp,
    fma,
    padded,
    round_up,
    select,
    splat,
    sum_lanes,
    vectors,
)

SHARPNESS = 1.5  # a token is likelier to be the target's best than to be drawn from its distribution


def _states(k: Builder, capacity: Capacity, size: int) -> Array:
    """Per slot: the state that the target left for the root, then the drafter's after each expansion."""
    return k.tensor("draft_states", "float32", (capacity.sequences, 1 + PAGE, size))


def keep_root_states(capacity: Capacity, size: int, builder: Make = Builder) -> Kernel:
    """Saves the row of `x` that produced each sequence's newest token."""
    k = builder("keep_root_states")
    s, sequences = State(k, capacity), k.scalar("sequences")
    x, states = k.tensor("x", "float32", (capacity.rows, size)), _states(k, capacity, size)
    with each_row(k, sequences) as entry, k.when(s.accepted_count[entry] > 0):
        row = s.accepted_rows[entry, s.accepted_count[entry] - 1]
        copy(k, x.window(row), states.window(s.batch_slot[entry], 0), size)
    return k.finish()


def load_states(capacity: Capacity, size: int, builder: Make = Builder) -> Kernel:
    """For each row, the state that its parent left."""
    k = builder("load_states")
    s, rows, states = State(k, capacity), k.scalar("rows"), _states(k, capacity, size)
    result = k.tensor("result", "float32", (rows, size), output=True)
    with each_row(k, rows) as row:
        entry = k.let(s.output_entry[row])
        parent = k.let(s.nodes[entry, s.row_node[row], Node.PARENT])
        index = tirx.if_then_else(parent < 0, 0, s.nodes[entry, parent, Node.EXPANSION] + 1)
        copy(k, states.window(s.batch_slot[entry], index), result.window(row), size)
    return k.finish()


def store_states(capacity: Capacity, size: int, builder: Make = Builder) -> Kernel:
    k = builder("store_states")
    s, rows = State(k, capacity), k.scalar("rows")
    x, states = k.tensor("x", "float32", (rows, size)), _states(k, capacity, size)
    with each_row(k, rows) as row:
        entry = k.let(s.output_entry[row])
        index = s.nodes[entry, s.row_node[row], Node.EXPANSION] + 1
        copy(k, x.window(row), states.window(s.batch_slot[entry], index), size)
    return k.finish()


def follow_accepted(capacity: Capacity, builder: Make = Builder) -> Kernel:
    """After a commit, pairs each kept row with the token that follows it, and drops the other rows' cells."""
    k = builder("follow_accepted")
    s, rows, sequences = State(k, capacity), k.scalar("rows"), k.scalar("sequences")
    with k.spread(rows) as row, k.when(s.row_parent[row] >= 0):
        s.row_place[row, Place.CELL] = -1
    with k.spread(sequences) as entry, k.loop(s.accepted_count[entry]) as depth:
        place = s.row_place.window(s.accepted_rows[entry, depth])
        place[Place.CELL] = place[Place.POSITION]
    with k.spread(rows) as row, k.when(s.row_place[row, Place.CELL] >= 0):
        s.row_token[row] = s.tokens[s.row_place[row, Place.SLOT], s.row_place[row, Place.POSITION] + 1]
    return k.finish()


def propose(capacity: Capacity, size: int, shift: int) -> Kernel:
    """Each output's best tokens under the noise that the target will use, with their probabilities; -1 pads."""
    k = Builder("propose")
    s, outputs = State(k, capacity), k.scalar("outputs")
    logits = k.tensor("logits", "float32", (outputs, size))
    vocabulary = k.tensor("vocabulary", "int32", (round_up(size),))
    tokens = k.tensor("proposed", "int32", (outputs, MAX_CHILDREN), output=True)
    probabilities = k.tensor("probabilities", "float32", (outputs, MAX_CHILDREN), output=True)
    work = k.tensor("work", "float32", (outputs, round_up(size)), output=True)
    with k.parallel(outputs) as output:
        scores, place = work.window(output), s.row_place.window(s.output_row[output])
        limit, temperature = k.let(s.token_limit[0]), k.let(s.temperature[place[Place.SLOT]])
        for start, lanes in vectors(k, size):
            logit = k.let(padded(k, logits.load((output, start), lanes), LOWEST))
            logit = select((bits(logit, "int32") & 0x7FFFFFFF) < 0x7F800000, logit, LOWEST)
            scores[start] = select(vocabulary.load(start, LANES) < limit, logit, LOWEST)
        with k.when(temperature > 0.0):
            noise = Noise(k, s.seed.window(place[Place.SLOT]), k.let(place[Place.POSITION] + shift + 1))
            with k.loop(0, scores.shape[0], LANES) as start:
                scores[start] = fma(noise.at(vocabulary.load(start, LANES)), temperature, scores.load(start, LANES))

        peak, lanes_total = argmax(k, scores)[1], k.register(splat(0.0))
        with k.loop(0, scores.shape[0], LANES) as start:
            lanes_total.value = lanes_total.value + exp(k, (scores.load(start, LANES) - peak) * SHARPNESS)
        total = sum_lanes(k, lanes_total.value)
        with k.loop(s.proposals[0]) as rank:
            index, score = argmax(k, scores)
            tokens[output, rank] = select(score > LOWEST, vocabulary[index], -1)
            probabilities[output, rank] = exp(k, (score - peak) * SHARPNESS) / total
            scores[index] = LOWEST
    return k.finish()
