"""The chunkwise-parallel form of Mamba-2 (Dao and Gu, 2024) and of the gated delta rule (Yang et al., 2024).

It takes the long chains of prompts through the state a chunk of tokens at a time, on tensor cores. With S the state
before the chunk, and the matrices and decays of `chunk_factors`:

    R = V, less diag(decay) @ K @ S for the delta rule
    Y = diag(decay) @ Q @ S + mixing @ R
    S = S * decay[last] + K' @ writing @ R

It is about as accurate as the scan by tokens, but rounds differently.
"""

from collections.abc import Sequence
from dataclasses import dataclass

from tvm import tirx

from gorgon.tir_kernels.cuda.chunk_factors import prepare_chunks
from gorgon.tir_kernels.cuda.chunk_layout import (
    CHUNK,
    SHORT_CHAIN,
    Chain,
    ChunkWorkspace,
    Factor,
    HeadPart,
    KeyPart,
    each_long_chain,
)
from gorgon.tir_kernels.cuda.split_products import QUAD, STEP, TILE, LeftOperand, SplitMatrix, Sums, Tile
from gorgon.tir_kernels.dsl.arrays import Array, Register
from gorgon.tir_kernels.dsl.expressions import Expr, Index, bits, equal
from gorgon.tir_kernels.dsl.maths import fma
from gorgon.tir_kernels.gpu.builder import GpuBuilder
from gorgon.tir_kernels.gpu.launches import Grid
from gorgon.tir_kernels.gpu.limits import WARP
from gorgon.tir_kernels.gpu.linear_recurrence import (
    Head,
    ScanOperands,
    StoredState,
    gate_inputs,
    key_heads,
    linear_record,
)
from gorgon.tir_kernels.gpu.maths import sum_in_order
from gorgon.tir_kernels.gpu.vectors import VECTOR, pack_vector, unpack_vector
from gorgon.tir_kernels.ops.rules import DeltaRule

_LARGEST_D_STATE = 128  # whose tiles fit a warp's registers, and two chunks of whose keys fit any GPU's shared memory
_TOKEN_TILES = CHUNK // TILE
_TILES_AT_ONCE = 4  # of the state, whose products are in flight together
_MOST_DELTA_PARTS = 2  # of d_state; each part's warp repeats the delta rule's correction
_WORD_BYTES = 4


@dataclass(frozen=True)
class _Tiling:
    across: int  # warps of a block that have different columns
    parts: int  # warps that divide d_state, and add up their products in shared memory

    @property
    def span(self) -> int:
        return self.across * STEP

    @property
    def warps(self) -> int:
        return self.across * self.parts


# The first that fits is taken. Chunks are serial, so only dividing d_state gives every tensor core a warp.
_TILINGS = (_Tiling(2, 4), _Tiling(2, 2), _Tiling(2, 1), _Tiling(1, 1))


def scan_long_chains(k: GpuBuilder, operands: ScanOperands) -> int | None:
    """Adds two launches if the shapes fill the tiles. Returns the length of the shortest chain that they take."""
    tilings = [tiling for tiling in _TILINGS if _fits(k, operands, tiling)]
    aligned = all(operands.is_aligned(name) for name in operands.inputs if name not in gate_inputs(operands.rule))
    if not (tilings and aligned and k.capacity.rows > SHORT_CHAIN):
        return None
    workspace = ChunkWorkspace(k, operands.rule)
    prepare_chunks(k, operands, workspace)
    _scan_chunks(k, operands, workspace, tilings[0])
    return SHORT_CHAIN + 1


def _fits(k: GpuBuilder, operands: ScanOperands, tiling: _Tiling) -> bool:
    rule = operands.rule
    if rule.width % tiling.span or rule.d_state % (tiling.parts * STEP) or rule.d_state > _LARGEST_D_STATE:
        return False
    if isinstance(rule, DeltaRule) and tiling.parts > _MOST_DELTA_PARTS:
        return False
    stage = KeyPart.size(rule) + HeadPart.size(rule) + len(_column_inputs(operands)) * CHUNK * (tiling.span + VECTOR)
    exchanges = 0 if tiling.parts == 1 else 2 if isinstance(rule, DeltaRule) else 1
    return (2 * stage + exchanges * tiling.warps * STEP * CHUNK) * _WORD_BYTES <= k.limits.shared_bytes


def _column_inputs(operands: ScanOperands) -> list[str]:
    return [name for name in ("value", "gate") if name in operands.inputs]


