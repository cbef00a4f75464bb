import numpy as np

from gorgon.formats.state import Capacity
from gorgon.formats.weights import PANEL, WEIGHT_FORMATS
from gorgon.formats.weights.base import pad
from gorgon.tir_kernels.ops.centroids import CentroidLogits
from gorgon.tir_kernels.ops.sampling import Propose
from tests.support.numerics import normal
from tests.tir_kernels.ops.cases import Case, on
from tests.tir_kernels.ops.rounding import exactly_packed
from tests.tir_kernels.steps import Entry, lay_out

VOCABULARY = 300
CAPACITY = Capacity(sequences=3, rows=8, context=64, vocabulary=VOCABULARY)


@on(
    Case(CentroidLogits(WEIGHT_FORMATS["q8"], centroids=7, top_k=3, size=41, width=77), capacity=CAPACITY),
    Case(CentroidLogits(WEIGHT_FORMATS["f16"], centroids=4, top_k=2, size=64, width=40), capacity=CAPACITY),
)
def test_only_the_chosen_centroids_tokens_are_scored(run, op, rng):
    run(
        x=exactly_packed(rng, 5, op.width),
        chosen=np.int32([rng.permutation(op.centroids)[: op.top_k] for _ in range(5)]),
        weight=op.format.encode(normal(rng, op.entries, op.width) / op.width),
        vocabulary=pad(rng.permutation(op.entries).astype(np.int32), PANEL),
    )


@on(Case(Propose(37, shift=1, per_output=True), capacity=CAPACITY))
def test_each_output_proposes_from_its_own_tokens_under_its_own_biases(run, op, step, rng):
    lay_out(step, [Entry(slot, 5) for slot in range(3)])
    vocabulary = np.int32([pad(rng.permutation(VOCABULARY)[: op.size], PANEL) for _ in range(3)])
    step.proposals[0] = 4
    step.temperature[:] = (0, 0.8, 0.8)
    step.bias_count[:2] = 1
    step.bias_ids[:2, 0] = vocabulary[:2, 9]
    step.bias_values[:2, 0] = 30
    proposed = run(logits=normal(rng, 3, op.size), vocabulary=vocabulary)["proposed"]
    assert proposed[:2, 0].tolist() == vocabulary[:2, 9].tolist()
