import numpy as np

from gorgon.formats.state import IMAGE_ROW, Capacity, Offset, Place
from gorgon.tir_kernels.ops.rope import MRopeTable
from gorgon.tir_kernels.ops.supplied import SupplyImageRows
from tests.support.numerics import normal
from tests.tir_kernels.ops.cases import Case, on
from tests.tir_kernels.steps import Entry, lay_out

CAPACITY = Capacity(sequences=3, rows=24, context=256, vocabulary=32)
WIDTH = 37
# Slot 1 decodes a tree, and the two chunks after it are described.
ENTRIES = [Entry(1, 40, 1, (-1, 0, 0)), Entry(2, 7, 6), Entry(0, 100, 4)]
SPANS = [(100, 4, 6), (0, 0, 0), (7, 6, 0)]


@on(*(Case(SupplyImageRows(WIDTH, 2.0, shift), name=f"shift{shift}", capacity=CAPACITY) for shift in (0, 1)))
def test_an_image_s_rows_are_the_host_s_and_text_is_scaled(run, op, step, rng):
    rows = lay_out(step, ENTRIES)
    step.supplied_span[:] = SPANS
    step.row_token[[5, 6, 7, 11, 12]] = IMAGE_ROW
    step.supplied_offsets[2:5, Offset.AHEAD] = (2, 1, 0)
    x = normal(rng, rows, WIDTH)
    embeddings = normal(rng, CAPACITY.rows, WIDTH)

    result = run(x=x, embeddings=embeddings, rtol=0, atol=0)["result"]
    assert (result[5:8] == embeddings[2 + op.shift : 5 + op.shift]).all()
    assert (result[:5] == 2 * x[:5]).all()
    assert step.row_place[4:9, Place.SHARED].tolist() == ([9, 10, 11, 12, 13] if op.shift else [9, 12, 12, 12, 13])


@on(
    Case(MRopeTable(32, sections=(11, 11, 10)), capacity=CAPACITY),
    Case(MRopeTable(21, sections=(16, 2, 3)), capacity=CAPACITY),
)
def test_each_pair_turns_with_its_axis(run, op, step, rng):
    lay_out(step, ENTRIES)
    step.supplied_span[:] = SPANS
    step.supplied_offsets[:] = rng.integers(-7, 1, step.supplied_offsets.shape)
    step.rope_shift[:] = (-5, -30, -9)
    frequencies = np.geomspace(1, 1e-3, op.pairs, dtype=np.float32)

    cos_sin = run(frequencies=frequencies, rtol=1.2e-7, atol=1e-7)["cos_sin"]
    assert np.allclose(cos_sin[2, 1], np.sin(11 * frequencies), atol=1e-6)
