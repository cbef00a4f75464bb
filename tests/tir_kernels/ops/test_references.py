"""The references themselves, against torch, transformers and recurrences that were written apart from them."""

import numpy as np
import pytest
import torch
import transformers
from torch.nn import functional
from transformers.activations import ACT2FN
from transformers.models.llama.modeling_llama import apply_rotary_pos_emb
from transformers.models.nemotron_h.modeling_nemotron_h import NemotronHTopkRouter

from gorgon.formats.kv import KV_FORMATS
from gorgon.formats.state import Capacity, Place
from gorgon.formats.weights import PANEL, WEIGHT_FORMATS
from gorgon.formats.weights.base import interleave, pad
from gorgon.tir_kernels.ops.attention import CacheShape, GateHeads, PagedAttention, RopeAndStore
from gorgon.tir_kernels.ops.experts import ExpertMatmul, TopKGating
from gorgon.tir_kernels.ops.linear import Matmul
from gorgon.tir_kernels.ops.maths import softmax
from gorgon.tir_kernels.ops.norms import GroupNorm, Norm
from gorgon.tir_kernels.ops.recurrent import PlanWalks, StateUpdate
from gorgon.tir_kernels.ops.rope import RopeTable
from gorgon.tir_kernels.ops.rows import ColumnSlice, Rescale
from gorgon.tir_kernels.ops.rules import CausalConvolution, DeltaRule, SelectiveUpdate
from gorgon.tir_kernels.ops.sampler import gumbel_noise, log_weights
from gorgon.tir_kernels.ops.sampling import Accept
from tests.support import recurrences
from tests.support.numerics import assert_close, normal
from tests.tir_kernels.inputs import FILTERS, GATES, rule_inputs, rule_weights, set_filters
from tests.tir_kernels.steps import Entry, lay_out, lineage, neutral_step, random_tree

SIZE = 301
CAPACITY = Capacity(sequences=2, rows=100, context=256, vocabulary=SIZE)
F32 = WEIGHT_FORMATS["f32"]
FUNCTIONS = {"silu": torch.nn.SiLU(), "gelu": torch.nn.GELU(), "gelu_tanh": torch.nn.GELU("tanh")}
FUNCTIONS |= {name: ACT2FN[name] for name in ("quick_gelu", "relu2", "sigmoid", "tanh")}
GATED = {"swiglu": "silu", "geglu": "gelu", "geglu_tanh": "gelu_tanh"}


@pytest.fixture
def step():
    return neutral_step(CAPACITY)


def double(array):
    return torch.tensor(array).double()


def parents_of_rows(entry):
    """Returns the parent of each of an entry's rows, in its chain and in its tree alike."""
    return [*range(-1, entry.chain - 1), *(entry.chain - 1 + parent for parent in entry.parents[1:])]


@pytest.mark.parametrize("activation", [*FUNCTIONS, *GATED])
def test_matmul(rng, activation):
    x = normal(rng, 5, 13)
    gate, up = normal(rng, 2, 21, 13)
    gate_bias, up_bias = normal(rng, 2, 21)
    sums = functional.linear(double(x), double(gate), double(gate_bias))
    if activation in GATED:
        expected = FUNCTIONS[GATED[activation]](sums) * functional.linear(double(x), double(up), double(up_bias))
        op = Matmul(F32, 42, 13, bias=True, activation=activation)
        result = op.reference(x, F32.encode(interleave(gate, up)), interleave(gate_bias, up_bias))
    else:
        expected = FUNCTIONS[activation](sums)
        op = Matmul(F32, 21, 13, bias=True, activation=activation)
        result = op.reference(x, F32.encode(gate), pad(gate_bias, PANEL))
    assert_close(result["result"], expected, 1e-12)


def test_norms_and_the_soft_cap(rng):
    x, addend, gates = normal(rng, 3, 5, 12)
    weight, bias = normal(rng, 2, 12)
    total = double(x) + double(addend) / 2

    rms = Norm("rms", 12, 0.1, addend_scale=0.5).reference(x, weight, addend)
    assert_close(rms["total"], total, 1e-12)
    assert_close(rms["result"], functional.rms_norm(total, [12], double(weight), 0.1), 1e-12)
    layer = Norm("layer", 12, 0.1).reference(x, weight, bias=bias)
    assert_close(layer["result"], functional.layer_norm(double(x), [12], double(weight), double(bias), 0.1), 1e-12)

    grouped = GroupNorm(3, 4, 0.1, shared_weight=False, gate=ColumnSlice(0, 12)).reference(x, weight, gates)
    normed = functional.rms_norm(double(x).view(5, 3, 4), [4], eps=0.1).flatten(1)
    assert_close(grouped["result"], normed * double(weight) * functional.silu(double(gates)), 1e-12)
    assert_close(Rescale(12, 8.0, cap=3.0).reference(x)["result"], 3 * torch.tanh(double(x) * 8 / 3), 1e-12)


