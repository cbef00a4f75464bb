from dataclasses import replace

import numpy as np

from gorgon.formats.weights import WEIGHT_FORMATS
from gorgon.tir_kernels.ops.activations import ClampedSwiglu
from gorgon.tir_kernels.ops.experts import ExpertMatmul, TopKGating
from gorgon.tir_kernels.ops.linear import Matmul
from tests.support.numerics import normal
from tests.support.programs import CAPACITY
from tests.tir_kernels.inputs import GATES, OTHER_GATES, expert_inputs, gate_weights, odd_router_logits
from tests.tir_kernels.ops.cases import Case, on
from tests.tir_kernels.ops.lockstep import FLOAT32_ERROR
from tests.tir_kernels.ops.rounding import exactly_packed

MANY_ROWS = replace(CAPACITY, rows=152)
GATE_CASES = [Case(gate, capacity=MANY_ROWS) for gate in GATES]
NEMOTRON_GATE = TopKGating(512, 22, renormalize=True, scale=5.0, sigmoid=True, has_selection_bias=True)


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


@on(*(Case(gate, capacity=MANY_ROWS) for gate in OTHER_GATES), Case(NEMOTRON_GATE, capacity=MANY_ROWS, slow=True))
def test_sigmoids_biases_groups_and_scales_and_their_ties_and_nan(run, op, rng):
    weights = gate_weights(rng, op)
    for logits in (normal(rng, 19, op.experts) * 2, normal(rng, 1, op.experts), odd_router_logits(rng, op)):
        result = run(logits=logits, **weights)
        assert np.isfinite(result["weights"]).all()
        assert (np.diff(np.sort(result["chosen"])) > 0).all()


def mixture(format, *sizes, activation="swiglu", down=None, slow=False, **shared):
    op = ExpertMatmul(WEIGHT_FORMATS[format], *sizes, activation, other_format=down and WEIGHT_FORMATS[down], **shared)
    return Case(op, capacity=MANY_ROWS, slow=slow)


def mixture_error(rounding, op, x, chosen, weights, gate_up, down, gate_up_bias=None, **_):
    """Carries the bounds through both matmuls. The input of the second is rounded, and `x` is not."""
    first = Matmul(op.format, op.up_outputs, op.hidden, activation=op.activation)
    second = Matmul(op.down_format, op.hidden, op.width)
    error = np.full(x.shape, FLOAT32_ERROR)
    for expert in range(op.experts):
        bias = gate_up_bias[expert] if op.biased else None
        inner = first.reference(x, gate_up[expert], bias)["result"]
        inner_error = rounding.matmul_error(first, x, 0, gate_up[expert], bias)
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
    mixture("mxfp4", 7, 3, 77, 41, activation=ClampedSwiglu(1.702, 1.5), biased=True),
    mixture("f16", 5, 2, 33, 70, activation="relu2", biased=True),
    # The two matmuls of each of these take their inputs packed differently.
    mixture("iq4", 7, 3, 77, 41, down="f16", slow=True),
    mixture("f16", 7, 3, 77, 41, down="mxfp4", slow=True),
    mixture("q5_offset", 7, 3, 77, 41, down="q8", slow=True),
    mixture("q8", 4, 4, 64, 64, slow=True),
    mixture("q8", 512, 22, 33, 41, activation="relu2", slow=True),  # as many as in Nemotron 3 Super
    *(mixture(format, 40, 2, 300, 150, activation="geglu_tanh", slow=True) for format in WEIGHT_FORMATS),
)
def test_experts(run, op, rounding, rng):
    inputs = expert_inputs(rng, op, 150) | {"x": exactly_packed(rng, 150, op.hidden)}
    whole = run(**inputs, atol=mixture_error(rounding, op, **inputs))["result"]
    for rows in (20, 3, 1):
        last_rows = {name: value[-rows:] for name, value in inputs.items() if op.inputs[name].shape[0] == "rows"}
        assert (run(**(inputs | last_rows), compare=False)["result"] == whole[-rows:]).all(), rows
