"""The chunkwise-parallel form of Mamba-2 and of the gated delta rule in Triton, for one prompt of whole chunks.

One kernel prepares every chunk at once, and another takes the state through them. Products are in Triton's default
for float32, TF32, which is a third of the work of Gorgon's and far less accurate.
"""

import triton
import triton.language as tl

from benchmarks.gpu.triton_update import quick_bench

CHUNK = tl.constexpr(32)


@triton.jit
def _directions(query, key, rows, key_head, KEY_HEADS: tl.constexpr, DEPTH: tl.constexpr):
    places = (rows[:, None] * KEY_HEADS + key_head) * DEPTH + tl.arange(0, DEPTH)[None, :]
    return tl.load(query + places), tl.load(key + places)


@triton.jit
def prepare(
    query,
    key,
    dt,
    beta,
    A,
    dt_bias,
    factors,
    matrices,
    HEADS: tl.constexpr,
    KEY_HEADS: tl.constexpr,
    DEPTH: tl.constexpr,
    DELTA: tl.constexpr,
):
    """Writes factors [chunk, head, 4, token] and matrices [chunk, head, 2, token, token]."""
    chunk, head = tl.program_id(0), tl.program_id(1)
    tokens = tl.arange(0, CHUNK)
    rows = chunk * CHUNK + tokens
    q, k = _directions(query, key, rows, head // (HEADS // KEY_HEADS), KEY_HEADS, DEPTH)
    step = tl.log(1 + tl.exp(tl.load(dt + rows * HEADS + head) + tl.load(dt_bias + head)))
    logs = step * tl.load(A + head)
    summed, total = tl.cumsum(logs, axis=0), tl.sum(logs)
    decays = tl.where(tokens[:, None] >= tokens[None, :], tl.exp(summed[:, None] - summed[None, :]), 0.0)
    factors += (chunk * HEADS + head) * 4 * CHUNK + tokens
    matrices += (chunk * HEADS + head) * 2 * CHUNK * CHUNK + tokens[:, None] * CHUNK + tokens[None, :]
    if DELTA:
        key_scale = tl.rsqrt(tl.sum(k * k, axis=1) + 1e-6)
        query_scale = tl.rsqrt(tl.sum(q * q, axis=1) + 1e-6) * DEPTH**-0.5
        gain = tl.sigmoid(tl.load(beta + rows * HEADS + head))
        decays *= key_scale[None, :]
        power = tl.dot(k, tl.trans(k)) * decays * (-gain * key_scale)[:, None]
        power = tl.where(tokens[:, None] > tokens[None, :], power, 0.0)
        inverse = tl.where(tokens[:, None] == tokens[None, :], 1.0, power)
        for _ in tl.static_range(4):  # a nilpotent matrix's Neumann series, by doubling
            power = tl.dot(power, power)
            inverse += tl.dot(inverse, power)
        tl.store(matrices, tl.dot(q, tl.trans(k)) * decays * query_scale[:, None])
        tl.store(matrices + CHUNK * CHUNK, inverse * gain[None, :])
        tl.store(factors + CHUNK, tl.exp(summed) * query_scale)
        tl.store(factors + 2 * CHUNK, tl.exp(total - summed) * key_scale)
        tl.store(factors + 3 * CHUNK, tl.exp(summed) * key_scale)
    else:
        tl.store(matrices, tl.dot(q, tl.trans(k)) * decays * step[None, :])
        tl.store(factors + CHUNK, tl.exp(summed))
        tl.store(factors + 2 * CHUNK, tl.exp(total - summed) * step)
    tl.store(factors, tl.exp(summed))


@triton.autotune(
    [triton.Config({"COLUMNS": columns}, num_warps=4, num_stages=3) for columns in (16, 32, 64)],
    key=["DELTA"],
    restore_value=["states"],
    do_bench=quick_bench,
)
@triton.jit
def scan(
    states,
    query,
    key,
    value,
    z,
    D,
    factors,
    matrices,
    y,
    chunks,
    HEADS: tl.constexpr,
    KEY_HEADS: tl.constexpr,
    WIDTH: tl.constexpr,
    DEPTH: tl.constexpr,
    DELTA: tl.constexpr,
    COLUMNS: tl.constexpr,
):
    head = tl.program_id(1)
    columns = head * WIDTH + tl.program_id(0) * COLUMNS + tl.arange(0, COLUMNS)
    tokens = tl.arange(0, CHUNK)
    cells = columns[:, None] * DEPTH + tl.arange(0, DEPTH)[None, :]
    state = tl.load(states + cells)
    for chunk in range(chunks):
        rows = chunk * CHUNK + tokens
        places = rows[None, :] * HEADS * WIDTH + columns[:, None]
        own = factors + (chunk * HEADS + head) * 4 * CHUNK
        matrix = matrices + (chunk * HEADS + head) * 2 * CHUNK * CHUNK + tokens[None, :] * CHUNK + tokens[:, None]
        q, k = _directions(query, key, rows, head // (HEADS // KEY_HEADS), KEY_HEADS, DEPTH)
        written = tl.load(value + places)
        if DELTA:
            written -= tl.dot(state, tl.trans(k)) * tl.load(own + 3 * CHUNK + tokens)[None, :]
            written = tl.dot(written, tl.load(matrix + CHUNK * CHUNK))
        result = tl.dot(state, tl.trans(q)) * tl.load(own + CHUNK + tokens)[None, :] + tl.dot(written, tl.load(matrix))
        if not DELTA:
            gate = tl.load(z + places)
            result = (result + written * tl.load(D + head)) * gate * tl.sigmoid(gate)
        tl.store(y + places, result)
        state = state * tl.load(own + CHUNK - 1) + tl.dot(written * tl.load(own + 2 * CHUNK + tokens)[None, :], k)
    tl.store(states + cells, state)
