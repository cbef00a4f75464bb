"""Writes to the paged K/V cache: new rows, with RoPE on the way in, and the moves that commit a draft."""

from tvm import tirx

from gorgon.formats.state import PAGE, Place
from gorgon.support.arithmetic import ceil_div
from gorgon.tir_kernels.cpu.builder import CpuBuilder
from gorgon.tir_kernels.cpu.kv_pages import HeadPages, KvCodec, declare_pages
from gorgon.tir_kernels.dsl.arrays import Array
from gorgon.tir_kernels.dsl.expressions import Expr, Number, select
from gorgon.tir_kernels.dsl.maths import fma, inverse_rms, sum_of_squares
from gorgon.tir_kernels.dsl.vector import LANES, iota, vectors
from gorgon.tir_kernels.ops.attention import CommitKv, RopeAndStore
from gorgon.tir_kernels.portable.rope import COS, SIN, query_scale


def rope_and_store(k: CpuBuilder, op: RopeAndStore) -> None:
    """A task takes one K/V head, with its query heads, for up to 64 rows."""
    s = k.state
    cache = op.cache
    size = cache.head_size
    rows = k.scalar("rows")
    layer = k.scalar("layer")
    query_stride = 2 if op.gated else 1  # in heads
    first_key = query_stride * cache.heads
    first_value = first_key + (cache.kv_heads if op.parts == "qkv" else 0)
    projected = k.operand("projected").reshape(rows, cache.projection_width(op.gated, op.parts) // size, size)
    cos_sin = k.operand("cos_sin") if op.pairs else None
    query_norm = k.operand("query_norm") if "query_norm" in op.inputs else None
    key_norm = k.operand("key_norm") if "key_norm" in op.inputs else None
    codec = declare_pages(k, cache) if op.stores else None
    queries = k.operand("queries").reshape(rows, cache.heads, size)

    def prepare_head(row: Expr, head: Expr, norm: Array | None, target: Array, scale: Number) -> None:
        source = projected.view(row, head)
        if norm and op.norm_epsilon is not None:
            source = _normed(k, source, norm, op.norm_epsilon)
        if cos_sin:
            _rotate(k, source, cos_sin.view(row), target, scale)
        rotated = 2 * op.pairs
        for start, lanes in vectors(k, size - rotated):
            target[rotated + start] = source.load(rotated + start, lanes) * scale
        _spread(k, target, cache.format.hadamard_size(size))

    def store(codec: KvCodec, row: Expr, kv_head: Expr) -> None:
        cell = k.let(s.row_place[row, Place.CELL])
        with k.when(cell >= 0):
            pages = HeadPages(k, codec, s.row_place[row, Place.SLOT], layer, kv_head)
            key = k.scratch("float32", size)
            prepare_head(row, first_key + kv_head, key_norm, key, scale=1.0)
            codec.store_key(pages.keys(cell // PAGE), cell % PAGE, key)
            value = projected.view(row, first_value + kv_head)
            if op.norms_values and op.norm_epsilon is not None:
                value = _normed(k, value, None, op.norm_epsilon)
            codec.store_value(pages.values(cell // PAGE), cell % PAGE, value)

    with k.parallel(ceil_div(rows, PAGE) * cache.kv_heads) as task:
        kv_head = k.let(task % cache.kv_heads)
        first_row = k.let(task // cache.kv_heads * PAGE)
        with k.loop(first_row, tirx.min(rows, first_row + PAGE)) as row:
            scale = query_scale(k, op, row)
            with k.loop(kv_head * cache.group, (kv_head + 1) * cache.group) as head:
                prepare_head(row, head * query_stride, query_norm, queries.view(row, head), scale)
            if codec:
                store(codec, row, kv_head)


def _normed(k: CpuBuilder, head: Array, weight: Array | None, epsilon: float) -> Array:
    size = head.extent()
    factor = inverse_rms(k, sum_of_squares(k, head), size, epsilon)
    normed = k.scratch("float32", size)
    for start, lanes in vectors(k, size):
        values = head.load(start, lanes) * factor
        normed[start] = values * weight.load(start, lanes) if weight else values
    return normed


def _rotate(k: CpuBuilder, head: Array, cos_sin: Array, target: Array, scale: Number) -> None:
    pairs = cos_sin.extent(1)
    for start, lanes in vectors(k, pairs):
        cos = k.let(cos_sin.load((COS, start), lanes))
        sin = k.let(cos_sin.load((SIN, start), lanes))
        low = k.let(head.load(start, lanes))
        high = k.let(head.load(start + pairs, lanes))
        target[start] = fma(low, cos, high * sin * -1.0) * scale
        target[start + pairs] = fma(high, cos, low * sin) * scale


def _spread(k: CpuBuilder, head: Array, block: int) -> None:
    """The fast Walsh-Hadamard transform of each block of a head, in place and in registers."""
    if block == 1:
        return
    lanes = min(block, LANES)
    with k.loop(0, head.extent(), block) as first:
        parts = {start: k.let(head.load(first + start, lanes)) for start in range(0, block, lanes)}
        for stride in (1 << bit for bit in range(block.bit_length() - 1)):
            results = {}
            for start, own in parts.items():
                if stride < lanes:
                    other = tirx.Shuffle([own], [tirx.const(lane ^ stride, "int32") for lane in range(lanes)])
                else:
                    other = parts[start ^ stride]
                signs = select((iota(start, lanes) & stride) > 0, -1.0, 1.0)
                results[start] = k.let(fma(own, signs, other))
            parts = results
        for start, part in parts.items():
            head[first + start] = part * block**-0.5


def commit_kv(k: CpuBuilder, op: CommitKv) -> None:
    """A task takes one layer. A cell is never before its position, so moves in path order overwrite nothing needed."""
    s = k.state
    sequences = k.scalar("sequences")
    codec = declare_pages(k, op.cache)
    with k.parallel(op.cache.layers) as layer, k.loop(sequences) as entry, k.loop(op.cache.kv_heads) as kv_head:
        pages = HeadPages(k, codec, s.batch_slot[entry], layer, kv_head)
        with k.loop(1, s.accepted_count[entry]) as depth:
            place = s.row_place.view(s.accepted_rows[entry, depth])
            cell = k.let(place[Place.CELL])
            position = k.let(place[Place.POSITION])
            with k.when(cell > position):
                codec.move_key(pages.keys(cell // PAGE), cell % PAGE, pages.keys(position // PAGE), position % PAGE)
                codec.move_value(
                    pages.values(cell // PAGE), cell % PAGE, pages.values(position // PAGE), position % PAGE
                )
