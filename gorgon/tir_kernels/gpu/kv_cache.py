"""The kernels that write the paged K/V cache."""

import operator

from tvm import tirx

from gorgon.formats.state import PAGE, Place
from gorgon.support.arithmetic import ceil_div
from gorgon.tir_kernels.dsl.arrays import Array
from gorgon.tir_kernels.dsl.expressions import Expr, select
from gorgon.tir_kernels.dsl.maths import fma, inverse_rms
from gorgon.tir_kernels.gpu.builder import GpuBuilder
from gorgon.tir_kernels.gpu.kv_pages import KEYS, PAIR, VALUES, lane_elements
from gorgon.tir_kernels.gpu.launches import Grid
from gorgon.tir_kernels.gpu.limits import WARP, block_threads
from gorgon.tir_kernels.gpu.maths import sum_in_order
from gorgon.tir_kernels.ops.attention import CommitKv, RopeAndStore
from gorgon.tir_kernels.portable.rope import COS, SIN, query_scale

_HEADS_PER_BLOCK = 4  # small blocks spread even one row over many multiprocessors


def rope_and_store(k: GpuBuilder, op: RopeAndStore) -> None:
    """Fused QK-norm, RoPE and K/V append: projected [rows, heads, size] to queries [rows, query heads, size] and pages.

    A warp takes one head of one row, be it a query, a key or a value, so a head's norm needs only shuffles. All three
    kinds run the same code up to the store, and a value then drops the result.
    """
    s = k.state
    cache = op.cache
    size = cache.head_size
    heads = cache.heads + (2 * cache.kv_heads if op.stores else 0)
    gates = cache.heads if op.gated else 0
    rows = k.scalar("rows")
    layer = k.scalar("layer")
    projected = k.operand("projected").reshape(rows, cache.projection_width(op.gated, op.parts) // size, size)
    transform = _HeadTransform(k, op)
    codec = k.kv_codec(cache) if op.stores else None
    queries = k.operand("queries").reshape(rows, cache.heads, size)

    def grid(rows: int) -> Grid:
        return Grid(ceil_div(heads, _HEADS_PER_BLOCK), rows)

    with k.launch(["rows"], grid, _HEADS_PER_BLOCK * WARP, starts_early=True, brief=True):
        row = k.block_y
        head = k.let(k.block_x * _HEADS_PER_BLOCK + k.warp)
        cell = k.register(0)
        page = k.register(0)
        if codec:
            with k.when(row < rows):
                cell.value = s.row_place[row, Place.CELL]
                page.value = getattr(s, cache.table)[s.row_place[row, Place.SLOT], tirx.max(cell.value, 0) // PAGE]
        k.await_inputs()
        with k.when(row < rows, head < heads):
            is_query = k.let(head < cache.heads)
            is_value = k.let(head >= cache.heads + cache.kv_heads)
            place = select(is_value, head - cache.kv_heads, head) if op.parts == "qk" else head
            source = projected.view(row, select(is_query, head * (2 if op.gated else 1), place + gates))
            elements = lane_elements(k, cache)
            values = transform.apply(source, row, elements, is_query, is_value)
            if (block := cache.format.hadamard_size(size)) > 1:
                registers = [k.register(value) for value in values]
                with k.when(tirx.Not(is_value)):
                    for register, spread in zip(registers, _spread(k, elements, values, block), strict=True):
                        register.value = spread
                values = [register.value for register in registers]

            with k.when(is_query):
                scale = query_scale(k, op, row)
                for element, value in zip(elements, values, strict=True):
                    with k.when(element < size):
                        queries[row, head, element] = value * scale
            if codec:
                with k.otherwise(), k.when(cell.value >= 0):
                    side = k.let(select(is_value, VALUES, KEYS))
                    kv_head = head - cache.heads - side * cache.kv_heads
                    codec.store(codec.pages.view(page.value, layer, kv_head, side, cell.value % PAGE), values)


class _HeadTransform:
    """Declares the operands of the RMSNorm and the RoPE that a head of queries or keys gets."""

    def __init__(self, k: GpuBuilder, op: RopeAndStore) -> None:
        self._k = k
        self._op = op
        self._cos_sin = k.operand("cos_sin") if op.pairs else None
        if op.norm_epsilon is not None:
            self._query_norm = k.operand("query_norm")
            self._key_norm = k.operand("key_norm") if op.stores else self._query_norm

    def apply(self, head: Array, row: Expr, elements: list[Expr], is_query: Expr, is_value: Expr) -> list[Expr]:
        """Returns this lane's elements of the transformed head, with zeros past its end."""
        k = self._k
        size = head.extent()
        epsilon = self._op.norm_epsilon
        indices = [k.let(tirx.min(element, size - 1)) for element in elements]  # which are safe to read
        originals = []
        for element, index in zip(elements, indices, strict=True):
            originals.append(k.let(select(element < size, head[index], 0.0)))
        if epsilon is not None:
            squares = k.warp_reduce(sum_in_order(value * value for value in originals), operator.add)
            factor = inverse_rms(k, squares, size, epsilon)

        def normed(index: Expr) -> Expr:
            if epsilon is None:
                return head[index]
            return head[index] * factor * select(is_query, self._query_norm[index], self._key_norm[index])

        values = []
        pairs = self._op.pairs
        for element, index, original in zip(elements, indices, originals, strict=True):
            value = k.let(select(element < size, normed(index), 0.0))
            if self._cos_sin:
                # Another lane holds the partner, but it is cheaper to read it again than to find that lane.
                is_first = k.let(index < pairs)
                pair = k.let(select(is_first, index, tirx.min(index - pairs, pairs - 1)))
                partner = normed(k.let(select(is_first, pair + pairs, pair))) * select(is_first, -1.0, 1.0)
                rotated = value * self._cos_sin[row, COS, pair] + partner * self._cos_sin[row, SIN, pair]
                value = select(element < 2 * pairs, rotated, value)
            if self._op.norms_values:
                original = original * factor
            values.append(k.let(select(is_value, original, value)))
        return values


def _spread(k: GpuBuilder, elements: list[Expr], values: list[Expr], block: int) -> list[Expr]:
    """The fast Walsh-Hadamard transform of each block of a head, whose pairs the lanes of a warp hold in turn."""
    for stride in (1 << bit for bit in range(block.bit_length() - 1)):
        if PAIR <= stride < PAIR * WARP:
            others = [k.shuffle_xor(value, stride // PAIR) for value in values]
        else:
            distance = stride if stride < PAIR else stride // WARP  # among this lane's own
            others = [values[index ^ distance] for index in range(len(values))]
        signs = [select((element & stride) > 0, -1.0, 1.0) for element in elements]
        values = [k.let(fma(*operands)) for operands in zip(values, signs, others, strict=True)]
    return [value * block**-0.5 for value in values]


def commit_kv(k: GpuBuilder, op: CommitKv) -> None:
    """Compacts the accepted path: each node's key and value move from the node's cell to its position.

    A block takes one K/V head of one layer of one sequence. A move may overwrite the source of an earlier one, but a
    thread moves the same word of every cell, so the moves need no barrier between them.
    """
    s = k.state
    cache = op.cache
    sequences = k.scalar("sequences")
    codec = k.kv_codec(cache)
    words = codec.cell_words
    table = getattr(s, cache.table)

    def grid(sequences: int) -> Grid:
        return Grid(cache.kv_heads, cache.layers, sequences)

    with k.launch(["sequences"], grid, block_threads(2 * words)):
        head = k.block_x
        layer = k.block_y
        entry = k.block_z
        with k.when(entry < sequences), k.loop(1, s.accepted_count[entry]) as depth:
            place = s.row_place.view(s.accepted_rows[entry, depth])
            cell = k.let(place[Place.CELL])
            position = k.let(place[Place.POSITION])
            with k.when(cell > position), k.thread_loop(2 * words) as index:
                slot = place[Place.SLOT]
                side = index // words
                source = codec.pages.view(table[slot, cell // PAGE], layer, head, side, cell % PAGE)
                target = codec.pages.view(table[slot, position // PAGE], layer, head, side, position % PAGE)
                target[index % words] = source[index % words]
