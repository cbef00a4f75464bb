import numpy as np
import pytest

from gorgon.formats.state import MAX_DEPTH, PAGE, Capacity
from gorgon.tir_kernels.ops.recurrent import CommitState, PlanWalks, StateUpdate, Visit
from gorgon.tir_kernels.ops.rows import ColumnSlice
from gorgon.tir_kernels.ops.rules import CausalConvolution, DeltaRule, GatedConvolution, SelectiveUpdate
from gorgon.tir_kernels.ops.rwkv_rules import Wkv6, Wkv7
from tests.tir_kernels.inputs import rule_inputs, rule_weights
from tests.tir_kernels.ops.cases import Case, Chain, on
from tests.tir_kernels.steps import Entry, accept_last_nodes, lay_out, lineage, random_entries

CAPACITY = Capacity(sequences=3, rows=100, context=256, vocabulary=32)
PROMPT_CAPACITY = Capacity(sequences=3, rows=400, context=1024, vocabulary=32)
TOLERANCES = {"rtol": 1e-4, "atol": 1e-4}  # of float32 over a hundred tokens; no back end rounds a state further


def recurrence(rule, start=1, slow=False, capacity=CAPACITY):
    """Each input lies in a wider tensor from column `start` on."""
    update = StateUpdate(rule, tuple(ColumnSlice(start, start + size) for size in rule.inputs.values()))
    chains = {"update": Chain(PlanWalks(), update), "commit": Chain(PlanWalks(), CommitState(rule))}
    return Case(**chains, name=rule.label, capacity=capacity, slow=slow)


MAMBA2 = recurrence(SelectiveUpdate(4, 8, 41, groups=2, step_limits=(0.1, 1.5)))
RULES = [
    recurrence(SelectiveUpdate(1, 24, 6, per_head=False)),
    MAMBA2,
    recurrence(DeltaRule(4, 6, 22, key_heads=2, scale=22**-0.5)),
    recurrence(CausalConvolution(1, 272, 3, taps=4), start=4),
    recurrence(GatedConvolution(1, 40, 6, taps=7), start=4),
    recurrence(Wkv6(3, 6, 22)),
    recurrence(Wkv7(3, 6, 22)),
    # With this many heads, a GPU takes three sequences in another tiling than one or two.
    recurrence(DeltaRule(36, 4, 16, key_heads=2, scale=0.25), start=4),
    recurrence(SelectiveUpdate(36, 16, 32), start=4, slow=True),
    recurrence(SelectiveUpdate(2, 64, 128), start=4, slow=True),
    recurrence(SelectiveUpdate(3, 5, 7, biased=False, skip=False, gated=False), slow=True),
    recurrence(DeltaRule(2, 128, 128, key_heads=1, scale=128**-0.5), start=0, slow=True),
    recurrence(Wkv6(3, 64, 64), start=0, slow=True),
    recurrence(Wkv7(3, 64, 64), start=0, slow=True),
    recurrence(CausalConvolution(1, 21, 4, taps=2, biased=False, activated=False), slow=True),
    recurrence(GatedConvolution(1, 21, 2, taps=3, biased=False), slow=True),
]
# These fill the tiles of tensor cores, on which a GPU takes chains of more than 128 rows in chunks.
CHUNKED = [
    recurrence(rule, start=4, slow=slow, capacity=PROMPT_CAPACITY)
    for rule, slow in [
        (SelectiveUpdate(10, 32, 32), False),
        (DeltaRule(4, 32, 32, key_heads=2, scale=32**-0.5), True),
        (SelectiveUpdate(4, 64, 128, groups=2), True),
        (SelectiveUpdate(140, 16, 16, groups=70), True),  # so many blocks that each takes chains and chunks in turn
        (SelectiveUpdate(3, 48, 48, biased=False, skip=False, gated=False), True),
        (DeltaRule(2, 128, 128, key_heads=1, scale=128**-0.5), True),
    ]
]


