"""The first launch of the chunked scan: all that does not depend on the state, for every chunk at once.

With D[i, j] the decay from after token j to after token i, a head's tokens write T @ R, where R has their values:

    Mamba-2:         T = diag(step)
    the delta rule:  T = inverse(I + below the diagonal of diag(beta) @ (D * (K @ K'))) @ diag(beta)

The mixing matrix (D * (Q @ K')) @ T gives their share of the outputs, and the writing matrix diag(D[last]) @ T their
share of the state. Decays are running products, which lose no digits as differences of summed logarithms would.
"""

import operator

from tvm import tirx

from gorgon.tir_kernels.cuda.chunk_layout import (
    CHUNK,
    SHORT_CHAIN,
    Chain,
    ChunkWorkspace,
    Factor,
    HeadPart,
    KeyPart,
    each_long_chain,
    slot_count,
)
from gorgon.tir_kernels.cuda.split_products import QUAD, STEP, TILE, Scale, SplitMatrix, Sums
from gorgon.tir_kernels.dsl.arrays import Array
from gorgon.tir_kernels.dsl.expressions import Expr, bits, equal, select
from gorgon.tir_kernels.dsl.maths import fma
from gorgon.tir_kernels.gpu.builder import GpuBuilder
from gorgon.tir_kernels.gpu.launches import Grid
from gorgon.tir_kernels.gpu.limits import WARP
from gorgon.tir_kernels.gpu.linear_recurrence import (
    Head,
    ScanOperands,
    gate_inputs,
    inverse_length,
    is_normalized,
    key_heads,
    query_scale,
)
from gorgon.tir_kernels.gpu.vectors import VECTOR, pack_vector, unpack_vector
from gorgon.tir_kernels.ops.rules import DeltaRule

_THREADS = CHUNK * QUAD
_WARPS = _THREADS // WARP
_RESIDENT_BLOCKS = 3
_MOST_HEADS = 8  # of a block; blocks that share a key each repeat its products
_SQUARE = (CHUNK, CHUNK + VECTOR)  # a matrix of tokens by tokens, whose rows' banks differ