@pytest.mark.parametrize("op", GATES, ids=lambda op: op.label)
def test_gating(rng, op):
    logits = normal(rng, 19, op.experts + op.spare_columns) * 3 + normal(rng, 19, 1) * 100
    scores = double(logits[:, : op.experts])
    shares, best = scores.softmax(-1).topk(op.top_k)
    result = op.reference(logits)
    assert (result["chosen"] == best.numpy()).all()
    assert_close(result["weights"], shares / shares.sum(-1, keepdim=True) if op.renormalize else shares)
    if op.renormalize:
        assert_close(result["weights"], scores.topk(op.top_k).values.softmax(-1))


def test_sigmoid_gating_in_groups(rng):
    sizes = {"hidden_size": 15, "n_routed_experts": 15, "num_experts_per_tok": 4, "n_group": 5, "topk_group": 2}
    router = NemotronHTopkRouter(transformers.NemotronHConfig(**sizes, routed_scaling_factor=2.5))
    logits = normal(rng, 40, 15)
    bias = normal(rng, 15) * 0.3
    router.load_state_dict({"weight": torch.eye(15), "e_score_correction_bias": torch.tensor(bias)})
    _, weights, chosen = router.requires_grad_(False)(torch.tensor(logits))

    op = TopKGating(15, 4, True, scale=2.5, sigmoid=True, has_selection_bias=True, groups=5, top_groups=2)
    result = op.reference(logits, bias)
    by_expert = torch.zeros(40, 15).scatter(1, chosen, weights).numpy()
    assert_close(result["weights"], np.take_along_axis(by_expert, result["chosen"], axis=1))


def test_experts(rng):
    gates, ups = normal(rng, 2, 4, 9, 13)
    downs = normal(rng, 4, 13, 9)
    x, shared = normal(rng, 2, 6, 13)
    logits = normal(rng, 6, 5)
    weights, chosen = double(logits[:, :4]).softmax(-1).topk(2)

    gate, up = (torch.einsum("rkoi,ri->rko", double(each)[chosen], double(x)) for each in (gates, ups))
    routed = torch.einsum("rk,rkoi,rki->ro", weights, double(downs)[chosen], functional.silu(gate) * up)
    expected = routed + double(shared) * double(logits[:, -1:]).sigmoid()

    gate_up = np.stack([F32.encode(interleave(*pair)) for pair in zip(gates, ups, strict=True)])
    down = np.stack([F32.encode(matrix) for matrix in downs])
    op = ExpertMatmul(F32, 4, 2, 13, 9, "swiglu", has_shared=True, gates_shared=True)
    result = op.reference(x, chosen.numpy(), weights.numpy(), gate_up, down, shared=shared, logits=logits)
    assert_close(result["result"], expected, 1e-10)


@pytest.mark.parametrize("window", [0, 5])
def test_an_attention_layer_over_a_tree(step, rng, window):
    """Qwen 3.5's layer has all the options: normed heads, a partial rotation and gates."""
    size = 12
    pairs = 4
    cache = CacheShape(1, 4, 2, size, KV_FORMATS["f32"], window)
    entry = Entry(1, 0, 60, random_tree(rng, 20))
    rows = lay_out(step, [entry])
    step.page_table[1, :2] = (2, 0)
    projected = normal(rng, rows, cache.projection_width(gated=True))
    query_norm, key_norm = normal(rng, 2, size)
    frequencies = np.float32([1, 0.5, 0.125, 2**-6])

    pages = np.full((3, *cache.pages().shape[1:]), np.nan, np.float32)
    cos_sin = RopeTable(pairs, magnitude=1.25).reference(step, frequencies)["cos_sin"]
    store = RopeAndStore(cache, pairs, scale=0.3, norm_epsilon=0.1, gated=True)
    queries = store.reference(step, 0, projected, pages, cos_sin, query_norm, key_norm)["queries"]
    attended = PagedAttention(cache).reference(step, 0, queries, pages)["result"]
    result = GateHeads(cache).reference(attended, projected)["result"]

    parents = parents_of_rows(entry)
    paths = [[0, *lineage(parents, row)] for row in range(rows)]
    mask = torch.zeros(rows, rows, dtype=torch.bool)
    for row, path in enumerate(paths):
        mask[row, path[-window:]] = True
    angles = torch.outer(double([len(path) - 1 for path in paths]), double(frequencies)).repeat(1, 2)

    front, k, v = double(projected).split([2 * cache.query_width, cache.kv_width, cache.kv_width], dim=1)
    q, gates = front.view(rows, cache.heads, 2 * size).chunk(2, dim=2)
    q = functional.rms_norm(q, [size], double(query_norm), 0.1)
    k = functional.rms_norm(k.view(rows, -1, size), [size], double(key_norm), 0.1)
    turned = apply_rotary_pos_emb(q[..., : 2 * pairs], k[..., : 2 * pairs], 1.25 * angles.cos(), 1.25 * angles.sin())
    q[..., : 2 * pairs], k[..., : 2 * pairs] = turned
    by_head = [each.reshape(rows, -1, size).transpose(0, 1) for each in (q, k, v)]
    expected = functional.scaled_dot_product_attention(*by_head, attn_mask=mask, scale=0.3, enable_gqa=True)
    assert_close(result, (expected.transpose(0, 1) * gates.sigmoid()).flatten(1))


