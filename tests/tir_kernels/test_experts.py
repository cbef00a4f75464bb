import numpy as np
import pytest
import torch

from gorgon.formats.weights import WEIGHT_FORMATS
from gorgon.formats.weights.base import interleave
from gorgon.tir_kernels.ops.experts import ExpertMatmul, TopKGating
from tests.support.packed_weights import decode_weights
from tests.tir_kernels.harness import Library, assert_close, assert_same_bits, normal

GATES = [(1, 1, True), (5, 5, False), (17, 1, False), (32, 8, True), (60, 4, False), (300, 37, True)]
# An odd and an even number of gate-and-up panels, and sizes that fill no group.
MIXTURES = {
    "f32": ExpertMatmul(WEIGHT_FORMATS["f32"], 7, 3, 77, 41, "swiglu", has_shared=True, gates_shared=True),
    "f16": ExpertMatmul(WEIGHT_FORMATS["f16"], 3, 1, 33, 50, "swiglu", has_shared=True),
    "q8": ExpertMatmul(WEIGHT_FORMATS["q8"], 4, 4, 64, 64, "swiglu"),
    "q4": ExpertMatmul(WEIGHT_FORMATS["q4"], 7, 3, 77, 41, "swiglu", has_shared=True),
}


@pytest.fixture(scope="module")
def gate(any_isa):
    return Library(
        any_isa, {f"top_{k}_of_{count}": TopKGating(count, k, renormalize) for count, k, renormalize in GATES}
    )


@pytest.fixture(scope="module")
def run(matmul_isa):
    return Library(matmul_isa, MIXTURES)


@pytest.mark.parametrize(("count", "k", "renormalize"), GATES)
def test_top_k_matches_torch(gate, rng, count, k, renormalize):
    logits = normal(rng, 19, count) * 3 + normal(rng, 19, 1) * 100
    chosen, weights = gate(f"top_{k}_of_{count}", rows=19, logits=logits)
    scores = torch.tensor(logits).double()
    first, best = scores.softmax(-1).topk(k)
    assert (chosen == best.numpy()).all()
    assert_close(weights, first / first.sum(-1, keepdim=True) if renormalize else first)
    if renormalize:
        assert_close(weights, scores.topk(k).values.softmax(-1))


@pytest.mark.parametrize(("count", "k", "renormalize"), GATES)
def test_ties_go_to_the_lowest_index_and_nan_ranks_last(gate, rng, count, k, renormalize):
    values = np.float32([np.nan, -np.nan, -np.inf, np.inf, 0, 1])
    logits = np.vstack([values[:, None].repeat(count, 1), rng.choice(values, (20, count))])
    logits[-1] = [*[np.nan] * (count - 1), -5]
    chosen, weights = gate(f"top_{k}_of_{count}", rows=len(logits), logits=logits)
    assert (chosen == np.argsort(-np.where(np.isnan(logits), -np.inf, logits), 1, kind="stable")[:, :k]).all()
    assert (weights >= 0).all()
    assert (weights.sum(1) < 1.0001).all()
    assert weights[-1, 0] == 1


def mix(run, name, up, down, **rows):
    rows["rows"] = len(rows["x"])
    slots, starts, used, inputs = run(f"{name}_dispatch", **rows)
    # A task runs for each entry, so no expert's weights are read twice, and none in vain.
    assert used[: used[-1]].tolist() == np.unique(rows["chosen"]).tolist()
    plan = {"rows": rows["rows"], "starts": starts, "used": used}
    inner = run(f"{name}_up", **plan, inputs=inputs, gate_up=up)
    return run(
        f"{name}_combine", **rows, assignments=slots, products=run(f"{name}_down", **plan, activations=inner, down=down)
    )


@pytest.mark.parametrize("name", MIXTURES)
def test_experts(run, rng, name):
    m, count = MIXTURES[name], 150
    gates, ups = normal(rng, 2, m.experts, m.width, m.hidden) / 6
    up = np.stack([m.format.encode(interleave(*pair)) for pair in zip(gates, ups, strict=True)])
    down = np.stack([m.format.encode(matrix) for matrix in normal(rng, m.experts, m.hidden, m.width) / 6])
    scores = normal(rng, count, m.experts)
    scores[:140, 2], scores[:, 1] = -9, 9  # one expert has more rows than a tile, and one has none if it can
    rows = {
        "x": normal(rng, count, m.hidden),
        "chosen": scores.argsort(1)[:, : m.top_k].astype(np.int32),
        "weights": rng.random((count, m.top_k), np.float32),
        "shared": normal(rng, count, m.hidden),
        "logits": normal(rng, count, m.experts + 1),
    }
    result = mix(run, name, up, down, **rows)

    expected = rows["shared"] * {"f32": 1 / (1 + np.exp(-rows["logits"][:, -1:])), "q8": 0}.get(name, 1)
    for expert in range(m.experts):
        both = rows["x"] @ decode_weights(up[expert], name)[:, : m.hidden].T
        gated, value = both.reshape(count, -1, 2, 16).transpose(2, 0, 1, 3).reshape(2, count, -1)[..., : m.width]
        output = (gated / (1 + np.exp(-gated)) * value) @ decode_weights(down[expert], name)[: m.hidden, : m.width].T
        expected = expected + output * (rows["weights"] * (rows["chosen"] == expert)).sum(1, keepdims=True)
    errors = np.linalg.norm(result - expected, axis=1) / np.linalg.norm(expected, axis=1)
    assert errors.max() < (
        0.03 if m.format.input_packing == "quantized" else 1e-5
    )  # the inputs of both products are rounded to int8

    for some in (slice(0, 1), slice(139, 142), slice(None, None, -17)):
        assert_same_bits(mix(run, name, up, down, **{key: value[some] for key, value in rows.items()}), result[some])
    with run.threads(3):
        assert_same_bits(mix(run, name, up, down, **rows), result)
