"""An encoder's light work, with a task for each row."""

from tvm import tirx

from gorgon.tir_kernels.dsl.arrays import Array
from gorgon.tir_kernels.dsl.builder import Builder
from gorgon.tir_kernels.dsl.expressions import Number, cast, select
from gorgon.tir_kernels.dsl.maths import fma, inverse_rms, sum_of_squares
from gorgon.tir_kernels.dsl.vector import splat, vectors
from gorgon.tir_kernels.ops.encoder import AxialRopeTable, GatherRows, Lookup, PrepareHeads
from gorgon.tir_kernels.portable.links import OpenTable
from gorgon.tir_kernels.portable.rope import COS, SIN, store_cos_sin


def lookup(k: Builder, op: Lookup, open_table: OpenTable) -> None:
    ids = k.operand("ids")
    decode = open_table(k, "table", op.format, op.entries, op.width)
    weights = k.operand("weights") if op.weighted else None
    result = k.operand("result")
    with k.each_row(k.scalar("rows")) as row:
        entry = k.scratch("float32", op.width)
        _clear(k, result.view(row))
        with k.loop(op.taps) as tap, k.when(ids[row, tap] >= 0):
            decode(k.let(tirx.min(ids[row, tap], op.entries - 1)), entry)
            _accumulate(k, result.view(row), entry, k.let(weights[row, tap]) if weights else 1.0)


def gather_rows(k: Builder, op: GatherRows) -> None:
    x = k.operand("x")
    indices = k.operand("indices")
    result = k.operand("result")
    with k.each_row(k.scalar("outputs")) as output:
        _clear(k, result.view(output))
        with k.loop(op.count) as part, k.when(indices[output, part] >= 0):
            target = result.view(output, 0 if op.mean else part * op.width, shape=(op.width,))
            _accumulate(k, target, x.view(indices[output, part]), 1 / op.count if op.mean else 1.0)


def _clear(k: Builder, target: Array) -> None:
    for start, lanes in vectors(k, target.extent()):
        target[start] = splat(0.0, lanes)


def _accumulate(k: Builder, target: Array, source: Array, weight: Number) -> None:
    for start, lanes in vectors(k, target.extent()):
        target[start] = fma(source.load(start, lanes), weight, target.load(start, lanes))


def axial_rope_table(k: Builder, op: AxialRopeTable) -> None:
    coordinates = k.operand("coordinates")
    cos_sin = k.operand("cos_sin")
    with k.each_row(k.scalar("rows")) as row, k.thread_loop(op.axes * op.axis_pairs) as pair:
        index = k.let(pair % op.axis_pairs)
        # This is theta ** (-index / axis_pairs), as a product over the bits of the index.
        frequency = tirx.const(1.0, "float64")
        for bit in range(op.axis_pairs.bit_length()):
            factor = tirx.const(op.theta ** (-(2**bit) / op.axis_pairs), "float64")
            frequency = k.let(select((index & 2**bit) > 0, frequency * factor, frequency))
        angle = cast(frequency, "float32") * cast(coordinates[row, pair // op.axis_pairs], "float32")
        store_cos_sin(k, cos_sin.view(row), pair, angle)


def prepare_heads(k: Builder, op: PrepareHeads) -> None:
    heads = op.heads
    rows = k.scalar("rows")
    x = k.operand("x").reshape(rows, heads.count, heads.size)
    gains = [k.operand(name) for name in ("query_gain", "key_gain")] if op.epsilon is not None else [None, None]
    cos_sin = k.operand("cos_sin") if op.rope_parts else None
    projected = k.operand("projected").reshape(rows, heads.count, heads.size)
    first_value = heads.queries + heads.kv
    with k.each_row(rows) as row:
        for (first, end), gain in zip([(0, heads.queries), (heads.queries, first_value)], gains, strict=True):
            with k.loop(first, end) as head:
                target = projected.view(row, head)
                _norm_head(k, x.view(row, head), target, op.epsilon, gain)
                if cos_sin:
                    _turn_head(k, target, cos_sin.view(row), op.rope_parts)
        with k.loop(first_value, heads.count) as head:
            _norm_head(k, x.view(row, head), projected.view(row, head), op.epsilon if op.norms_values else None)


def _norm_head(k: Builder, source: Array, target: Array, epsilon: float | None, gain: Array | None = None) -> None:
    """Without an epsilon, this only copies."""
    size = source.extent()
    factor = 1.0 if epsilon is None else inverse_rms(k, sum_of_squares(k, source), size, epsilon)
    for start, lanes in vectors(k, size):
        value = source.load(start, lanes) * factor
        target[start] = value * gain.load(start, lanes) if gain else value


def _turn_head(k: Builder, head: Array, cos_sin: Array, parts: int) -> None:
    pairs = head.extent() // (2 * parts)
    halves = head.reshape(parts, 2, pairs)
    with k.loop(parts) as part:
        for start, lanes in vectors(k, pairs):
            cos, sin = (k.let(cos_sin.load((side, part * pairs + start), lanes)) for side in (COS, SIN))
            first, second = (k.let(halves.load((part, half, start), lanes)) for half in (0, 1))
            halves[part, 0, start] = fma(first, cos, second * sin * -1.0)
            halves[part, 1, start] = fma(second, cos, first * sin)