def prepare_chunks(k: GpuBuilder, operands: ScanOperands, workspace: ChunkWorkspace) -> None:
    """A block takes some heads that share a key, a chunk at a time."""
    rule = operands.rule
    sharing = rule.heads // key_heads(rule)
    heads = max(count for count in range(1, _MOST_HEADS + 1) if sharing % count == 0)
    blocks = rule.heads // heads
    turns = max(_RESIDENT_BLOCKS * k.limits.multiprocessors // blocks, 1)  # the chunks that are prepared at once

    def grid(rows: int) -> Grid | None:
        return Grid(blocks, min(turns, slot_count(rows))) if rows > SHORT_CHAIN else None

    with k.launch(["rows"], grid, _THREADS, starts_early=True, resident_blocks=_RESIDENT_BLOCKS):
        first_head = k.let(k.block_x * heads)
        key_head = k.let(tirx.truncdiv(first_head, sharing))
        warps = min(heads, _WARPS)
        gates = k.shared("float32", warps, 2, CHUNK).view(k.warp)
        system = k.shared("float32", warps, *_SQUARE).view(k.warp) if isinstance(rule, DeltaRule) else None
        part = HeadPart(k, k.shared("int32", warps, HeadPart.size(rule)).view(k.warp))
        with each_long_chain(k, operands.sequences) as (_, chain):
            own = chain.first_slot + (k.block_y - chain.first_slot) % turns
            with k.loop(own, chain.first_slot + chain.chunks, turns) as slot:
                chunk = _Chunk(k, operands, chain, slot, key_head)
                with k.when(equal(first_head, key_head * sharing)):
                    _copy(k, workspace.key_parts.view(slot, key_head), chunk.part.words, k.thread, _THREADS)
                with k.loop(first_head + k.warp, first_head + heads, _WARPS) as head:
                    chunk.write_head(head, part, gates, system)
                    k.warp_barrier()
                    _copy(k, workspace.head_parts.view(slot, head), part.words, k.lane, WARP)
                k.barrier()


def _copy(k: GpuBuilder, target: Array, source: Array, thread: Expr, threads: int) -> None:
    """Parts are put together in shared memory, so that whole lines reach global memory."""
    with k.loop(thread * VECTOR, source.extent(), threads * VECTOR) as start:
        target[start] = source.load(start, VECTOR)


class _Chunk:
    """Making one splits the chunk's keys and queries into shared memory, and takes their products.

    Tokens past the chain's end repeat its last, with a gain of zero and a decay of one.
    """

    def __init__(self, k: GpuBuilder, operands: ScanOperands, chain: Chain, slot: Expr, key_head: Expr) -> None:
        rule = operands.rule
        self._k = k
        self._operands = operands
        done = k.let((slot - chain.first_slot) * CHUNK)
        self._first_row = k.let(chain.first_row + done)
        self._size = k.let(chain.length - done)  # or more than a chunk
        self.part = KeyPart(k, rule, k.shared("int32", KeyPart.size(rule)))
        keys = self._load("key", key_head)
        queries = self._load("query", key_head)
        self._key_factors = self._split(keys, self.part.keys, 1.0)
        self._query_factors = self._split(queries, self.part.queries, query_scale(rule))
        k.barrier()
        self._query_products = self._products(self.part.queries, self._query_factors)
        if isinstance(rule, DeltaRule):
            self._key_products = self._products(self.part.keys, self._key_factors)
        k.barrier()

    def _row(self, token: Expr) -> Expr:
        return self._k.let(self._first_row + tirx.min(token, self._size - 1))

    def _load(self, name: str, key_head: Expr) -> list[list[Expr]]:
        """A quad takes each token, and its lanes take the vectors in turn."""
        k = self._k
        d_state = self._operands.rule.d_state
        start = key_head * d_state + (k.thread & (QUAD - 1)) * VECTOR
        source = self._operands.row(name, self._row(tirx.truncdiv(k.thread, QUAD)), start, d_state)
        return [unpack_vector(k, source.load(start, VECTOR)) for start in range(0, d_state, QUAD * VECTOR)]

    def _split(self, runs: list[list[Expr]], matrix: SplitMatrix, scale: float) -> Array:
        """Stores what `_load` gave. Returns the factors that turn the matrix's rows into those of the rule."""
        k = self._k
        rule = self._operands.rule
        token = k.let(tirx.truncdiv(k.thread, QUAD))
        own = k.let((k.thread & (QUAD - 1)) * VECTOR)
        values = [value for run in runs for value in run]
        row_scale = Scale.of(k, values, QUAD)
        for index, run in enumerate(runs):
            matrix.store(token, own + index * QUAD * VECTOR, [value * row_scale.factor for value in run])
        factor = row_scale.inverse * scale
        if is_normalized(rule):
            squares = tirx.const(0.0, "float32")
            for value in values:
                squares = k.let(fma(value, value, squares))
            factor = factor * inverse_length(k, k.warp_reduce(squares, operator.add, QUAD))
        factors = k.shared("float32", CHUNK)
        with k.when(own < 1):
            factors[token] = factor
        return factors

    def _products(self, matrix: SplitMatrix, factors: Array) -> Array:
        """Returns each of the matrix's rows times each key. A warp takes a quarter."""
        k = self._k
        row_tile = k.let((k.warp & 1) * 2)
        key_tile = k.let(k.warp & 2)
        sums = Sums(k, tiles=2)
        for step in range(self._operands.rule.d_state // STEP):
            sums.add(matrix.left(row_tile, step), [self.part.keys.rows(key_tile + index, step) for index in range(2)])
        products = k.shared("float32", *_SQUARE)
        for index, tile in enumerate(sums.tiles()):
            for element, value in enumerate(tile):
                row = k.let((row_tile + element // 2) * TILE + tirx.truncdiv(k.lane, QUAD))
                key = k.let((key_tile + index) * TILE + (k.lane & (QUAD - 1)) * 2 + element % 2)
                products[row, key] = value * factors[row] * self._key_factors[key]
        return products

    def write_head(self, index: Expr, part: HeadPart, gates: Array, system: Array | None) -> None:
        """One warp writes a head's part, and lane i its matrices' rows i. The arrays are that warp's own."""
        k = self._k
        token = k.lane
        is_real = k.let(token < self._size)
        row = self._row(token)
        inputs = {name: self._operands.row(name, row, index, 1) for name in gate_inputs(self._operands.rule)}
        own = Head(k, self._operands, index).gates(inputs)
        gain = k.let(select(is_real, own.gain, 0.0))
        k.warp_barrier()  # all lanes are done with the last head
        gates[0, token] = select(is_real, own.decay, 1.0)
        gates[1, token] = gain
        k.warp_barrier()

        decays: list[Expr] = []  # D[token]
        since = until = tirx.const(1.0, "float32")  # the decay up to this token, and from it to the chunk's end
        for other, decay in reversed(list(enumerate(_load_row(k, gates.view(0))))):
            is_later = k.let(token < other)
            decays.insert(0, k.let(select(is_later, 0.0, since)))
            since = k.let(select(is_later, since, since * decay))
            until = k.let(select(is_later, until * decay, until))
        mixing = _times(k, decays, _load_row(k, self._query_products.view(token)))
        key_factor = k.let(self._key_factors[token])
        kept = k.let(until * key_factor)
        factors = {Factor.DECAY: since, Factor.QUERY: since * self._query_factors[token]}
        if system is None:
            factors[Factor.WRITING] = kept * gain
        else:
            overlaps = _times(k, decays, _load_row(k, self._key_products.view(token)))
            for start in range(0, CHUNK, VECTOR):
                system[token, start] = pack_vector([each * -gain for each in overlaps[start : start + VECTOR]])
            k.warp_barrier()
            writing = [k.let(select(equal(token, other), 1.0, 0.0)) for other in range(CHUNK)]
            _substitute(k, system, [mixing, writing])
            factors[Factor.WRITING] = kept * _store_row(k, part.writing, writing, gates.view(1))
            factors[Factor.RECALL] = -since * key_factor
        factors[Factor.MIXING] = _store_row(k, part.mixing, mixing, gates.view(1))
        for name, factor in factors.items():
            part.factors[name, token] = bits(factor, "int32")


def _load_row(k: GpuBuilder, row: Array, size: int = CHUNK) -> list[Expr]:
    vectors = [unpack_vector(k, row.load(start, VECTOR)) for start in range(0, size, VECTOR)]
    return [value for vector in vectors for value in vector][:size]


def _times(k: GpuBuilder, left: list[Expr], right: list[Expr]) -> list[Expr]:
    return [k.let(a * b) for a, b in zip(left, right, strict=True)]


def _substitute(k: GpuBuilder, system: Array, rows: list[list[Expr]]) -> None:
    """Replaces each row with row @ inverse(I - below the diagonal of `system`), by back substitution."""
    for solved in reversed(range(1, CHUNK)):
        coefficients = _load_row(k, system.view(solved), solved)
        for row in rows:
            row[solved] = k.let(row[solved])
            for other, coefficient in enumerate(coefficients):
                row[other] = fma(row[solved], coefficient, row[other])


def _store_row(k: GpuBuilder, matrix: SplitMatrix, row: list[Expr], gains: Array) -> Expr:
    """Stores this lane's row, with each column times its token's gain. Returns the inverse of its scale."""
    values = _times(k, row, _load_row(k, gains))
    scale = Scale.of(k, values, lanes=1)
    for start in range(0, CHUNK, 2 * VECTOR):
        matrix.store(k.lane, start, [value * scale.factor for value in values[start : start + 2 * VECTOR]])
    return scale.inverse
