"""The engine's recurrent kernels on ragged batches of trees, against numpy."""

import numpy as np
import pytest

from gorgon.formats.state import PAGE, Capacity
from gorgon.tir_kernels.cpu.state_tiles import tile_count, tile_lanes
from gorgon.tir_kernels.ops.recurrent import CommitState, PlanWalks, StateUpdate
from gorgon.tir_kernels.ops.rows import ColumnSlice
from gorgon.tir_kernels.ops.rules import CausalConvolution, DeltaRule, SelectiveUpdate
from tests.support import recurrences
from tests.tir_kernels.harness import (
    Library,
    Loop,
    assert_close,
    assert_same_bits,
    lay_out,
    lineage,
    normal,
    random_tree,
)

CAPACITY = Capacity(sequences=3, rows=100, context=256, vocabulary=10)
RULES = {
    "mamba": SelectiveUpdate(1, 24, 6, per_head=False),
    "mamba2": SelectiveUpdate(4, 32, 41, groups=2),
    "delta": DeltaRule(4, 16, 22, key_heads=2, scale=22**-0.5),
    "convolution": CausalConvolution(1, 272, 3, taps=4),
}
UNITS = np.array([3, 0, 2], np.int32)  # by slot


def reference_step(rule, weights, token, state):
    """`state` is [heads, depth, width]."""
    if isinstance(rule, CausalConvolution):
        y, new = recurrences.convolution(state[0].T, token["x"], weights["weight"].reshape(4, -1).T, weights["bias"])
        return y, new.T[None]
    if isinstance(rule, DeltaRule):
        q, k = (token[name].reshape(rule.key_heads, -1) for name in ("query", "key"))
        g, beta = weights["A"] * np.logaddexp(0, token["decay"] + weights["dt_bias"]), 1 / (1 + np.exp(-token["beta"]))
        return recurrences.delta(state, q, k, token["value"].reshape(rule.heads, -1), g, beta)
    by_head = {name: {**token, **weights}[name].reshape(rule.heads, -1) for name in ("x", "dt", "z", "D", "dt_bias")}
    A = weights["A"][:, None, None] if rule.per_head else weights["A"].reshape(rule.depth, -1).T
    B, C = (token[name].reshape(rule.groups, -1) for name in "BC")
    y, new = recurrences.selective(state.mT, A=A, B=B, C=C, **by_head, softplus=True)
    return y, new.mT


def untiled(rule, unit):
    tiles = unit.reshape(rule.heads, -1, rule.depth, tile_lanes(rule))
    return tiles.transpose(0, 2, 1, 3).reshape(rule.heads, rule.depth, rule.width)


@pytest.fixture(scope="module")
def run(any_isa):
    kernels = {"plan": PlanWalks()}
    for name, rule in RULES.items():
        placements = tuple(ColumnSlice(1, size + 1) for size in rule.inputs.values())
        kernels[f"scan_{name}"] = StateUpdate(rule, placements)
        kernels[f"replay_{name}"] = CommitState(rule)
    return Library(any_isa, kernels, CAPACITY)


def verify(run, name, entries, inputs, memory):
    """Returns the outputs, and the arguments for a replay."""
    s = Loop(CAPACITY)
    rows, s.state_table[:] = lay_out(s, entries), UNITS
    s.batch_start[: len(entries)], s.batch_chain[: len(entries)] = np.array([entry[1:3] for entry in entries]).T
    visits, lines = run("plan", s, rows=rows, sequences=len(entries))
    shared = {"sequences": len(entries), "visits": visits, "lines": lines, **memory}
    return run(f"scan_{name}", s, rows=rows, **inputs, **shared)[0], s, shared


@pytest.mark.parametrize("name", RULES)
def test_trees_match_numpy_and_replay_equals_single_steps(run, rng, name):
    rule = RULES[name]
    entries = [(2, 0, 9, random_tree(rng, 7)), (0, 70, 5, [-1]), (1, 3, 1, random_tree(rng, PAGE))]
    weights = {key: normal(rng, size) for key, size in rule.weights.items()}
    weights |= {"A": -np.exp(weights["A"] - 2)} if "A" in weights else {}
    inputs = {key: normal(rng, 84, size + 1) for key, size in rule.inputs.items()}
    before = normal(rng, 4, tile_count(rule), rule.depth, tile_lanes(rule))
    before[UNITS[2]] = np.nan  # a new sequence must not read its unit
    journal = np.full((CAPACITY.rows, rule.update_size), 7, np.float32)
    memory = {**weights, "states": before.copy(), "journal": journal}
    with run.threads(2):
        outputs, s, shared = verify(run, name, entries, inputs, memory)
    assert (journal[6 + PAGE - 1 :] == 7).all()  # only draft rows take room

    stepped = {**memory, "states": before.copy(), "journal": journal.copy()}
    for entry, (slot, start, chain, tree) in enumerate(entries):
        root = s.root_row[entry]
        first = root - chain + 1

        def step(state, index, first=first):
            return reference_step(rule, weights, {key: x[first + index, 1:] for key, x in inputs.items()}, state)

        initial = np.nan_to_num(untiled(rule, before[UNITS[slot]]))
        parents = [*range(-1, chain - 1), *(chain - 1 + parent for parent in tree[1:])]
        expected, states = recurrences.over_tree(step, initial, parents)
        assert_close(outputs[first : first + len(parents)], expected.reshape(len(parents), -1), 1e-4)
        assert_close(untiled(rule, memory["states"][UNITS[slot]]), states[chain - 1], 1e-4)

        path = [root + node for node in lineage(tree, len(tree) - 1)]
        s.accepted_count[entry], s.accepted_rows[entry, : len(path) + 1] = len(path) + 1, [root, *path]
        for position, row in enumerate([*range(first, root + 1), *path], start):
            alone = {key: x[row : row + 1] for key, x in inputs.items()}
            assert_same_bits(verify(run, name, [(slot, position, 1, [-1])], alone, stepped)[0][0], outputs[row])

    run(f"replay_{name}", s, **shared)
    assert_same_bits(memory["states"], stepped["states"])
    assert_same_bits(memory["states"][1], before[1])
