import numpy as np
import pytest
import torch

from gorgon.formats.weights.layout import FORMATS
from gorgon.formats.weights.quantization import interleave, pack_matrix
from gorgon.tir_kernels.cpu import experts
from gorgon.tir_kernels.cpu.experts import Mixture
from gorgon.tir_kernels.cpu.gating import top_k
from gorgon.tir_kernels.cpu.isa import ISAS
from tests.support.packed_weights import decode_weights
from tests.tir_kernels.harness import Library, assert_close, assert_same_bits, normal

GATES = [(1, 1, True), (5, 5, False), (17, 1, False), (32, 8, True), (60, 4, False), (300, 37, True)]
# An odd and an even number of gate-and-up panels, and sizes that fill no group.
MIXTURES = {
    "f32": Mixture(FORMATS["f32"], 7, 3, 77, 41),
    "f16": Mixture(FORMATS["f16"], 3, 1, 33, 50),
    "q8": Mixture(FORMATS["q8"], 4, 4, 64, 64),
    "q4": Mixture(FORMATS["q4"], 7, 3, 77, 41),
}


@pytest.fixture(scope="module")
def gate(any_isa):
    return Library(any_isa, {f"top_{k}_of_{count}": top_k(count, k, renormalize) for count, k, renormalize in GATES})


@pytest.fixture(scope="module")
def run(matmul_isa):
    kernels, isa = {}, ISAS[matmul_isa]
    for name, mixture in MIXTURES.items():
        kernels |= {
            f"dispatch_{name}": experts.dispatch(mixture),
            f"up_{name}": experts.up(isa, mixture, "swiglu"),
            f"down_{name}": experts.down(isa, mixture),
            f"combine_{name}": experts.combine(mixture, shared=name != "q8", gated=name == "f32"),
        }
    return Library(matmul_isa, kernels)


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
    slots, starts, used, inputs = run(f"dispatch_{name}", **rows)
    # A task runs for each entry, so no expert's weights are read twice, and none in vain.
    assert used[: used[-1]].tolist() == np.unique(rows["chosen"]).tolist()
    plan = {"rows": rows["rows"], "starts": starts, "used": used}
    inner = run(f"up_{name}", **plan, inputs=inputs, weight=up)
    return run(f"combine_{name}", **rows, slots=slots, partials=run(f"down_{name}", **plan, inputs=inner, weight=down))


@pytest.mark.parametrize("name", MIXTURES)
def test_experts(run, rng, name):
    m, count = MIXTURES[name], 150
    gates, ups = normal(rng, 2, m.experts, m.width, m.hidden) / 6
    up = np.stack([pack_matrix(interleave(*pair), m.format) for pair in zip(gates, ups, strict=True)])
    down = np.stack([pack_matrix(matrix, m.format) for matrix in normal(rng, m.experts, m.hidden, m.width) / 6])
    scores = normal(rng, count, m.experts)
    scores[:140, 2], scores[:, 1] = -9, 9  # one expert has more rows than a tile, and one has none if it can
    rows = {
        "x": normal(rng, count, m.hidden),
        "chosen": scores.argsort(1)[:, : m.chosen].astype(np.int32),
        "weights": rng.random((count, m.chosen), np.float32),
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
    assert errors.max() < (0.03 if m.format.quantized else 1e-5)  # the inputs of both products are rounded to int8

    for some in (slice(0, 1), slice(139, 142), slice(None, None, -17)):
        assert_same_bits(mix(run, name, up, down, **{key: value[some] for key, value in rows.items()}), result[some])
    with run.threads(3):
        assert_same_bits(mix(run, name, up, down, **rows), result)
