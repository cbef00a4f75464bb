"""The recurrences in float64 numpy, one token of one sequence at a time. Each returns the output and the new state."""

import numpy as np


def silu(x):
    return x / (1 + np.exp(-x))


def selective(state, x, dt, A, B, C, D=0.0, z=None, dt_bias=0.0, softplus=False):
    step = np.logaddexp(0, dt + dt_bias) if softplus else dt + dt_bias
    B, C = (np.repeat(each, len(x) // len(each), axis=0) for each in (B, C))
    state = state * np.exp(A * step[..., None]) + np.einsum("hp,hn->hpn", step * x, B)
    y = np.einsum("hpn,hn->hp", state, C) + D * x
    return y if z is None else y * silu(z), state


def convolution(state, x, weight, bias):
    window = np.concatenate([state, x[:, None]], axis=1)
    return silu((window[:, -weight.shape[1] :] * weight).sum(1) + bias), window[:, 1:]


def delta(state, q, k, v, g, beta):
    q, k = (each / np.sqrt((each**2).sum(-1, keepdims=True) + 1e-6) for each in (q, k))
    q, k = (np.repeat(each, len(v) // len(each), axis=0) for each in (q, k))
    state = state * np.exp(g)[:, None, None]
    state = state + np.einsum("h,hk,hv->hkv", beta, k, v - np.einsum("hk,hkv->hv", k, state))
    return np.einsum("hk,hkv->hv", q, state) / np.sqrt(q.shape[-1]), state


def rwkv6(state, r, k, v, w, u):
    written = np.einsum("hk,hv->hkv", k, v)
    return np.einsum("hk,hkv->hv", r, state + u[..., None] * written), state * np.exp(w)[..., None] + written


def rwkv7(state, r, w, k, v, a, b):
    transition = np.exp(w)[..., None] * np.eye(w.shape[-1]) + np.einsum("hi,hj->hij", b, a)
    state = transition @ state + np.einsum("hk,hv->hkv", k, v)
    return np.einsum("hk,hkv->hv", r, state), state


def over_tree(step, initial, parents):
    """Every token's output and state. `step(state, token)` is one of the above."""
    outputs, states = [], []
    for token, parent in enumerate(parents):
        y, state = step(states[parent] if parent >= 0 else initial.astype(np.float64), token)
        outputs.append(y)
        states.append(state)
    return np.array(outputs), np.array(states)