class Layer:
    """Drives one case's recurrence. The state is seen only through the outputs of later steps."""

    def __init__(self, run, step, case, rng):
        self._run = run
        self._step = step
        self._rng = rng
        self.op = case.operator(StateUpdate)
        self.weights = rule_weights(rng, self.op.rule)
        step.state_table[:] = (3, 0, 2)

    def advance(self, entries, accept=True, poisoned=False, **tolerances):
        """Runs a step, and returns the entries that decode the next tokens."""
        inputs = rule_inputs(self._rng, self.op, lay_out(self._step, entries))
        if poisoned:
            inputs = {name: rows * np.nan for name, rows in inputs.items()}
        self._run("update", **inputs, **self.weights, **(TOLERANCES | tolerances), compare=not poisoned)
        following = accept_last_nodes(self._step, entries)
        if not accept:
            self._step.accepted_count[:] = 0
            following = [Entry(entry.slot, entry.root_position + 1) for entry in entries]
        self._run("commit", **self.weights)
        return following


@pytest.fixture
def layer(run, step, case, rng):
    return Layer(run, step, case, rng)


@on(*RULES)
def test_trees_continue_from_the_paths_that_were_accepted(layer, rng):
    # What the states held before must not reach a sequence that starts anew.
    with np.errstate(invalid="ignore"):
        layer.advance([Entry(slot, 0, 2, (-1, 0)) for slot in range(3)], poisoned=True)
    layer.advance([Entry(0, 0, 20), Entry(1, 0, 2)], accept=False)
    following = layer.advance(random_entries(rng, [(2, 0, 9, 7), (0, 20, 5, 1), (1, 2, 1, PAGE)]))

    # The order changes, one sequence sits out, and one takes the deepest path there is.
    deepest = following[0]._replace(parents=tuple(range(-1, MAX_DEPTH)))
    later = layer.advance([following[2], deepest])
    layer.advance([*later, following[1]])


@on(MAMBA2)
def test_a_state_that_decays_at_once(layer, rng):
    layer.weights["A"] = np.float32([-200, -8, -1e-3, -30])
    following = layer.advance(random_entries(rng, [(0, 0, 20, 12)]))
    layer.advance(following)


