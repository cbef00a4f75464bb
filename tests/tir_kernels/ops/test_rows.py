import numpy as np

from gorgon.tir_kernels.ops.clamps import Clamp, ClampedGate
from gorgon.tir_kernels.ops.rows import AccumulateSquares, Add, Concat, GatherOutputs, MultiplyColumns, Rescale
from tests.support.numerics import normal
from tests.tir_kernels.ops.cases import Chain, on

WIDTH = 37  # fills no vector
WIDE = 1100  # more than a block has threads
EXACT = {"rtol": 0, "atol": 0}


@on(Add(WIDTH), Add(WIDE, scale=0.5))
def test_add(run, op, rng):
    for rows in (12, 1):
        run(x=normal(rng, rows, op.width), addend=normal(rng, rows, op.width), **EXACT)


@on(Concat((17, 3, 32)), Concat((6, 10)), Concat((1100, 64)))
def test_concat(run, op, rng):
    run(**{name: normal(rng, 9, width) for name, width in zip(op.inputs, op.widths, strict=True)}, **EXACT)


@on(GatherOutputs(WIDTH))
def test_gather_outputs(run, step, rng):
    step.row_count[0] = 12
    step.output_row[:12] = rng.permutation(12)
    for outputs in (9, 1, 0):
        step.output_count[0] = outputs
        run(x=normal(rng, 12, WIDTH), **EXACT)


@on(Rescale(WIDTH, 0.5, cap=30.0), Rescale(WIDE, 0.7))
def test_rescale_from_tiny_to_huge(run, op, rng):
    sizes = np.geomspace(1e-3, 1e30, 12, dtype=np.float32)
    run(x=normal(rng, 12, op.width) * sizes[:, None], rtol=1e-6)


@on(AccumulateSquares(WIDTH))
def test_squares_accumulate_in_float64(run, rng):
    run(x=normal(rng, 12, WIDTH) * 1e3, totals=np.zeros(WIDTH), rtol=1e-14, atol=0)
    run(x=normal(rng, 5, WIDTH) * 1e-2, rtol=1e-14, atol=0)


@on(Chain(MultiplyColumns(21, 63), start=21))
def test_multiply_columns(run, op, rng):
    run(x=normal(rng, 9, op.width), factors=normal(rng, 9, op.factors_width))


@on(Clamp((WIDTH,)), Clamp((21, WIDE, 5)))
def test_clamp(run, op, rng):
    parts = {name: normal(rng, 9, width) for name, width in zip(op.parts, op.widths, strict=True)}
    bounds = np.array([-0.3, 0.8, -np.inf, 0.1, -1, np.inf], np.float32)
    run(**parts, bounds=bounds[: 2 * len(parts)], **EXACT)


@on(ClampedGate("gelu_tanh", WIDTH))
def test_clamped_gate(run, op, rng):
    bounds = np.array([-0.5, 0.8, -0.9, 1.1, -0.2, 0.4], np.float32)
    run(gate=normal(rng, 9, op.width), up=normal(rng, 9, op.width), bounds=bounds)
