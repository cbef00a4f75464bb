"""Kernels that fetch, join and add whole rows."""

from collections.abc import Sequence

from tvm import tirx

from gorgon.formats.state import Capacity, Place
from gorgon.formats.weights.layout import PANEL, RECORD_VALUES, WeightFormat
from gorgon.tir_kernels.cpu.isa import Isa
from gorgon.tir_kernels.cpu.packing import each_row
from gorgon.tir_kernels.cpu.unpacking import weight_word
from gorgon.tir_kernels.dsl.builder import Builder, Kernel, Make, cast
from gorgon.tir_kernels.dsl.state import State
from gorgon.tir_kernels.dsl.vector import copy, fma, soft_cap, vectors


def embed(capacity: Capacity, format: WeightFormat, tokens: int, size: int, by_position: bool = False) -> Kernel:
    """Reads each row's token, or position, out of a packed matrix, so that a tied output layer is stored once."""
    k = Builder(f"embed_{format.name}_{size}")
    s, rows = State(k, capacity), k.scalar("rows")
    table = k.tensor("table", format.dtype, format.shape(tokens, size))
    result = k.tensor("result", "float32", (rows, size), output=True)
    with each_row(k, rows) as row:
        token = k.let(tirx.min(s.row_place[row, Place.POSITION] if by_position else s.row_token[row], tokens - 1))
        column = k.let(token % PANEL)
        with k.loop(0, size, format.group) as first:
            block = table.window(token // PANEL, first // format.group)
            if format.quantized:
                pair = block[format.value_words + (column >> 1)] >> ((column & 1) * 16)
                scale = k.let(cast(tirx.reinterpret("float16", cast(pair, "int16")), "float32"))
                words = k.scratch("int32", RECORD_VALUES)
                for word in range(RECORD_VALUES):
                    words[word] = weight_word(Isa(), format, block, word, column, 1)
            with k.loop(tirx.min(size - first, format.group)) as index:
                if format.quantized:
                    value = ((words[index >> 2] >> (index & 3) * 8) & 0xFF) - 2 ** (format.decoded_bits - 1)
                    result[row, first + index] = cast(value, "float32") * scale
                else:
                    result[row, first + index] = cast(block[index * PANEL + column], "float32")
    return k.finish()


def gather_outputs(capacity: Capacity, size: int, builder: Make = Builder) -> Kernel:
    """Keeps the rows that need logits."""
    k = builder(f"gather_outputs_{size}")
    s, outputs = State(k, capacity), k.scalar("outputs")
    x = k.tensor("x", "float32", (capacity.rows, size))
    result = k.tensor("result", "float32", (outputs, size), output=True)
    with each_row(k, outputs) as output:
        copy(k, x.window(s.output_row[output]), result.window(output), size)
    return k.finish()


def concat(sizes: Sequence[int], builder: Make = Builder) -> Kernel:
    k = builder("concat_" + "_".join(map(str, sizes)))
    rows = k.scalar("rows")
    parts = [k.tensor(f"part{index}", "float32", (rows, size)) for index, size in enumerate(sizes)]
    result = k.tensor("result", "float32", (rows, sum(sizes)), output=True)
    with each_row(k, rows) as row:
        for index, (part, size) in enumerate(zip(parts, sizes, strict=True)):
            copy(k, part.window(row), result.window(row, sum(sizes[:index]), shape=(size,)), size)
    return k.finish()


def add(size: int, scale: float = 1.0, builder: Make = Builder) -> Kernel:
    """x + scale * addend."""
    k = builder(f"add_{size}")
    rows = k.scalar("rows")
    x, addend = (k.tensor(name, "float32", (rows, size)) for name in ("x", "addend"))
    result = k.tensor("result", "float32", (rows, size), output=True)
    with each_row(k, rows) as row:
        for start, lanes in vectors(k, size):
            result[row, start] = fma(addend.load((row, start), lanes), scale, x.load((row, start), lanes))
    return k.finish()


def rescale(size: int, scale: float, cap: float | None = None) -> Kernel:
    """scale * x, then soft-capped if there is a `cap`."""
    k = Builder(f"rescale_{size}")
    rows = k.scalar("rows")
    x = k.tensor("x", "float32", (rows, size))
    result = k.tensor("result", "float32", (rows, size), output=True)
    with k.parallel(rows) as row:
        for start, lanes in vectors(k, size):
            value = x.load((row, start), lanes) * scale
            result[row, start] = soft_cap(k, value, cap) if cap else value
    return k.finish()


def add_squares(size: int) -> Kernel:
    """Adds each column's squares to `totals`."""
    k = Builder(f"add_squares_{size}")
    rows = k.scalar("rows")
    x, totals = k.tensor("x", "float32", (rows, size)), k.tensor("totals", "float64", (size,))
    with k.loop(rows) as row:
        for start, lanes in vectors(k, size):
            value = k.let(cast(x.load((row, start), lanes), "float64"))
            totals[start] = fma(value, value, totals.load(start, lanes))
    return k.finish()