def _scan_chunks(k: GpuBuilder, operands: ScanOperands, workspace: ChunkWorkspace, tiling: _Tiling) -> None:
    """A block takes some columns of one head through all the chunks of a chain, and fetches a chunk ahead."""
    rule = operands.rule
    blocks = rule.columns // tiling.span
    turns = max(k.limits.multiprocessors // blocks, 1)  # the chains that are scanned at once

    def grid(rows: int) -> Grid | None:
        return Grid(blocks, min(turns, (rows - 1) // SHORT_CHAIN)) if rows > SHORT_CHAIN else None

    with k.launch(["rows"], grid, tiling.warps * WARP, starts_early=True):
        with each_long_chain(k, operands.sequences) as (entry, chain), k.when(equal(chain.rank % turns, k.block_y)):
            stages = _Stages(k, operands, workspace, chain, tiling.span)
            stages.fetch(0)
            scan = _WarpScan(k, operands, chain, stages, tiling)
            stored = StoredState(k, operands.states, rule, entry)
            with k.when(k.state.batch_start[entry] > 0):
                scan.load(stored)
            with k.loop(chain.chunks) as chunk:
                k.await_copies()
                k.barrier()
                with k.when(chunk + 1 < chain.chunks):
                    stages.fetch(k.let(chunk + 1))
                scan.advance(chunk)
            scan.store(stored)
            k.barrier()


class _Stages:
    """Two chunks in shared memory: the parts that were prepared, and the block's columns of the inputs."""

    def __init__(
        self, k: GpuBuilder, operands: ScanOperands, workspace: ChunkWorkspace, chain: Chain, span: int
    ) -> None:
        rule = operands.rule
        self._k = k
        self._operands = operands
        self._workspace = workspace
        self._chain = chain
        self._span = span
        self.column = k.let(k.block_x * span)
        self.head = k.let(tirx.truncdiv(self.column, rule.width))
        self.key_head = k.let(tirx.truncdiv(self.head, rule.heads // key_heads(rule)))
        self._key_parts = k.shared("int32", 2, KeyPart.size(rule))
        self._head_parts = k.shared("int32", 2, HeadPart.size(rule))
        self._inputs = {name: k.shared("float32", 2, CHUNK, span + VECTOR) for name in _column_inputs(operands)}

    def fetch(self, chunk: Index) -> None:
        """Tokens past the chain's end repeat its last, as they do in the prepared parts."""
        k = self._k
        chain = self._chain
        slot = chain.first_slot + chunk
        self._fetch_part(self._key_parts.view(chunk & 1), self._workspace.key_parts.view(slot, self.key_head))
        self._fetch_part(self._head_parts.view(chunk & 1), self._workspace.head_parts.view(slot, self.head))
        vectors = self._span // VECTOR
        start = k.let(tirx.truncmod(k.thread, vectors) * VECTOR)
        for first in range(0, CHUNK, k.thread_count // vectors):
            token = k.let(tirx.truncdiv(k.thread, vectors) + first)
            row = k.let(chain.first_row + tirx.min(chunk * CHUNK + token, chain.length - 1))
            for name, staged in self._inputs.items():
                source = self._operands.row(name, row, self.column, self._span)
                k.copy_async(staged.view(chunk & 1, token), source, start, VECTOR)
        k.commit_copies()

    def parts(self, chunk: Expr) -> tuple[KeyPart, HeadPart]:
        keys = KeyPart(self._k, self._operands.rule, self._key_parts.view(chunk & 1))
        return keys, HeadPart(self._k, self._head_parts.view(chunk & 1))

    def inputs(self, chunk: Expr) -> dict[str, Array]:
        return {name: staged.view(chunk & 1) for name, staged in self._inputs.items()}

    def _fetch_part(self, target: Array, source: Array) -> None:
        k = self._k
        stride = k.thread_count * VECTOR
        own_target = target.view(k.thread * VECTOR, shape=(1,))
        own_source = source.view(k.thread * VECTOR, shape=(1,))
        for first in range(0, source.extent(), stride):
            with k.when(first + stride <= source.extent() or k.thread * VECTOR + first < source.extent()):
                k.copy_async(own_target, own_source, tirx.const(first), VECTOR)


class _WarpScan:
    """A warp's STEP columns of a state, over its part of d_state.

    All its matrices are transposed, so that those columns are their rows, and each product has the warp's own sums on
    the left. A lane's two rows of a tile stand for two neighbouring columns, which it loads and stores together.
    """

    def __init__(self, k: GpuBuilder, operands: ScanOperands, chain: Chain, stages: _Stages, tiling: _Tiling) -> None:
        self._k = k
        self._operands = operands
        self._chain = chain
        self._stages = stages
        self._tiling = tiling
        self._head = Head(k, operands, stages.head)
        self._across = k.let(tirx.truncmod(k.warp, tiling.across))
        self._part = k.let(tirx.truncdiv(k.warp, tiling.across)) if tiling.parts > 1 else 0
        self._column = k.let(self._across * STEP + tirx.truncdiv(k.lane, QUAD) * 2)  # in the block
        self._pair = k.let((k.lane & (QUAD - 1)) * 2)  # the first of this lane's two places along a tile
        tiles = operands.rule.d_state // TILE // tiling.parts
        self._first_tile = k.let(self._part * tiles)
        self._state = [[k.register(0.0, "float32") for _ in range(4)] for _ in range(tiles)]
        own = _TOKEN_TILES // tiling.parts
        self._own_tokens = [k.let(self._part * own + index) for index in range(own)]  # the tiles that it finishes

    def load(self, stored: StoredState) -> None:
        """Loads the state, and applies its backlog with the very operations of the scan by tokens."""
        k = self._k
        rule = self._operands.rule
        stages = self._stages
        for place, registers in self._state_pairs():
            for register, value in zip(registers, unpack_vector(k, stored.state.load(place, 2)), strict=True):
                register.value = value
        with k.loop(bits(stored.backlog_length[0], "int32")) as index:
            record = linear_record(rule, stored.backlog, index)
            decay = k.let(record["decay"][stages.head])
            written = unpack_vector(k, record["value"].load(stages.column + self._column, 2))
            keys = record["key"].view(stages.key_head * rule.d_state + self._first_tile * TILE + self._pair, shape=(1,))
            for tile, registers in enumerate(self._state):
                key = unpack_vector(k, keys.load(tile * TILE, 2))
                for element, register in enumerate(registers):
                    register.value = fma(written[element // 2], key[element % 2], register.live * decay)

    def store(self, stored: StoredState) -> None:
        for place, registers in self._state_pairs():
            stored.state[place] = pack_vector([register.value for register in registers])

    def advance(self, chunk: Expr) -> None:
        k = self._k
        corrects = isinstance(self._operands.rule, DeltaRule)
        shared, own = self._stages.parts(chunk)
        inputs = self._stages.inputs(chunk)
        all_tokens = range(_TOKEN_TILES)

        state = LeftOperand(k, [[register.live for register in tile] for tile in self._state])
        recalled = self._with_state(state, shared.keys) if corrects else None
        answered = self._with_state(state, shared.queries)
        residuals = self._token_tiles(inputs["value"], all_tokens)
        if recalled:
            self._await_parts()
            residuals = self._weighted(recalled.tiles(all_tokens), all_tokens, own, Factor.RECALL, residuals)
        left = LeftOperand(k, residuals)
        written = self._with_tokens(left, own.writing, all_tokens) if corrects else residuals
        mixed = self._with_tokens(left, own.mixing, self._own_tokens)
        self._update(LeftOperand(k, self._weighted(written, all_tokens, own, Factor.WRITING)), shared, own)
        if not recalled:
            self._await_parts()
        outputs = self._weighted(answered.tiles(self._own_tokens), self._own_tokens, own, Factor.QUERY)
        self._store_outputs(chunk, self._weighted(mixed, self._own_tokens, own, Factor.MIXING, outputs), inputs)

    def _with_state(self, state: LeftOperand, vectors: SplitMatrix) -> "_PartialProduct":
        """Multiplies this warp's part of the state by each token's key or query."""
        k = self._k
        sums = Sums(k, _TOKEN_TILES)
        steps = len(self._state) * TILE // STEP
        for step in range(steps):
            sums.add(state.step(step), [vectors.rows(tile, self._part * steps + step) for tile in range(_TOKEN_TILES)])
        return _PartialProduct(k, self._tiling, self._across, self._part, state.unscaled(sums))

    def _with_tokens(self, left: LeftOperand, matrix: SplitMatrix, tiles: Sequence[Index]) -> list[Tile]:
        """Returns those tiles of left @ matrix'. The matrix is lower triangular, which spares some steps."""
        sums = Sums(self._k, len(tiles))
        for step in range(CHUNK // STEP):
            needed = [tile for tile in tiles if not isinstance(tile, int) or step * STEP < (tile + 1) * TILE]
            sums.add(left.step(step), [matrix.rows(tile, step) for tile in needed])
        return left.unscaled(sums)

    def _update(self, written: LeftOperand, shared: KeyPart, own: HeadPart) -> None:
        k = self._k
        decay = k.let(bits(own.factors[Factor.DECAY, CHUNK - 1], "float32"))
        for first in range(0, len(self._state), _TILES_AT_ONCE):
            tiles = self._state[first : first + _TILES_AT_ONCE]
            places = [self._first_tile + (first + index) for index in range(len(tiles))]
            sums = Sums(k, len(tiles))
            for step in range(CHUNK // STEP):
                sums.add(written.step(step), [shared.keys.columns(place, step) for place in places])
            for registers, added in zip(tiles, sums.tiles(), strict=True):
                for element, register in enumerate(registers):
                    register.value = fma(added[element], written.inverse(element), register.live * decay)

    def _await_parts(self) -> None:
        if self._tiling.parts > 1:
            self._k.barrier()

    def _weighted(
        self, tiles: list[Tile], tokens: Sequence[Index], own: HeadPart, name: Factor, addend: list[Tile] | None = None
    ) -> list[Tile]:
        """Multiplies the tiles of those tokens by each token's factor."""
        k = self._k
        results = []
        for index, (tile, place) in enumerate(zip(tiles, tokens, strict=True)):
            words = unpack_vector(k, own.factors.load((name, self._pair + place * TILE), 2))
            factors = [bits(word, "float32") for word in words] * 2
            if addend:
                results.append([k.let(fma(*each)) for each in zip(tile, factors, addend[index], strict=True)])
            else:
                results.append([k.let(value * factor) for value, factor in zip(tile, factors, strict=True)])
        return results

    def _store_outputs(self, chunk: Expr, outputs: list[Tile], inputs: dict[str, Array]) -> None:
        k = self._k
        own = {name: self._token_tiles(staged, self._own_tokens) for name, staged in inputs.items()}
        for index, place in enumerate(self._own_tokens):
            gates = own["gate"][index] if "gate" in own else [None] * 4
            finished = [
                self._head.output(*each) for each in zip(outputs[index], own["value"][index], gates, strict=True)
            ]
            for offset in range(2):
                token = k.let(chunk * CHUNK + place * TILE + self._pair + offset)
                with k.when(token < self._chain.length):
                    row = self._operands.result.view(self._chain.first_row + token)
                    row[self._stages.column + self._column] = pack_vector(finished[offset::2])

    def _token_tiles(self, staged: Array, tiles: Sequence[Index]) -> list[Tile]:
        """Loads this warp's columns of an input."""
        loaded = []
        for tile in tiles:
            places = [(self._pair + tile * TILE + offset, self._column) for offset in range(2)]
            even, odd = (unpack_vector(self._k, staged.load(place, 2)) for place in places)
            loaded.append([even[0], odd[0], even[1], odd[1]])
        return loaded

    def _state_pairs(self) -> list[tuple[tuple[Expr, Expr], list[Register]]]:
        """Returns each two registers that are neighbours in a stored state, with their place there."""
        column = self._stages.column + self._column
        return [
            ((column + row, self._pair + (self._first_tile + tile) * TILE), registers[2 * row : 2 * row + 2])
            for tile, registers in enumerate(self._state)
            for row in range(2)
        ]


class _PartialProduct:
    """A product over d_state. Making one shows this warp's share to the others that have its columns."""

    def __init__(self, k: GpuBuilder, tiling: _Tiling, across: Expr, part: Index, share: list[Tile]) -> None:
        self._k = k
        self._share = share
        self._parts = tiling.parts
        if tiling.parts > 1:
            self._shares = k.shared("float32", tiling.across, tiling.parts, len(share), WARP, VECTOR).view(across)
            for index, tile in enumerate(share):
                self._shares[part, index, k.lane, 0] = pack_vector(tile)

    def tiles(self, wanted: Sequence[Index]) -> list[Tile]:
        """Returns those tiles of the whole product, after a barrier. A warp that has all of d_state wants all."""
        k = self._k
        if self._parts == 1:
            return self._share
        tiles = []
        for tile in wanted:
            places = [(part, tile, k.lane, 0) for part in range(self._parts)]
            shares = [unpack_vector(k, self._shares.load(place, VECTOR)) for place in places]
            tiles.append([sum_in_order(terms) for terms in zip(*shares, strict=True)])
        return tiles
