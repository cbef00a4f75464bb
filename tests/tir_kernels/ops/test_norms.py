import numpy as np

from gorgon.tir_kernels.ops.norms import AddNormed, GroupNorm, Norm
from gorgon.tir_kernels.ops.rows import ColumnSlice
from tests.support.numerics import normal
from tests.tir_kernels.ops.cases import on

WIDTH = 77  # fills no vector
EPSILON = 1e-2  # large enough to show


def random_inputs(rng, rows, width):
    return {
        "x": normal(rng, rows, width),
        "addend": normal(rng, rows, width),
        "weight": normal(rng, width),
        "bias": normal(rng, width),
    }


@on(
    Norm("rms", WIDTH, EPSILON),
    Norm("rms", 600, EPSILON, addend_scale=1.0),  # several warps, and aligned rows
    Norm("layer", WIDTH, EPSILON),
)
def test_norm(run, op, rng):
    inputs = random_inputs(rng, 9, op.width)
    inputs["x"][2] = 0
    inputs["addend"][2] = 0
    run(**inputs)
    run(**random_inputs(rng, 1, op.width))


@on(Norm("layer", 37, 1e-5, addend_scale=0.5))
def test_layer_norm_far_from_zero(run, op, rng):
    """The sum is exact. A variance taken in one pass would lose all its digits."""
    inputs = random_inputs(rng, 12, op.width)
    inputs["x"] += 300
    run(**inputs, rtol=0, atol={"total": 0, "result": 3e-4})


@on(
    GroupNorm(3, 21, EPSILON, shared_weight=False),
    GroupNorm(2, 70, EPSILON, shared_weight=True, gate=ColumnSlice(5, 150)),
)
def test_group_norm(run, op, rng):
    group_sizes = np.float32([1, 30, 0])[: op.groups].repeat(op.group_width)
    weight = normal(rng, *op.inputs["weight"].shape)
    run(x=normal(rng, 9, op.width) * group_sizes, weight=weight, gates=normal(rng, 9, 150) * 3)


@on(AddNormed(WIDTH, EPSILON), AddNormed(1100, EPSILON, scaled=True))
def test_add_normed(run, op, rng):
    inputs = random_inputs(rng, 9, op.width)
    inputs["addend"][2] = 0
    run(**inputs, scale=np.float32([0.3]))
