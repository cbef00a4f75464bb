"""The operators against numpy, transformers and themselves."""

import sys
from concurrent.futures import ThreadPoolExecutor

import ml_dtypes
import numpy as np
import pytest
import torch
from transformers.models.qwen3_5.modeling_qwen3_5 import torch_recurrent_gated_delta_rule

from gorgon import GorgonError
from gorgon.ops import causal_conv1d_update, compiled, gated_delta_rule_update, selective_state_update
from gorgon.support.host import runnable_isas
from tests.support import recurrences
from tests.support.numerics import assert_close, assert_same_bits, normal

HEADS, DIM, DEPTH, GROUPS = 4, 32, 37, 2  # two whole squares of state to transpose, and a rest
SLOTS, BATCH = 5, 3


@pytest.fixture
def rng():
    return np.random.default_rng(0)


def mamba2(rng, tokens, batch=BATCH):
    """The arguments after the state, with one dt, A, D and dt_bias per head."""
    rows = (batch, tokens)
    return {
        "x": normal(rng, *rows, HEADS, DIM),
        "dt": normal(rng, *rows, HEADS) * 2,
        "A": -np.exp(normal(rng, HEADS) - 1),
        "B": normal(rng, *rows, GROUPS, DEPTH),
        "C": normal(rng, *rows, GROUPS, DEPTH),
        "D": normal(rng, HEADS),
        "z": normal(rng, *rows, HEADS, DIM),
        "dt_bias": normal(rng, HEADS),
        "dt_softplus": True,
    }


def some_tokens(given, index):
    return {name: value[index] if name in ("x", "dt", "B", "C", "z") else value for name, value in given.items()}


def expected_mamba2(given, sequence, initial, parents):
    def step(state, token):
        own = some_tokens(given, (sequence, token))
        dt, D, bias = (own[name][:, None].astype(np.float64) for name in ("dt", "D", "dt_bias"))
        A = own["A"][:, None, None]
        return recurrences.selective(state, own["x"], dt, A, own["B"], own["C"], D, own["z"], bias, softplus=True)

    return recurrences.over_tree(step, initial, parents)


def chain(tokens):
    return np.arange(tokens) - 1


def random_parents(rng, tokens):
    return np.array([[rng.integers(max(token - 4, -1), token) for token in range(tokens)] for _ in range(BATCH)])


def sparse_slots(rng, *shape):
    """States with a gap after each, which starts them at odd addresses; and all of that memory."""
    memory = normal(rng, SLOTS, int(np.prod(shape)) + 3)
    return memory[:, 1:-2].reshape(SLOTS, *shape), memory


@pytest.mark.parametrize("isa", runnable_isas())
@pytest.mark.parametrize("index_type", [np.int32, np.int64])
def test_trees_with_slots_padding_and_intermediate_states(rng, isa, index_type, monkeypatch):
    monkeypatch.setenv("GORGON_ISA", isa)
    given, parents = mamba2(rng, 11), random_parents(rng, 11)
    state, memory = sparse_slots(rng, HEADS, DIM, DEPTH)
    before, trail = memory.copy(), np.full((4, 12, HEADS, DIM, DEPTH), 7, np.float32)
    initial = [state[4].copy(), np.zeros_like(state[0]), state[1].copy()]
    y = selective_state_update(
        state,
        **given,
        state_batch_indices=np.array([4, -1, 1], index_type),
        intermediate_states_buffer=trail,
        intermediate_state_indices=np.array([2, 0, -1], index_type),
        parents=parents.astype(index_type),
    )
    outputs, states = zip(*(expected_mamba2(given, i, initial[i], parents[i]) for i in range(BATCH)), strict=True)
    assert_close(y, outputs, 1e-4)
    assert_close(state[[4, 1]], [states[0][-1], states[2][-1]])
    assert_close(trail[2, :11], states[0])
    assert (trail[[0, 1, 3]] == 7).all() and (trail[2, 11] == 7).all()
    assert np.array_equal(memory[[0, 2, 3]], before[[0, 2, 3]])
    assert np.array_equal(memory[:, [0, -2, -1]], before[:, [0, -2, -1]])


