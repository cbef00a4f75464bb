"""RWKV's operators. Their arguments are named and ordered as in flash-linear-attention."""

import math

import numpy as np

from gorgon.ops.states import States
from gorgon.ops.tensors import Tensor, check_rank, floats, output_of
from gorgon.tir_kernels.ops.rules import Rule
from gorgon.tir_kernels.ops.rwkv_rules import Wkv6, Wkv7

_RULE_NAMES = {"r": "receptance", "w": "decay", "k": "key"}


def rwkv6_update(
    state: Tensor,
    r: Tensor,
    k: Tensor,
    v: Tensor,
    w: Tensor,
    u: Tensor,
    state_batch_indices: Tensor | None = None,
    pad_slot_id: int = -1,
    *,
    out: Tensor | None = None,
    disable_state_update: bool = False,
    intermediate_states_buffer: Tensor | None = None,
    intermediate_state_indices: Tensor | None = None,
    parents: Tensor | None = None,
    threads: int | None = None,
) -> Tensor:
    """RWKV-6's step: returns r (S + outer(u k, v)), shaped as v, and sets S = diag(exp(w)) S + outer(k, v)."""
    state = _checked_state(state)
    _, heads, d_state, width = state.shape
    trail = (intermediate_states_buffer, intermediate_state_indices)
    states = States(
        "state", "state_batch_indices", state, state_batch_indices, pad_slot_id, disable_state_update, *trail, parents
    )
    weights = {"bonus": floats("u", u, (heads, d_state))}
    rule = Wkv6(heads, width, d_state, raw_decay=False)
    return _update(rule, states, {"r": r, "k": k, "w": w}, v, weights, out, threads)


def rwkv7_update(
    state: Tensor,
    r: Tensor,
    w: Tensor,
    k: Tensor,
    v: Tensor,
    a: Tensor,
    b: Tensor,
    state_batch_indices: Tensor | None = None,
    pad_slot_id: int = -1,
    *,
    out: Tensor | None = None,
    disable_state_update: bool = False,
    intermediate_states_buffer: Tensor | None = None,
    intermediate_state_indices: Tensor | None = None,
    parents: Tensor | None = None,
    threads: int | None = None,
) -> Tensor:
    """RWKV-7's step: S = diag(exp(w)) S + outer(b, a S) + outer(k, v). Returns r S, shaped as v."""
    state = _checked_state(state)
    _, heads, d_state, width = state.shape
    trail = (intermediate_states_buffer, intermediate_state_indices)
    states = States(
        "state", "state_batch_indices", state, state_batch_indices, pad_slot_id, disable_state_update, *trail, parents
    )
    return _update(Wkv7(heads, width, d_state), states, {"r": r, "w": w, "k": k, "a": a, "b": b}, v, {}, out, threads)


def _checked_state(state: Tensor) -> np.ndarray:
    array = floats("state", state)
    check_rank("state", array, "slots, heads, key_dim, value_dim")
    return array


def _update(
    rule: Rule,
    states: States,
    by_key: dict[str, Tensor],
    v: Tensor,
    weights: dict[str, np.ndarray],
    out: Tensor | None,
    threads: int | None,
) -> Tensor:
    """`by_key` has the arguments that are shaped as k."""
    given = floats("v", v)
    check_rank("v", given, "batch, heads, value_dim", "batch, tokens, heads, value_dim")
    rows = given.shape[:-2]
    values = {"value": floats("v", given, (*rows, rule.heads, rule.width)), **weights}
    for name, tensor in by_key.items():
        values[_RULE_NAMES.get(name, name)] = floats(name, tensor, (*rows, rule.heads, rule.d_state))
    out, result = output_of(out, v, given)
    y = states.update(rule, np.matrix_transpose, rows[0], math.prod(rows[1:]), values, threads)
    result[...] = y.reshape(result.shape)
    return out
