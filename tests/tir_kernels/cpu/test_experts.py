import numpy as np
import pytest

from gorgon.formats.weights import WEIGHT_FORMATS
from gorgon.tir_kernels.ops.experts import ExpertMatmul
from tests.support.numerics import assert_close, assert_same_bits, normal
from tests.tir_kernels.cpu.harness import Library
from tests.tir_kernels.inputs import GATES, expert_inputs, odd_router_logits

# An odd and an even number of gate-and-up panels, and sizes that fill no group.
MIXTURES = {
    "f32": ExpertMatmul(WEIGHT_FORMATS["f32"], 7, 3, 77, 41, "swiglu", has_shared=True, gates_shared=True),
    "f16": ExpertMatmul(WEIGHT_FORMATS["f16"], 3, 1, 33, 50, "swiglu", has_shared=True),
    "q8": ExpertMatmul(WEIGHT_FORMATS["q8"], 4, 4, 64, 64, "swiglu"),
    "mixed": ExpertMatmul(WEIGHT_FORMATS["q4_offset"], 3, 2, 77, 41, "swiglu", other_format=WEIGHT_FORMATS["iq4"]),
    "q4": ExpertMatmul(WEIGHT_FORMATS["q4"], 7, 3, 77, 41, "swiglu", has_shared=True),
}
INT8_ERROR = 0.03  # of a row, since the inputs of both products are rounded


@pytest.fixture(scope="module")
def gate(any_isa):
    return Library(any_isa, {op.label: op for op in GATES})


@pytest.fixture(scope="module")
def run(matmul_isa):
    return Library(matmul_isa, MIXTURES)


@pytest.mark.parametrize("op", GATES, ids=lambda op: op.label)
def test_top_k_of_ordinary_logits_and_of_ties_and_nan(gate, rng, op):
    ordinary = normal(rng, 19, op.experts + op.spare_columns) * 3 + normal(rng, 19, 1) * 100
    logits = np.vstack([ordinary, odd_router_logits(rng, op)])
    chosen, weights = gate(op.label, logits=logits)
    expected = op.reference(logits)
    assert (chosen == expected["chosen"]).all()
    assert_close(weights, expected["weights"])
    assert (weights >= 0).all()
    assert weights[-1, 0] == 1


def mix(run, name, gate_up, down, **rows):
    rows["rows"] = len(rows["x"])
    slots, starts, used, inputs = run(f"{name}_dispatch", **rows)
    # A task runs for each entry, so no expert's weights are read twice, and none in vain.
    assert used[: used[-1]].tolist() == np.unique(rows["chosen"]).tolist()
    plan = {"rows": rows["rows"], "starts": starts, "used": used}
    inner = run(f"{name}_up", **plan, inputs=inputs, gate_up=gate_up)
    products = run(f"{name}_down", **plan, activations=inner, down=down)
    return run(f"{name}_combine", **rows, assignments=slots, products=products)


@pytest.mark.parametrize("name", MIXTURES)
def test_experts(run, rng, name):
    op = MIXTURES[name]
    rows = expert_inputs(rng, op, 150)
    matrices = {"gate_up": rows.pop("gate_up"), "down": rows.pop("down")}
    result = mix(run, name, **matrices, **rows)

    expected = op.reference(**matrices, **rows)["result"]
    errors = np.linalg.norm(result - expected, axis=1) / np.linalg.norm(expected, axis=1)
    assert errors.max() < (1e-5 if op.format.input_packing == "float" else INT8_ERROR)

    for some in (slice(0, 1), slice(139, 142), slice(None, None, -17)):
        some_rows = {key: value[some] for key, value in rows.items()}
        assert_same_bits(mix(run, name, **matrices, **some_rows), result[some])
    with run.threads(3):
        assert_same_bits(mix(run, name, **matrices, **rows), result)