@on(*CHUNKED)
def test_long_chains_start_anew_or_continue_from_accepted_paths(layer, rng):
    with np.errstate(invalid="ignore"):
        layer.advance([Entry(slot, 0, 2, (-1, 0)) for slot in range(3)], poisoned=True)
    first = layer.advance(random_entries(rng, [(1, 0, 3, 9), (0, 0, 161, 6), (2, 0, 128, 1)]))
    layer.weights["A"][:2] = (-200, -1e-2)
    # The second head hardly decays, so its outputs grow to about 100. A card's tensor cores round their sums towards
    # zero, which moves those by up to 2e-6 of that size.
    rule = layer.op.rule
    atol = np.where(np.arange(rule.heads * rule.width) // rule.width == 1, 5e-4, TOLERANCES["atol"])
    longer = [first[0]._replace(chain=129), first[2], first[1]._replace(chain=160, parents=(-1, 0, 0))]
    layer.advance(layer.advance(longer, atol=atol), atol=atol)


@on(*CHUNKED)
def test_a_long_chain_and_its_neighbours_do_not_change_each_others_bits(run, step, case, rng):
    op = case.operator(StateUpdate)
    weights = rule_weights(rng, op.rule)
    entries = random_entries(rng, [(0, 0, 5, 8), (1, 0, 140, 4), (2, 0, 1, 1)])
    step.state_table[:] = (3, 0, 2)
    inputs = rule_inputs(rng, op, lay_out(step, entries))
    together = run("update", **inputs, **weights, **TOLERANCES)["result"]
    first = 0
    for entry in entries:
        rows = slice(first, first + lay_out(step, [entry]))
        alone = run("update", **{name: each[rows] for name, each in inputs.items()}, **weights, **TOLERANCES)["result"]
        assert np.array_equal(alone, together[rows])
        first = rows.stop


@on(*CHUNKED)
@pytest.mark.parametrize("scale", [2.0**-40, 2.0**40])
def test_a_long_chain_takes_values_beyond_the_range_of_float16(run, step, case, rng, scale):
    op = case.operator(StateUpdate)
    inputs = rule_inputs(rng, op, lay_out(step, [Entry(0, 0, 129)]))
    inputs["x" if "x" in inputs else "value"] *= np.float32(scale)
    run("update", **inputs, **rule_weights(rng, op.rule), rtol=TOLERANCES["rtol"], atol=TOLERANCES["atol"] * scale)


@on(MAMBA2)
def test_cutting_a_tree_short_leaves_the_other_sequences_alone(layer, run, step, rng):
    entries = random_entries(rng, [(0, 0, 2, 9), (1, 0, 3, 7)])
    inputs = rule_inputs(rng, layer.op, lay_out(step, entries))
    lines = run("update", **inputs, **layer.weights, **TOLERANCES)["lines"]
    step.tree_size[0] = 1
    following = accept_last_nodes(step, [entries[0]._replace(parents=(-1,)), entries[1]])
    drafts = step.draft_rows(1)
    assert np.array_equal(run("commit", **layer.weights)["lines"][drafts], lines[drafts])
    layer.advance(following)


@on(*RULES)
def test_a_token_has_the_same_bits_alone_in_a_batch_in_a_tree_and_after_a_commit(run, step, case, rng):
    op = case.operator(StateUpdate)
    weights = rule_weights(rng, op.rule)
    text = rule_inputs(rng, op, 24)
    step.state_table[:] = (3, 0, 2)

    def outputs(*entries):
        """The text is that of the last entry, on the path to its last node. Returns the outputs of its tokens."""
        inputs = rule_inputs(rng, op, lay_out(step, entries))
        *_, entry = entries
        drafts = [step.root_row[len(entries) - 1] + node for node in lineage(entry.parents, len(entry.parents) - 1)]
        rows = [*step.chain_rows(len(entries) - 1), *drafts]
        for name, tokens in text.items():
            inputs[name][rows] = tokens[entry.start : entry.start + len(rows)]
        result = run("update", **inputs, **weights, **TOLERANCES)["result"][rows]
        accept_last_nodes(step, entries)
        run("commit", **weights)
        return result

    alone = [outputs(Entry(0, position)) for position in range(24)]
    branching = (-1, 0, 0, 1, 1, 2, 3, 4, 6, 5, 8, 9)  # the path 2, 5, 9, 11 starts at a node that is visited first
    drafted = [
        outputs(Entry(0, 0, 3, (-1, 0, 0)), Entry(2, 0, 1), Entry(1, 0, 9, branching)),
        outputs(Entry(1, 13, 1, tuple(range(-1, 6)))),
        outputs(Entry(2, 1, 2), Entry(1, 20, 1, (-1, 0, 0, 1, 3, 2))),
        outputs(Entry(1, 23)),
    ]
    assert np.array_equal(np.concatenate(drafted), np.concatenate(alone))


@on(Case(PlanWalks(), capacity=CAPACITY))
def test_a_walk_needs_a_stack_of_logarithmic_height(run, step, rng):
    binary = (-1, *((node - 1) // 2 for node in range(1, PAGE)))
    star = (-1, *[0] * 20)
    chain = tuple(range(-1, 12))
    lay_out(step, [Entry(0, 0, 2, binary), Entry(2, 5, 1, star), Entry(1, 9, 1, chain)])
    visits = run()["visits"]
    heights = [visits[step.draft_rows(entry), Visit.NEW].max() for entry in range(3)]
    assert heights == [5, 1, 0]

    for _ in range(5):
        lay_out(step, random_entries(rng, [(0, 0, 3, 50), (1, 0, 4, 1), (2, 7, 1, 30)]))
        run()
