"""Kernels over rows that are too long, or too scattered, for one block each."""

from tvm import tirx

from gorgon.formats.state import Capacity, Place
from gorgon.formats.weights.layout import PANEL, RECORD_VALUES, WeightFormat
from gorgon.tir_kernels.cpu.isa import Isa
from gorgon.tir_kernels.cpu.unpacking import weight_word
from gorgon.tir_kernels.cuda import ptx
from gorgon.tir_kernels.cuda.fragments import panel_words
from gorgon.tir_kernels.cuda.gpu import Gpu
from gorgon.tir_kernels.cuda.layout import GROUP
from gorgon.tir_kernels.dsl.builder import Kernel, cast
from gorgon.tir_kernels.dsl.state import State
from gorgon.tir_kernels.dsl.vector import ceil_div, equal, select, soft_cap

_THREADS = 256


def embed(gpu: Gpu, capacity: Capacity, format: WeightFormat, tokens: int, size: int, by_position: bool) -> Kernel:
    k = gpu.builder(f"embed_{format.name}_{size}")
    s, rows = State(k, capacity), k.scalar("rows")
    table = k.tensor("table", "int32", (ceil_div(tokens, PANEL), panel_words(format, size)))
    result = k.tensor("result", "float32", (rows, size), output=True)
    with k.launch(lambda rows: (ceil_div(size, _THREADS), rows), _THREADS):
        row, index = k.block[1], k.let(k.block[0] * _THREADS + k.member)
        with k.when(row < rows, index < size):
            token = k.let(tirx.min(s.row_place[row, Place.POSITION] if by_position else s.row_token[row], tokens - 1))
            panel, column = table.window(token // PANEL), k.let(token % PANEL)
            # The weight itself, or its group's scale.
            start = index // GROUP * format.block + format.value_words if format.quantized else index * (PANEL // 2)
            [value] = ptx.from_half(k, panel[start + (column >> 1)] >> (column & 1) * 16)
            if format.quantized:
                block, word = panel.window(index // GROUP * format.block, shape=(format.block,)), k.register(0)
                for each in range(RECORD_VALUES):
                    own = equal((index >> 2) & (RECORD_VALUES - 1), each)
                    word.value = select(own, weight_word(Isa(), format, block, each, column, 1), word.value)
                integer = ((word.value >> (index & 3) * 8) & 0xFF) - 2 ** (format.decoded_bits - 1)
                value = value * cast(integer, "float32")
            result[row, index] = value
    return k.finish()


def rescale(gpu: Gpu, size: int, scale: float, cap: float | None) -> Kernel:
    k = gpu.builder(f"rescale_{size}")
    rows = k.scalar("rows")
    x, result = k.tensor("x", "float32", (rows, size)), k.tensor("result", "float32", (rows, size), output=True)
    with k.launch(lambda rows: (ceil_div(size, _THREADS), rows), _THREADS):
        row, index = k.block[1], k.let(k.block[0] * _THREADS + k.member)
        with k.when(row < rows, index < size):
            value = x[row, index] * scale
            result[row, index] = soft_cap(k, value, cap) if cap else value
    return k.finish()
