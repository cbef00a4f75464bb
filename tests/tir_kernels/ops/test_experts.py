from dataclasses import replace

import numpy as np

from gorgon.formats.weights import WEIGHT_FORMATS
from gorgon.tir_kernels.ops.experts import ExpertMatmul
from gorgon.tir_kernels.ops.linear import Matmul
from tests.support.numerics import normal
from tests.support.programs import CAPACITY
from tests.tir_kernels.inputs import GATES, expert_inputs, odd_router_logits
from tests.tir_kernels.ops.cases import Case, on
from tests.tir_kernels.ops.lockstep import FLOAT32_ERROR
from tests.tir_kernels.ops.rounding import exactly_packed

MANY_ROWS = replace(CAPACITY, rows=152)
GATE_CASES = [Case(gate, capacity=MANY_ROWS) for gate in GATES]


@on(*GATE_CASES)
def test_top_k(run, op, rng):
    for rows in (19, 1):
        run(logits=normal(rng, rows, op.experts + op.spare_columns) * 3 + normal(rng, rows, 1) * 100)


@on(*GATE_CASES)
def test_ties_go_to_the_lowest_index_and_nan_ranks_last(run, op, rng):
    logits = odd_router_logits(rng, op)
    result = run(logits=logits)
    ranked = np.argsort(-np.where(np.isnan(logits), -np.inf, logits)[:, : op.experts], axis=1, kind="stable")
    assert (result["chosen"] == ranked[:, : op.top_k]).all()
    assert (result["weights"] >= 0).all()
    assert (result["weights"].sum(axis=1) < 1.0001).all()
    assert result["weights"][-1, 0] == 1


def mixture(format, *sizes, activation="swiglu", down=None, slow=False, **shared):
    op = ExpertMatmul(WEIGHT_FORMATS[format], *sizes, activation, other_format=down and WEIGHT_FORMATS[down], **shared)
    return Case(op, capacity=MANY_ROWS, slow=slow)


def mixture_error(rounding, op, x, chosen, weights, gate_up, down, **_):
    """Carries the bounds through both matmuls. The input of the second is rounded, and `x` is not."""
    first = Matmul(op.format, 2 * op.width, op.hidden, activation=op.activation)
    second = Matmul(op.down_format, op.hidden, op.width)
    error = np.full(x.shape, FLOAT32_ERROR)
    for expert in range(op.experts):
        inner = first.reference(x, gate_up[expert])["result"]
        inner_error = rounding.matmul_error(first, x, 0, gate_up[expert])
        inner_error += rounding.packing_error(np.abs(inner) + inner_error, op.down_format.input_packing)
        share = np.sum(weights * (chosen == expert), axis=1, keepdims=True)
        error += share * rounding.matmul_error(second, inner, inner_error, down[expert])
    return error


@on(
    # The sizes are the experts, how many a row takes, the hidden width and an expert's.
    mixture("f32", 7, 3, 77, 41, has_shared=True, gates_shared=True),
    mixture("f16", 3, 1, 33, 50, activation="geglu", has_shared=True),
    mixture("q4", 7, 3, 77, 41, has_shared=True, gates_shared=True),
    mixture("q4_offset", 7, 3, 77, 41, down="q6_halves"),  # as in a Q4_K_M file
    # The two matmuls of each of these take their inputs packed differently.
    mixture("iq4", 7, 3, 77, 41, down="f16", slow=True),
    mixture("f16", 7, 3, 77, 41, down="mxfp4", slow=True),
    mixture("q5_offset", 7, 3, 77, 41, down="q8", slow=True),
    mixture("q8", 4, 4, 64, 64, slow=True),
    *(mixture(format, 40, 2, 300, 150, activation="geglu_tanh", slow=True) for format in WEIGHT_FORMATS),
)
def test_experts(run, op, rounding, rng):
    inputs = expert_inputs(rng, op, 150) | {"x": exactly_packed(rng, 150, op.hidden)}
    whole = run(**inputs, atol=mixture_error(rounding, op, **inputs))["result"]
    for rows in (20, 3, 1):
        last_rows = {name: value[-rows:] for name, value in inputs.items() if name not in ("gate_up", "down")}
        assert (run(**(inputs | last_rows), compare=False)["result"] == whole[-rows:]).all(), rows
