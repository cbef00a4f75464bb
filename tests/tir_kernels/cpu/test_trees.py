"""The draft stage between canaries, with its tensors filled to their very ends."""

import copy

import numpy as np

from gorgon.formats.state import MAX_CHILDREN, MAX_NODES, PAGE, Capacity
from gorgon.support.host import default_isa
from gorgon.tir_kernels.ops.drafting import FollowAccepted, KeepRootFeatures, LoadFeatures, StoreFeatures
from gorgon.tir_kernels.ops.trees import Choose, Grow, Plant, RecordAccepted
from tests.support.numerics import assert_close, normal
from tests.tir_kernels.cpu.harness import Library
from tests.tir_kernels.steps import neutral_step

CAPACITY = Capacity(sequences=3, rows=140, context=256, vocabulary=1000)
WIDTH = 21
OPERATORS = [
    *(Plant(shift=1), Grow(shift=1), Choose(), RecordAccepted(), FollowAccepted()),
    *(KeepRootFeatures(WIDTH), LoadFeatures(WIDTH), StoreFeatures(WIDTH)),
]


def test_a_step_at_full_capacity_stays_within_its_tensors(rng):
    library = Library(default_isa(), {op.name: op for op in OPERATORS}, CAPACITY)
    step = neutral_step(CAPACITY)
    features = np.zeros((CAPACITY.sequences, 1 + PAGE, WIDTH), np.float32)

    def run(name, **inputs):
        op = library.operators[name]
        expected_step, expected_inputs = copy.deepcopy((step, inputs))
        expected = op.reference(expected_step, **expected_inputs)
        result = library(name, step, **inputs)
        if expected:
            assert np.array_equal(result, expected["result"])
        for key in op.updated_inputs:
            assert np.array_equal(inputs[key], expected_inputs[key])
        for key in op.updates_state:
            assert_close(getattr(step, key), getattr(expected_step, key))

    step.sequences = CAPACITY.sequences
    step.tokens[:] = rng.integers(100, 104, step.tokens.shape)
    step.batch_start[:] = (0, 60, CAPACITY.context - 8)
    step.batch_draft_start[:] = step.batch_start
    step.batch_chain[:] = 1
    step.batch_outputs[:] = 1
    step.batch_budget[:] = MAX_NODES
    step.use_lookup[0] = 1
    step.beam_width[0] = PAGE
    step.proposals[0] = MAX_CHILDREN
    run("plant")
    for step.level in range(5):
        run("load_features", features=features)
        run("store_features", x=normal(rng, step.rows, WIDTH), features=features)
        proposed = np.tile(np.arange(100, 100 + MAX_CHILDREN, dtype=np.int32), (step.outputs, 1))
        run("grow", proposed=proposed, probabilities=np.full(proposed.shape, 0.06, np.float32))
    run("choose")
    assert step.node_count.tolist() == [MAX_NODES] * CAPACITY.sequences
    assert step.rows == CAPACITY.rows

    step.accepted_count[:] = 2
    step.accepted_rows[:, :2] = step.root_row[:, None] + [0, 1]
    step.accepted_tokens[:, :2] = (100, 7)
    run("record_accepted")
    run("keep_root_features", x=normal(rng, step.rows, WIDTH), features=features)
    run("follow_accepted")
