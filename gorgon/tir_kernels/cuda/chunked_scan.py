"""The chunkwise-parallel form of Mamba-2 (Dao and Gu, 2024) and of the gated delta rule (Yang et al., 2024).

It takes the long chains of prompts through the state a chunk of tokens at a time, on tensor cores. With S the state
before the chunk, and the matrices and decays of `chunk_factors`:

    R = V, less diag(decay) @ K @ S for the delta rule
    Y = diag(decay) @ Q @ S + mixing @ R
    S = S * decay[last] + K' @ writing @ R

It is about as accurate as the scan by tokens, but rounds differently.
"""

from collections.abc import Sequence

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
    find_long_chain,
)
from gorgon.tir_kernels.cuda.split_products import QUAD, STEP, TILE, LeftOperand, SplitMatrix, Sums, Tile
from gorgon.tir_kernels.dsl.arrays import Array, Register
from gorgon.tir_kernels.dsl.expressions import Expr, Index, bits, equal, vector_type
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
from gorgon.tir_kernels.gpu.vectors import VECTOR, pack_vector, unpack_vector
from gorgon.tir_kernels.ops.rules import DeltaRule

_LARGEST_D_STATE = 128  # whose tiles fit a warp's registers, and two chunks of whose keys fit any GPU's shared memory
_MOST_WARPS = 4  # of a block, which share a head's keys, queries and matrices
_TOKEN_TILES = range(CHUNK // TILE)
_PAIR = vector_type("float32", 2)


def scan_long_chains(k: GpuBuilder, operands: ScanOperands) -> int | None:
    """Adds two launches if the shapes fill the tiles. Returns the length of the shortest chain that they take."""
    rule = operands.rule
    fits = rule.width % STEP == 0 and rule.d_state % STEP == 0 and rule.d_state <= _LARGEST_D_STATE
    aligned = all(operands.is_aligned(name) for name in operands.inputs if name not in gate_inputs(rule))
    if not (fits and aligned and k.capacity.rows > SHORT_CHAIN):
        return None
    workspace = ChunkWorkspace(k, rule)
    prepare_chunks(k, operands, workspace)
    _scan_chunks(k, operands, workspace)
    return SHORT_CHAIN + 1


def _scan_chunks(k: GpuBuilder, operands: ScanOperands, workspace: ChunkWorkspace) -> None:
    """A block takes some columns of one head through all the chunks of one chain, and fetches a chunk ahead."""
    rule = operands.rule
    warps = max(count for count in range(1, _MOST_WARPS + 1) if rule.width % (count * STEP) == 0)
    span = warps * STEP

    def grid(rows: int) -> Grid | None:
        return Grid(rule.columns // span, (rows - 1) // SHORT_CHAIN) if rows > SHORT_CHAIN else None

    with k.launch(["rows"], grid, warps * WARP):
        entry = find_long_chain(k, operands.sequences, lambda chain: equal(chain.rank, k.block_y))
        with k.when(entry >= 0):
            chain = Chain(k, entry)
            head = k.let(tirx.truncdiv(k.block_x * span, rule.width))
            key_head = k.let(tirx.truncdiv(head, rule.heads // key_heads(rule)))
            key_stages = k.shared("int32", 2, KeyPart.size(rule))
            head_stages = k.shared("int32", 2, HeadPart.size(rule))

            def fetch(chunk: Index) -> None:
                slot = chain.first_slot + chunk
                _block_fetch(k, key_stages.view(chunk & 1), workspace.key_parts.view(slot, key_head))
                _block_fetch(k, head_stages.view(chunk & 1), workspace.head_parts.view(slot, head))
                k.commit_copies()

            fetch(0)
            scan = _WarpScan(k, operands, chain, Head(k, operands, head), k.let(k.block_x * span + k.warp * STEP))
            stored = StoredState(k, operands.states, rule, entry)
            with k.when(k.state.batch_start[entry] > 0):
                scan.load(stored, head, key_head)
            with k.loop(chain.chunks) as chunk:
                k.await_copies()
                k.barrier()
                with k.when(chunk + 1 < chain.chunks):
                    fetch(k.let(chunk + 1))
                keys = KeyPart(k, rule, key_stages.view(chunk & 1))
                scan.advance(chunk, keys, HeadPart(k, head_stages.view(chunk & 1)))
            scan.store(stored)


def _block_fetch(k: GpuBuilder, target: Array, source: Array) -> None:
    stride = k.thread_count * VECTOR
    own_target = target.view(k.thread * VECTOR, shape=(1,))
    own_source = source.view(k.thread * VECTOR, shape=(1,))
    for first in range(0, source.extent(), stride):
        with k.when(first + stride <= source.extent() or k.thread * VECTOR + first < source.extent()):
            k.copy_async(own_target, own_source, tirx.const(first), VECTOR)


class _WarpScan:
    """A warp's STEP columns of a state. All its matrices are transposed, so that those columns are their rows.

    Each product then has the warp's own sums on the left, and no warp needs another's results. A lane's two rows of a
    tile stand for two neighbouring columns, which it loads and stores together.
    """

    def __init__(self, k: GpuBuilder, operands: ScanOperands, chain: Chain, head: Head, first_column: Expr) -> None:
        self._k = k
        self._operands = operands
        self._chain = chain
        self._head = head
        self._column = k.let(first_column + tirx.truncdiv(k.lane, QUAD) * 2)
        self._pair = k.let((k.lane & (QUAD - 1)) * 2)  # the first of this lane's two places along a tile
        tiles = operands.rule.d_state // TILE
        self._state = [[k.register(0.0, "float32") for _ in range(4)] for _ in range(tiles)]
        self._next_values = self._load_tokens("value", 0, self._token_registers())

    def load(self, stored: StoredState, head: Expr, key_head: Expr) -> None:
        """Loads the state, and applies its backlog with the very operations of the scan by tokens."""
        k = self._k
        rule = self._operands.rule
        for place, registers in self._state_pairs():
            for register, value in zip(registers, unpack_vector(k, stored.state.load(place, 2)), strict=True):
                register.value = value
        with k.loop(bits(stored.backlog_length[0], "int32")) as index:
            record = linear_record(rule, stored.backlog, index)
            decay = k.let(record["decay"][head])
            written = unpack_vector(k, record["value"].load(self._column, 2))
            for tile, registers in enumerate(self._state):
                key = unpack_vector(k, record["key"].load(key_head * rule.d_state + self._pair + tile * TILE, 2))
                for element, register in enumerate(registers):
                    register.value = fma(written[element // 2], key[element % 2], register.live * decay)

    def store(self, stored: StoredState) -> None:
        for place, registers in self._state_pairs():
            stored.state[place] = pack_vector([register.value for register in registers])

    def advance(self, chunk: Expr, shared: KeyPart, own: HeadPart) -> None:
        k = self._k
        rule = self._operands.rule
        corrects = isinstance(rule, DeltaRule)
        values = self._as_tiles(self._next_values)
        self._load_tokens("value", chunk + 1, self._next_values)
        is_gated = "gate" in self._operands.inputs
        gates = self._load_tokens("gate", chunk, self._token_registers()) if is_gated else None

        state = LeftOperand(k, [[register.live for register in tile] for tile in self._state])
        residuals = values
        if corrects:
            recalled = self._product(state, shared.keys, rule.d_state)
            residuals = self._weighted(recalled, own, Factor.RECALL, values)
        outputs = self._weighted(self._product(state, shared.queries, rule.d_state), own, Factor.QUERY)
        left = LeftOperand(k, residuals)
        outputs = self._weighted(self._product(left, own.mixing), own, Factor.MIXING, outputs)
        written = self._weighted(self._product(left, own.writing) if corrects else values, own, Factor.WRITING)

        decay = k.let(bits(own.factors[Factor.DECAY, CHUNK - 1], "float32"))
        left = LeftOperand(k, written)
        for tile, registers in enumerate(self._state):
            sums = Sums(k)
            for step in range(CHUNK // STEP):
                sums.add(left.step(step), shared.keys.columns(tile, step))
            for element, (register, value) in enumerate(zip(registers, sums.tile(), strict=True)):
                register.value = fma(value, left.inverse(element), register.live * decay)
        self._store_outputs(chunk, outputs, values, gates and self._as_tiles(gates))

    def _product(self, left: LeftOperand, right: SplitMatrix, terms: int | None = None) -> list[Tile]:
        """Returns left @ right', with a tile for each eight tokens. Without `terms`, `right` is lower triangular."""
        tiles = [Sums(self._k) for _ in _TOKEN_TILES]
        for step in range((terms or CHUNK) // STEP):
            for tile, sums in enumerate(tiles):
                if terms or step * STEP < (tile + 1) * TILE:
                    sums.add(left.step(step), right.rows(tile, step))
        return [[value * left.inverse(element) for element, value in enumerate(sums.tile())] for sums in tiles]

    def _weighted(self, tiles: list[Tile], own: HeadPart, name: Factor, addend: list[Tile] | None = None) -> list[Tile]:
        """Multiplies by each token's factor."""
        k = self._k
        results = []
        for index, tile in enumerate(tiles):
            words = unpack_vector(k, own.factors.load((name, self._pair + index * TILE), 2))
            factors = [bits(word, "float32") for word in words] * 2
            if addend:
                results.append([k.let(fma(*each)) for each in zip(tile, factors, addend[index], strict=True)])
            else:
                results.append([k.let(value * factor) for value, factor in zip(tile, factors, strict=True)])
        return results

    def _store_outputs(self, chunk: Expr, outputs: list[Tile], values: list[Tile], gates: list[Tile] | None) -> None:
        k = self._k
        first = k.let(chunk * CHUNK + self._pair)
        rows = self._operands.result.view(self._chain.first_row + first, self._column, shape=self._rows_shape("result"))
        for tile in _TOKEN_TILES:
            own_gates = gates[tile] if gates else [None] * 4
            finished = [self._head.output(*each) for each in zip(outputs[tile], values[tile], own_gates, strict=True)]
            for token in range(2):
                with k.when(first + (tile * TILE + token) < self._chain.length):
                    rows[tile * TILE + token] = pack_vector(finished[token::2])

    def _rows_shape(self, name: str) -> tuple[int, int]:
        tensor = self._operands.result if name == "result" else self._operands.inputs[name]
        return CHUNK, tensor.extent(1)

    def _token_registers(self) -> list[Register]:
        return [self._k.register(0.0, _PAIR) for _ in range(2 * len(_TOKEN_TILES))]

    def _load_tokens(self, name: str, chunk: Index, registers: list[Register]) -> list[Register]:
        """Loads this lane's columns of an input for each of its tokens, and zeros past the chain's end."""
        k = self._k
        first = k.let(self._pair + chunk * CHUNK)
        rows = self._operands.row(name, self._chain.first_row + first, self._column, 2).reshape(*self._rows_shape(name))
        for index, register in enumerate(registers):
            token = index // 2 * TILE + index % 2
            register.value = 0.0
            with k.when(first + token < self._chain.length):
                register.value = rows.load(token, 2)
        return registers

    def _as_tiles(self, registers: Sequence[Register]) -> list[Tile]:
        pairs = [unpack_vector(self._k, register.value) for register in registers]
        return [[even[0], odd[0], even[1], odd[1]] for even, odd in zip(pairs[::2], pairs[1::2], strict=True)]

    def _state_pairs(self) -> list[tuple[tuple[Expr, Expr], list[Register]]]:
        """Returns each two registers that are neighbours in a stored state, with their place there."""
        return [
            ((self._column + row, self._pair + tile * TILE), registers[2 * row : 2 * row + 2])
            for tile, registers in enumerate(self._state)
            for row in range(2)
        ]
