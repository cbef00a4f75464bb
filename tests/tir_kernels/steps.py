"""Steps for operators to run in: ragged batches of trees, laid out as `gorgon.formats.state` describes."""

from typing import NamedTuple

import numpy as np

from gorgon.formats.state import MAX_DEPTH, PAGE, Place
from gorgon.tir_kernels.ops.step import Step

ROOT_ONLY = (-1,)


class Entry(NamedTuple):
    """One sequence's part in a step: `chain` tokens of its text from `start` on, and a tree below the last of them."""

    slot: int
    start: int
    chain: int = 1
    parents: tuple[int, ...] = ROOT_ONLY  # of each node, the root's -1 first

    @property
    def root_position(self):
        return self.start + self.chain - 1


def neutral_step(capacity):
    """Returns a step in which sampling is greedy and nothing is limited."""
    step = Step(capacity)
    step.top_p[:] = 1
    step.repetition_penalty[:] = 1
    step.token_limit[:] = capacity.vocabulary
    step.length_limit[:] = capacity.context
    step.batch_slot[:] = np.arange(capacity.sequences)
    return step


def lineage(parents, node):
    """Returns the nodes from below the root down to `node`."""
    return [*lineage(parents, parents[node]), node] if node > 0 else []


def random_tree(rng, size):
    """Returns the parents of a tree that has both long chains and branches."""
    parents = [-1]
    while len(parents) < size:
        parent = len(parents) - 1 if rng.random() < 0.7 else int(rng.integers(len(parents)))
        if len(lineage(parents, parent)) < MAX_DEPTH:
            parents.append(parent)
    return tuple(parents)


def random_entries(rng, spans):
    """Takes (slot, start, chain, size of the tree) for each entry."""
    return [Entry(slot, start, chain, random_tree(rng, size)) for slot, start, chain, size in spans]


def lay_out(step, entries):
    """Lays out a pass in which every row gets logits. Returns the number of rows."""
    rows = []  # the place, the parent's row, the node and the entry of each
    tile_starts = []
    for index, entry in enumerate(entries):
        first = len(rows)
        root = first + entry.chain - 1
        for position in range(entry.start, entry.start + entry.chain):
            rows.append(((entry.slot, position, position, position + 1), -1, 0, index))
        for node in range(1, len(entry.parents)):
            cells = [entry.root_position + ancestor for ancestor in lineage(entry.parents, node)]
            place = (entry.slot, entry.root_position + len(cells), cells[-1], entry.root_position + 1, *cells)
            rows.append((place, root + entry.parents[node], node, index))
        tile_starts += range(first, len(rows), PAGE)
        step.batch_slot[index] = entry.slot
        step.batch_start[index] = entry.start
        step.batch_chain[index] = entry.chain
        step.root_row[index] = root
        step.root_output[index] = root
        step.tree_size[index] = len(entry.parents)

    for row, (place, parent, node, index) in enumerate(rows):
        step.row_place[row, : len(place)] = place
        step.row_parent[row] = parent
        step.row_node[row] = node
        step.output_row[row] = row
        step.output_entry[row] = index
    step.sequences = len(entries)
    step.row_count[0] = len(rows)
    step.output_count[0] = len(rows)
    step.tile_count[0] = len(tile_starts)
    step.tile_start[: len(tile_starts) + 1] = [*tile_starts, len(rows)]
    return len(rows)


def accept_last_nodes(step, entries):
    """Accepts the path to each tree's last node. Returns, for each entry, the entry that decodes the next token."""
    following = []
    for index, entry in enumerate(entries):
        path = [0, *lineage(entry.parents, len(entry.parents) - 1)]
        step.accepted_count[index] = len(path)
        step.accepted_rows[index, : len(path)] = step.root_row[index] + np.array(path)
        following.append(Entry(entry.slot, entry.root_position + len(path)))
    return following


def used_place(place):
    """Returns the fields of a `row_place` up to the end of its path."""
    return place[: Place.PATH + place[Place.POSITION] + 1 - place[Place.SHARED]].tolist()