def independent_step(rule, weights, token, state):
    """Adapts `tests.support.recurrences` to a state [heads, d_state, width]."""
    if isinstance(rule, CausalConvolution):
        taps = weights["weight"].reshape(rule.taps, -1).T
        y, new = recurrences.convolution(state[0].T, token["x"], taps, weights["bias"])
        return y, new.T[None]
    if isinstance(rule, DeltaRule):
        q, k = (token[name].reshape(rule.key_heads, -1) for name in ("query", "key"))
        g = weights["A"] * np.logaddexp(0, token["decay"] + weights["dt_bias"])
        beta = 1 / (1 + np.exp(-token["beta"]))
        return recurrences.delta(state, q, k, token["value"].reshape(rule.heads, -1), g, beta)
    by_head = {name: (token | weights)[name].reshape(rule.heads, -1) for name in ("x", "dt", "z", "D", "dt_bias")}
    A = weights["A"][:, None, None] if rule.per_head else weights["A"].reshape(rule.d_state, -1).T
    B, C = (token[name].reshape(rule.groups, -1) for name in "BC")
    y, new = recurrences.selective(state.mT, A=A, B=B, C=C, **by_head, softplus=True)
    return y, new.mT


@pytest.mark.parametrize(
    "rule",
    [
        SelectiveUpdate(1, 24, 6, per_head=False),
        SelectiveUpdate(4, 8, 11, groups=2),
        DeltaRule(4, 6, 22, key_heads=2, scale=22**-0.5),
        CausalConvolution(1, 21, 3, taps=4),
    ],
    ids=lambda rule: rule.label,
)
def test_a_recurrence_over_a_tree(step, rng, rule):
    op = StateUpdate(rule, tuple(ColumnSlice(1, size + 1) for size in rule.inputs.values()))
    entry = Entry(0, 3, 5, random_tree(rng, 20))
    inputs = rule_inputs(rng, op, lay_out(step, [entry]))
    weights = rule_weights(rng, rule)
    states = normal(rng, 1, rule.heads, rule.d_state, rule.width)

    def advance(state, row):
        return independent_step(rule, weights, {name: rows[row, 1:] for name, rows in inputs.items()}, state)

    expected, expected_states = recurrences.over_tree(advance, states[0], parents_of_rows(entry))
    memory = {"states": states, "journal": np.zeros((CAPACITY.rows, rule.update_size), np.float32)}
    result = op.reference(step, **PlanWalks().reference(step), **memory, **inputs, **weights)["result"]
    assert_close(result, expected.reshape(result.shape))
    assert_close(states[0], expected_states[entry.chain - 1])


@pytest.mark.parametrize("filters", [*FILTERS, (0.3, 100, 0.9, 0), (9, 40, 0.5, 0.7), (50, 7, 1, 0)], ids=str)
def test_sampling_follows_transformers_processors(step, rng, filters):
    temperature, top_k, top_p, min_p = filters
    processors = transformers.LogitsProcessorList(
        [
            transformers.RepetitionPenaltyLogitsProcessor(1.3),
            transformers.TemperatureLogitsWarper(float(temperature)),
            transformers.TopKLogitsWarper(top_k or SIZE),
            transformers.TopPLogitsWarper(top_p),
            transformers.MinPLogitsWarper(min_p),
        ]
    )
    set_filters(step, *filters)
    step.repetition_penalty[:] = 1.3
    step.batch_samples[:] = 1
    step.logprob_count[:] = 21
    lay_out(step, [Entry(0, 39)])
    for seed in range(8):
        logits = normal(rng, 1, SIZE) * 2
        history = np.argsort(-logits)[:, rng.integers(30, size=40)]
        step.tokens[0, :40] = history
        step.seed[0] = seed
        expected = processors(torch.tensor(history), double(logits))[0]
        scores = log_weights(step, 0, 0, logits[0])
        assert np.array_equal(np.isfinite(scores), expected.isfinite())
        assert_close(softmax(scores), expected.softmax(0))

        Accept(SIZE).reference(step, logits)
        noise = gumbel_noise(step.seed[0], step.row_place[0, Place.POSITION] + 1, np.arange(SIZE))
        token = step.accepted_tokens[0, 0]
        assert token == np.argmax(expected.numpy() + noise)
        logprobs = double(logits[0]).log_softmax(0)
        assert step.top_tokens[0, 0, :20].tolist() == logprobs.topk(20).indices.tolist()
        assert_close(step.top_logprobs[0, 0, :20], logprobs.topk(20).values)
        assert_close(step.accepted_logprobs[0, 0], logprobs[token])


def test_tokens_that_tie_at_a_threshold_all_stay(step):
    logits = np.float32([3, 2, 2, 2, 1, *[-9] * (SIZE - 5)])
    lay_out(step, [Entry(0, 0)])
    for filters in ({"top_k": 2}, {"top_p": 0.5}, {"min_p": 0.3}):
        set_filters(step, temperature=1, **filters)
        assert np.flatnonzero(np.isfinite(log_weights(step, 0, 0, logits))).tolist() == [0, 1, 2, 3]
