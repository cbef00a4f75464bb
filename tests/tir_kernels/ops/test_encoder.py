import numpy as np

from gorgon.formats.state import Capacity
from gorgon.formats.weights import WEIGHT_FORMATS
from gorgon.tir_kernels.ops.encoder import AxialRopeTable, DenseAttention, GatherRows, Heads, Lookup, PrepareHeads
from tests.support.numerics import normal
from tests.support.programs import CONTEXT, VOCABULARY
from tests.tir_kernels.ops.cases import Case, on

CAPACITY = Capacity(sequences=3, rows=320, context=CONTEXT, vocabulary=VOCABULARY)  # more rows than a task takes
LENGTHS = (1, 17, 200, 2, 64, 33)  # one is several blocks of keys, and one straddles two tasks
ATTENTION = (
    Case(DenseAttention(Heads(4, 2, 21), 0.25), capacity=CAPACITY),
    Case(DenseAttention(Heads(1, 1, 72), 0.125), capacity=CAPACITY),
    Case(DenseAttention(Heads(2, 2, 32), 0.125), capacity=CAPACITY, slow=True),
    Case(DenseAttention(Heads(2, 1, 64), 0.125), capacity=CAPACITY, slow=True),
)


def within_capacity(*operators):
    """The module's cases then share one library."""
    return on(*(Case(operator, capacity=CAPACITY) for operator in operators))


def segments_of(lengths):
    stops = np.cumsum(lengths)
    return np.int32(np.column_stack([stops - lengths, stops]).repeat(lengths, axis=0))


def exact_in_float16(rng, rows, width):
    return np.float32(np.float16(normal(rng, rows, width) * 2))


@on(*ATTENTION)
def test_dense_attention_keeps_to_each_segment_whatever_the_others(run, op, rng, rounding):
    projected = exact_in_float16(rng, sum(LENGTHS), op.heads.width)
    atol = rounding.attention_error(np.abs(projected).max())
    together = run(projected=projected, segments=segments_of(LENGTHS), atol=atol)["result"]
    alone = run(projected=projected[-99:], segments=segments_of(LENGTHS[-3:]), atol=atol)["result"]
    assert np.array_equal(alone, together[-99:])


@within_capacity(
    PrepareHeads(Heads(4, 2, 36), rope_parts=2, epsilon=0.01, norms_values=True),
    PrepareHeads(Heads(2, 2, 70), rope_parts=1),
    PrepareHeads(Heads(3, 1, 21), epsilon=0.01),
)
def test_prepare_heads(run, op, rng):
    size = op.heads.size
    gains = {"query_gain": normal(rng, size), "key_gain": normal(rng, size)}
    run(x=normal(rng, 9, op.heads.width), cos_sin=normal(rng, 9, 2, size // 2), **gains)


@within_capacity(AxialRopeTable(2, 9, 100.0))
def test_axial_rope_table(run, rng):
    run(coordinates=np.int32(rng.integers(0, 300, (11, 2))), atol=1e-6)


@within_capacity(Lookup(WEIGHT_FORMATS["f16"], 70, 37, taps=4, weighted=True), Lookup(WEIGHT_FORMATS["q8"], 33, 300))
def test_lookup_skips_negative_ids_and_clamps_large_ones(run, op, rng):
    ids = np.int32(rng.integers(0, op.entries, (12, op.taps)))
    ids[0] = -1
    ids[1, 0] = op.entries + 5
    run(ids=ids, table=op.format.encode(normal(rng, op.entries, op.width)), weights=normal(rng, 12, op.taps))


@within_capacity(GatherRows(37, 3), GatherRows(300, 9, mean=True))
def test_gather_rows(run, op, step, rng):
    indices = np.int32(rng.integers(0, 20, (5, op.count)))
    indices[2, 1] = -1
    step.output_count[0] = len(indices)
    run(x=normal(rng, 20, op.width), indices=indices)
