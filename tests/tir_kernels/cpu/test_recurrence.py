"""The recurrent kernels on ragged batches of trees: the states themselves, and their bits under speculation."""

import numpy as np
import pytest

from gorgon.formats.state import PAGE, Capacity
from gorgon.tir_kernels.cpu.state_tiles import tile_count, tile_lanes
from gorgon.tir_kernels.ops.recurrent import CommitState, PlanWalks, StateUpdate
from gorgon.tir_kernels.ops.rows import ColumnSlice
from gorgon.tir_kernels.ops.rules import CausalConvolution, DeltaRule, SelectiveUpdate
from tests.support.numerics import assert_close, assert_same_bits, normal
from tests.tir_kernels.cpu.harness import Library
from tests.tir_kernels.inputs import rule_inputs, rule_weights
from tests.tir_kernels.steps import Entry, accept_last_nodes, lay_out, neutral_step, random_entries

CAPACITY = Capacity(sequences=3, rows=100, context=256, vocabulary=10)
RULES = {
    "mamba": SelectiveUpdate(1, 24, 6, per_head=False),
    "mamba2": SelectiveUpdate(4, 32, 41, groups=2),
    "delta": DeltaRule(4, 16, 22, key_heads=2, scale=22**-0.5),
    "convolution": CausalConvolution(1, 272, 3, taps=4),
}
UNITS = (3, 0, 2)  # by slot
UNUSED_UNIT = 1


@pytest.fixture(scope="module")
def run(any_isa):
    kernels = {"plan": PlanWalks()}
    for name, rule in RULES.items():
        slices = tuple(ColumnSlice(1, size + 1) for size in rule.inputs.values())
        kernels[f"update_{name}"] = StateUpdate(rule, slices)
        kernels[f"commit_{name}"] = CommitState(rule)
    return Library(any_isa, kernels, CAPACITY)


def untiled(rule, states):
    """Returns a copy of the states as the references have them."""
    tiles = states.reshape(len(states), rule.heads, -1, rule.d_state, tile_lanes(rule))
    return tiles.swapaxes(2, 3).reshape(len(states), rule.heads, rule.d_state, rule.width).copy()


def planned(run, entries):
    """Returns a step with those entries, and the plan of its walks."""
    step = neutral_step(CAPACITY)
    step.state_table[:] = UNITS
    lay_out(step, entries)
    visits, lines = run("plan", step)
    return step, {"visits": visits, "lines": lines}


@pytest.mark.parametrize("name", RULES)
def test_trees_match_the_reference_and_a_commit_equals_single_steps(run, rng, name):
    rule = RULES[name]
    update = run.operators[f"update_{name}"]
    entries = random_entries(rng, [(2, 0, 9, 7), (0, 70, 5, 1), (1, 3, 1, PAGE)])
    step, plan = planned(run, entries)
    weights = rule_weights(rng, rule)
    inputs = rule_inputs(rng, update, step.rows)
    before = normal(rng, 4, tile_count(rule), rule.d_state, tile_lanes(rule))
    before[UNITS[2]] = np.nan  # a new sequence must not read its unit

    def new_memory():
        return {"states": before.copy(), "journal": np.full((CAPACITY.rows, rule.update_size), 7, np.float32)}

    memory = new_memory()
    with run.threads(2):
        outputs, _ = run(f"update_{name}", step, **inputs, **weights, **plan, **memory)
    assert (memory["journal"][6 + PAGE - 1 :] == 7).all()  # only draft rows take room

    expected = new_memory() | {"states": untiled(rule, before)}
    assert_close(outputs, update.reference(step, **inputs, **weights, **plan, **expected)["result"], 1e-4)
    assert_close(untiled(rule, memory["states"]), expected["states"], 1e-4)

    accept_last_nodes(step, entries)
    stepped = new_memory()
    for index, entry in enumerate(entries):
        for position, row in enumerate([*step.chain_rows(index), *step.accepted_path(index)[1:]], entry.start):
            single, single_plan = planned(run, [Entry(entry.slot, position)])
            alone = {key: rows[row : row + 1] for key, rows in inputs.items()}
            output, _ = run(f"update_{name}", single, **alone, **weights, **single_plan, **stepped)
            assert_same_bits(output[0], outputs[row])

    run(f"commit_{name}", step, **weights, **plan, **memory)
    assert_same_bits(memory["states"], stepped["states"])
    assert_same_bits(memory["states"][UNUSED_UNIT], before[UNUSED_UNIT])
