"""Straightforward Triton kernels for state updates: a program holds some columns of one head's state."""

import triton
import triton.language as tl


def quick_bench(call, quantiles):
    return triton.testing.do_bench(call, warmup=2, rep=8, quantiles=quantiles)


@triton.autotune(
    [triton.Config({"COLUMNS": columns}, num_warps=warps) for columns, warps in ((4, 1), (8, 2), (16, 4), (32, 4))],
    key=["batch", "tokens", "TRAIL"],
    restore_value=["states"],
    do_bench=quick_bench,
)
@triton.jit(do_not_specialize=["batch", "tokens"])
def update(
    states,
    trail,
    x,
    dt,
    B,
    C,
    z,
    A,
    D,
    dt_bias,
    y,
    batch,
    tokens,
    HEADS: tl.constexpr,
    WIDTH: tl.constexpr,
    DEPTH: tl.constexpr,
    TRAIL: tl.constexpr,
    COLUMNS: tl.constexpr,
):
    """Mamba-2. With TRAIL it keeps the state after each token, for a rollback, and leaves `states` alone."""
    head, sequence = tl.program_id(1), tl.program_id(2).to(tl.int64)
    columns = head * WIDTH + tl.program_id(0) * COLUMNS + tl.arange(0, COLUMNS)
    levels = tl.arange(0, DEPTH)
    cells = columns[:, None] * DEPTH + levels[None, :]
    state = tl.load(states + sequence * HEADS * WIDTH * DEPTH + cells)
    rate, skip, bias = tl.load(A + head), tl.load(D + head), tl.load(dt_bias + head)
    for token in range(tokens):
        row = sequence * tokens + token
        step = tl.log(1 + tl.exp(tl.load(dt + row * HEADS + head) + bias))
        value, gate = tl.load(x + row * HEADS * WIDTH + columns), tl.load(z + row * HEADS * WIDTH + columns)
        key, query = tl.load(B + row * DEPTH + levels), tl.load(C + row * DEPTH + levels)
        state = state * tl.exp(step * rate) + (value * step)[:, None] * key[None, :]
        if TRAIL:
            tl.store(trail + row * HEADS * WIDTH * DEPTH + cells, state)
        result = tl.sum(state * query[None, :], axis=1) + value * skip
        tl.store(y + row * HEADS * WIDTH + columns, result * gate * tl.sigmoid(gate))
    if not TRAIL:
        tl.store(states + sequence * HEADS * WIDTH * DEPTH + cells, state)


@triton.autotune(
    [triton.Config({"COLUMNS": columns}, num_warps=warps) for columns, warps in ((4, 1), (8, 1), (16, 4), (32, 4))],
    key=["batch", "tokens", "TRAIL"],
    restore_value=["states"],
    do_bench=quick_bench,
)
@triton.jit(do_not_specialize=["batch", "tokens"])
def delta_update(
    states,
    trail,
    query,
    key,
    value,
    decay,
    beta,
    A,
    dt_bias,
    y,
    batch,
    tokens,
    HEADS: tl.constexpr,
    KEY_HEADS: tl.constexpr,
    WIDTH: tl.constexpr,
    DEPTH: tl.constexpr,
    TRAIL: tl.constexpr,
    COLUMNS: tl.constexpr,
):
    """The gated delta rule in the same way, with its gates and its norms fused in."""
    head, sequence = tl.program_id(1), tl.program_id(2).to(tl.int64)
    columns = head * WIDTH + tl.program_id(0) * COLUMNS + tl.arange(0, COLUMNS)
    levels = tl.arange(0, DEPTH)
    cells = columns[:, None] * DEPTH + levels[None, :]
    state = tl.load(states + sequence * HEADS * WIDTH * DEPTH + cells)
    rate, bias = tl.load(A + head), tl.load(dt_bias + head)
    for token in range(tokens):
        row = sequence * tokens + token
        place = (row * KEY_HEADS + head // (HEADS // KEY_HEADS)) * DEPTH + levels
        k, q, v = tl.load(key + place), tl.load(query + place), tl.load(value + row * HEADS * WIDTH + columns)
        k *= tl.rsqrt(tl.sum(k * k) + 1e-6)
        q *= tl.rsqrt(tl.sum(q * q) + 1e-6) * DEPTH**-0.5
        state *= tl.exp(rate * tl.log(1 + tl.exp(tl.load(decay + row * HEADS + head) + bias)))
        error = (v - tl.sum(state * k[None, :], axis=1)) * tl.sigmoid(tl.load(beta + row * HEADS + head))
        state += error[:, None] * k[None, :]
        if TRAIL:
            tl.store(trail + row * HEADS * WIDTH * DEPTH + cells, state)
        tl.store(y + row * HEADS * WIDTH + columns, tl.sum(state * q[None, :], axis=1))
    if not TRAIL:
        tl.store(states + sequence * HEADS * WIDTH * DEPTH + cells, state)
