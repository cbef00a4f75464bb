import numpy as np
import pytest

from gorgon.formats.state import Capacity
from gorgon.tir_kernels.ops.norms import Norm
from gorgon.tir_kernels.ops.rows import Add, Concat, GatherOutputs, Rescale
from tests.support.numerics import normal
from tests.tir_kernels.cpu.harness import Library
from tests.tir_kernels.steps import neutral_step

ROWS = 12
WIDTH = 37
CAPACITY = Capacity(sequences=1, rows=ROWS, context=64, vocabulary=32)
GATHER = GatherOutputs(WIDTH)
CONCAT = Concat((17, 3, 32))
ADD = Add(WIDTH)
CAP = Rescale(WIDTH, 0.5, cap=30.0)
LAYER_NORM = Norm("layer", WIDTH, 1e-5, addend_scale=0.5)


@pytest.fixture(scope="module")
def run(isa):
    return Library(isa, {op.name: op for op in (GATHER, CONCAT, ADD, CAP, LAYER_NORM)}, CAPACITY)


def test_gather_concat_and_add(run, rng):
    step = neutral_step(CAPACITY)
    step.output_row[:] = rng.permutation(ROWS)
    step.output_count[0] = 9
    x, addend = normal(rng, 2, ROWS, WIDTH)
    parts = {name: normal(rng, 9, width) for name, width in zip(CONCAT.inputs, CONCAT.widths, strict=True)}
    assert np.array_equal(run(GATHER.name, step, x=x), GATHER.reference(step, x)["result"])
    assert np.array_equal(run(ADD.name, x=x, addend=addend), np.float32(ADD.reference(x, addend)["result"]))
    assert np.array_equal(run(CONCAT.name, **parts), CONCAT.reference(**parts)["result"])


def test_soft_cap(run, rng):
    x = normal(rng, ROWS, WIDTH) * np.geomspace(1e-3, 1e30, ROWS, dtype=np.float32)[:, None]
    np.testing.assert_allclose(run(CAP.name, x=x), CAP.reference(x)["result"], rtol=1e-6, atol=1e-5)


def test_layer_norm_far_from_zero(run, rng):
    x, addend = normal(rng, 2, ROWS, WIDTH)
    weight, bias = normal(rng, 2, WIDTH)
    inputs = {"x": x + 300, "addend": addend, "weight": weight, "bias": bias}
    total, normed = run(LAYER_NORM.name, **inputs)
    expected = LAYER_NORM.reference(**inputs)
    assert np.array_equal(total, np.float32(expected["total"]))
    np.testing.assert_allclose(normed, expected["result"], atol=3e-4)
