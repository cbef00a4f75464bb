import numpy as np

from gorgon.tir_kernels.ops.rwkv import FinishWkv, MultiplyAdd, PrepareWkv7
from tests.support.numerics import normal
from tests.tir_kernels.ops.cases import Case, on

ROWS = 9


def random_inputs(rng, op):
    shapes = {name: [ROWS if size == "rows" else size for size in each.shape] for name, each in op.inputs.items()}
    return {name: normal(rng, *shape) for name, shape in shapes.items()}


@on(MultiplyAdd(37, 3, per_row=False), MultiplyAdd(1100, 2, per_row=True))
def test_multiply_add(run, op, rng):
    run(**random_inputs(rng, op))


@on(PrepareWkv7(3, 21, value_residual=True), Case(PrepareWkv7(2, 64, value_residual=False), slow=True))
def test_prepare_wkv7_with_a_key_of_zeros_and_saturated_gates(run, op, rng):
    inputs = random_inputs(rng, op)
    inputs["raw_key"][2] = 0
    inputs["raw_decay"][3] *= 200
    inputs["rate"][3] *= 200
    run(**inputs)


@on(FinishWkv(3, 21, 1e-2, has_bonus=True), FinishWkv(2, 70, 64e-5, has_bonus=False))
def test_finish_wkv_norms_each_head_apart(run, op, rng):
    inputs = random_inputs(rng, op)
    inputs["x"] += 3
    inputs["x"] *= np.float32([1, 30, 0])[: op.heads].repeat(op.head_size)
    run(**inputs)
