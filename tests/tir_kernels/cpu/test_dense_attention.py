import numpy as np

from gorgon.tir_kernels.ops.encoder import DenseAttention, Heads
from tests.support.numerics import assert_close, assert_same_bits, normal
from tests.tir_kernels.cpu.harness import Library
from tests.tir_kernels.ops.test_encoder import LENGTHS, segments_of

ATTENTION = DenseAttention(Heads(4, 2, 21), 0.25)


def test_a_segment_reads_no_other_on_any_number_of_threads(any_isa, rng):
    run = Library(any_isa, {"attend": ATTENTION})
    projected = normal(rng, sum(LENGTHS), ATTENTION.heads.width) * 3
    segments = segments_of(LENGTHS)
    result = run("attend", projected=projected, segments=segments)
    assert_close(result, ATTENTION.reference(projected, segments)["result"], 2e-5)

    start, stop = segments[100]
    projected[:start] = projected[stop:] = np.nan
    with run.threads(3):
        assert_same_bits(run("attend", projected=projected, segments=segments)[start:stop], result[start:stop])