@pytest.mark.parametrize(
    "parents",
    [np.arange(255) // 2 - 1, np.full(255, -1), np.maximum(np.arange(255) // 2 * 2 - 2, -1)],
    ids=["binary", "star", "comb"],
)
def test_the_largest_trees_fit_the_stack_of_tiles(rng, parents):
    given, state = mamba2(rng, 255, batch=1), normal(rng, 1, HEADS, DIM, DEPTH)
    state.flags.writeable = False
    y = selective_state_update(state, **given, parents=parents, disable_state_update=True)
    assert_close(y[0], expected_mamba2(given, 0, state[0], parents)[0], 1e-4)


def test_tokens_batches_and_threads_do_not_change_the_bits(rng):
    given, whole = mamba2(rng, 300), normal(rng, BATCH, HEADS, DIM, DEPTH)
    stepped = whole.copy()
    y = selective_state_update(whole, **given, threads=2)
    for token in range(300):
        own = some_tokens(given, (slice(1, 2), token))
        assert_same_bits(selective_state_update(stepped[1:], **own, threads=1), y[1:2, token])
    assert_same_bits(stepped[1], whole[1])


def test_a_frozen_state_is_kept_and_replaying_a_path_commits_it(rng):
    given, state = mamba2(rng, 5), normal(rng, SLOTS, HEADS, DIM, DEPTH)
    before, trail = state.copy(), np.zeros((SLOTS, 5, HEADS, DIM, DEPTH), np.float32)
    slots = {"state_batch_indices": np.array([3, 99, 0]), "pad_slot_id": 99}
    parents = np.array([-1, 0, 0, 2, 1])
    selective_state_update(
        state, **given, **slots, disable_state_update=True, intermediate_states_buffer=trail, parents=parents
    )
    assert_same_bits(state, before)
    selective_state_update(state, **some_tokens(given, (slice(None), [0, 2, 3])), **slots)
    assert_same_bits(state[[3, 0]], trail[[3, 0], 3])


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_torch_tensors_of_16_bits_are_rounded_only_when_stored(rng, dtype):
    given = {name: torch.tensor(value).to(dtype) for name, value in mamba2(rng, 6).items() if name != "dt_softplus"}
    for name in ("dt", "D", "dt_bias"):  # as FlashInfer takes them
        given[name] = given[name][..., None].expand(*given[name].shape, DIM)
    given["A"] = torch.nn.Parameter(given["A"].float())[:, None, None].expand(HEADS, DIM, DEPTH)
    state = torch.tensor(normal(rng, 2 * BATCH, HEADS, DIM, DEPTH)).to(dtype)[1::2]
    state[0, 0, 0, :2] = torch.tensor([torch.nan, torch.inf])
    exact, trail = state.float(), torch.zeros(BATCH, 6, HEADS, DIM, DEPTH)
    expected = selective_state_update(exact, **{name: each.float() for name, each in given.items()}, dt_softplus=True)
    y = selective_state_update(state, **given, dt_softplus=True, intermediate_states_buffer=trail)
    for actual, wanted in ((y, expected.to(dtype)), (state, exact.to(dtype)), (trail[:, -1], exact)):
        torch.testing.assert_close(actual, wanted, rtol=0, atol=0, equal_nan=True)
    assert state.isnan().sum() == 1


@pytest.mark.parametrize("dim", [48, 7])
def test_mamba1_has_a_decay_for_every_element(rng, dim):
    state, A = normal(rng, BATCH, dim, 16), -np.exp(normal(rng, dim, 16))
    x, dt, (B, C) = normal(rng, BATCH, dim), np.abs(normal(rng, BATCH, dim)), normal(rng, 2, BATCH, 16)
    y, new = recurrences.selective(state.astype(np.float64), x, dt, A, B, C)
    out = np.empty((dim, BATCH), np.float32).T
    assert selective_state_update(state, x, dt, A, B, C, out=out) is out
    assert_close(out, y)
    assert_close(state, new)


def test_a_decay_for_every_element_of_several_heads(rng):
    given, state = some_tokens(mamba2(rng, 1), (slice(None), 0)), normal(rng, BATCH, HEADS, DIM, DEPTH)
    given |= {"A": -np.exp(normal(rng, HEADS, DIM, DEPTH)), "D": normal(rng, HEADS, DIM)}
    given["dt"] = np.linspace(-30, 30, BATCH * HEADS * DIM, dtype=np.float32).reshape(BATCH, HEADS, DIM)
    own = {name: value for name, value in some_tokens(given, 2).items() if name not in ("dt_softplus", "dt_bias")}
    y, new = recurrences.selective(state[2].astype(np.float64), **own, dt_bias=given["dt_bias"][:, None], softplus=True)
    assert_close(selective_state_update(state, **given)[2], y, 1e-3)
    assert_close(state[2], new, 1e-4)


@pytest.mark.parametrize("channels_last", [False, True])
def test_convolution_over_trees(rng, channels_last):
    dim, length = (48, 3) if channels_last else (10, 4)
    state = normal(rng, SLOTS, length, dim).swapaxes(1, 2) if channels_last else normal(rng, SLOTS, dim, length)
    x, weight, bias = normal(rng, BATCH, dim, 9), normal(rng, dim, 4), normal(rng, dim)
    before, slots, parents = state.copy(), np.array([2, -1, 4]), random_parents(rng, 9)
    trail = np.zeros((SLOTS, 9, dim, length), ml_dtypes.bfloat16)
    y = causal_conv1d_update(
        x, state, weight, bias, "silu", conv_state_indices=slots, parents=parents, intermediate_states_buffer=trail
    )
    for i, slot in enumerate(slots):
        outputs, states = recurrences.over_tree(
            lambda old, token: recurrences.convolution(old, x[i, :, token], weight, bias),  # noqa: B023
            before[slot] * (slot >= 0),
            parents[i],
        )
        assert_close(y[i].T, outputs)
        if slot >= 0:
            assert np.array_equal(state[slot], states[-1]) and np.array_equal(trail[slot], states.astype(trail.dtype))
    assert np.array_equal(state[[0, 1, 3]], before[[0, 1, 3]])


def test_convolution_matches_torch(rng):
    x, weight, state = torch.tensor(normal(rng, 2, 20, 7)), torch.tensor(normal(rng, 20, 3)), torch.zeros(2, 20, 2)
    expected = torch.nn.functional.conv1d(x, weight[:, None], padding=2, groups=20)[..., :7]
    torch.testing.assert_close(causal_conv1d_update(x[..., :6], state, weight), expected[..., :6])
    torch.testing.assert_close(causal_conv1d_update(x[..., 6], state, weight), expected[..., 6])


def delta_inputs(rng, tokens):
    rows = (BATCH, tokens)
    gates = -np.exp(normal(rng, *rows, HEADS) - 2), rng.random((*rows, HEADS), np.float32)
    return *normal(rng, 2, *rows, GROUPS, DEPTH), normal(rng, *rows, HEADS, DIM), *gates


@pytest.mark.parametrize("keys_last", [False, True])
def test_delta_rule_over_trees(rng, keys_last):
    given, parents = delta_inputs(rng, 12), random_parents(rng, 12)
    state = normal(rng, BATCH, HEADS, DIM, DEPTH).mT if keys_last else normal(rng, BATCH, HEADS, DEPTH, DIM)
    before = state.copy()
    y = gated_delta_rule_update(state, *given, use_qk_l2norm=True, parents=parents)
    for i in range(BATCH):
        outputs, states = recurrences.over_tree(
            lambda old, token: recurrences.delta(old, *(each[i, token] for each in given)),  # noqa: B023
            before[i],
            parents[i],
        )
        assert_close(y[i], outputs)
        assert_close(state[i], states[-1])


def test_delta_rule_matches_transformers(rng):
    q, k, v, g, beta = map(torch.tensor, delta_inputs(rng, 20))
    state, k = torch.tensor(normal(rng, BATCH, HEADS, DEPTH, DIM)), k / DEPTH**0.5
    y, new = torch_recurrent_gated_delta_rule(q, k, v, g, beta, initial_state=state.clone(), output_final_state=True)
    torch.testing.assert_close(gated_delta_rule_update(state, q, k, v, g, beta), y)
    torch.testing.assert_close(state, new)


def test_an_empty_batch_changes_nothing(rng):
    state = np.ones((SLOTS, HEADS, DIM, DEPTH), np.float32)
    assert selective_state_update(state, **mamba2(rng, 2, batch=0)).shape == (0, 2, HEADS, DIM)
    assert (state == 1).all()


def test_callers_on_several_threads_share_a_kernel(rng):
    given, states = mamba2(rng, 4), np.stack([normal(rng, BATCH, HEADS, DIM, DEPTH)] * 16)
    with ThreadPoolExecutor(4) as pool:
        outputs = list(pool.map(lambda state: selective_state_update(state, **given, threads=2), states))
    assert (np.array(outputs) == outputs[0]).all() and (states == states[0]).all()


def test_a_compiled_kernel_is_found_again_whatever_the_batch(rng, monkeypatch):
    state = normal(rng, SLOTS, HEADS, DIM, DEPTH)
    selective_state_update(state, **mamba2(rng, 2))
    compiled._load.cache_clear()
    monkeypatch.setenv("GORGON_JIT_POLICY", "READONLY")
    selective_state_update(state, **mamba2(rng, 7, batch=1))
    with pytest.raises(GorgonError, match="READONLY"):
        selective_state_update(state, **{**mamba2(rng, 2), "z": None})


def ones(*shape, dtype=np.float32):
    return np.ones(shape, dtype)


STATE = (SLOTS, HEADS, DIM, DEPTH)
WRONG = {
    "state has shape": {"state": ones(SLOTS, DEPTH)},
    "state has dtype float64": {"state": ones(*STATE, dtype=np.float64)},
    "state is read-only": {"state": np.broadcast_to(ones(1), STATE)},
    "elements of state overlap": {"state": torch.ones(1).expand(STATE)},
    "state is reversed": {"state": ones(*STATE)[::-1]},
    "state has 2 slots": {"state": ones(2, *STATE[1:])},
    "x is a list": {"x": [1.0]},
    "x has shape": {"x": ones(BATCH, 2, HEADS, DIM + 1)},
    "no empty axis": {"x": ones(BATCH, 0, HEADS, DIM)},
    "cannot read x": {"x": torch.ones(2, 2, device="meta")},
    "dt has shape": {"dt": ones(BATCH, 3, HEADS)},
    "A has shape": {"A": ones(HEADS, DIM)},
    "B has 3 groups": {"B": ones(BATCH, 2, 3, DEPTH)},
    "C has shape": {"C": ones(BATCH, 2, 1, DEPTH)},
    "D has dtype int32": {"D": ones(HEADS, dtype=np.int32)},
    "z has shape": {"z": ones(BATCH, HEADS, DIM)},
    "out has shape": {"out": ones(1)},
    "out is read-only": {"out": np.broadcast_to(ones(1), (BATCH, 2, HEADS, DIM))},
    "slot 5 is asked for": {"state_batch_indices": np.array([0, 1, 5])},
    f"slot {sys.maxsize} is asked for": {"state_batch_indices": np.array([0, 1, sys.maxsize])},
    "holds -2": {"state_batch_indices": np.array([0, 1, -2])},
    "write one slot": {"state_batch_indices": np.array([1, 0, 1])},
    "state_batch_indices has dtype": {"state_batch_indices": ones(BATCH)},
    "buffer has shape": {"intermediate_states_buffer": ones(SLOTS, 1, *STATE[1:])},
    "buffer has 1 slots": {"intermediate_states_buffer": ones(1, 2, *STATE[1:])},
    "given alone": {"intermediate_state_indices": np.arange(BATCH)},
    "token 1 the parent 1": {"parents": np.array([-1, 1])},
    "token 0 the parent -2": {"parents": np.array([-2, 0])},
    "threads is 0": {"threads": 0},
}


@pytest.mark.parametrize("cause", WRONG)
def test_wrong_arguments_are_named_and_nothing_is_written(rng, cause):
    arguments = {"state": ones(*STATE), **mamba2(rng, 2), **WRONG[cause]}
    with pytest.raises(GorgonError, match=cause) as raised:
        selective_state_update(**arguments)
    assert "\n" not in str(raised.value) and (arguments["state"] == 1).all()


def test_other_wrong_arguments(rng):
    q, k, v, g, beta = delta_inputs(rng, 1)
    state, both = ones(BATCH, HEADS, DEPTH, DIM), ones(SLOTS, 2, *STATE[1:])
    calls = {
        "give 3 or more": lambda: causal_conv1d_update(ones(1, 8), ones(1, 8, 2), ones(8, 4)),
        "weight has shape": lambda: causal_conv1d_update(ones(1, 8), ones(1, 8, 3), ones(9, 4)),
        "activation is 'relu'": lambda: causal_conv1d_update(ones(1, 8), ones(1, 8, 3), ones(8, 4), activation="relu"),
        "at most 512": lambda: causal_conv1d_update(ones(1, 8), ones(1, 8, 513), ones(8, 4)),
        "k has shape": lambda: gated_delta_rule_update(state, q, k[..., 1:], v, g, beta),
        "beta has shape": lambda: gated_delta_rule_update(state, q, k, v, g, beta[0]),
        "scale is nan": lambda: gated_delta_rule_update(state, q, k, v, g, beta, scale=np.nan),
        "at most 255": lambda: selective_state_update(ones(*STATE), **mamba2(rng, 256), parents=chain(256)),
        "shares memory": lambda: selective_state_update(both[:, 0], **mamba2(rng, 2), intermediate_states_buffer=both),
    }
    for cause, call in calls.items():
        with pytest.raises(GorgonError, match=cause):
            call()
