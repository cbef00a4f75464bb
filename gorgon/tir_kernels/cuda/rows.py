"""Kernels over rows that are too long, or too scattered, for one block each."""

from tvm import tirx

from gorgon.formats.state import Place
from gorgon.formats.weights import PANEL
from gorgon.formats.weights.symmetric import INPUT_WORDS
from gorgon.support.arithmetic import ceil_div
from gorgon.tir_kernels.cuda import ptx
from gorgon.tir_kernels.cuda.builder import GpuBuilder
from gorgon.tir_kernels.cuda.fragments import panel_words
from gorgon.tir_kernels.cuda.layout import GROUP
from gorgon.tir_kernels.dsl.expressions import cast, equal, select
from gorgon.tir_kernels.dsl.maths import soft_cap
from gorgon.tir_kernels.ops.linear import Embed
from gorgon.tir_kernels.ops.rows import Rescale
from gorgon.tir_kernels.portable.integers import input_word

_THREADS = 256


def embed(k: GpuBuilder, op: Embed) -> None:
    format = op.format
    tokens = op.entries
    size = op.width
    by_position = op.by_position
    s, rows = k.state, k.scalar("rows")
    table = k.tensor("table", "int32", (ceil_div(tokens, PANEL), panel_words(format, size)))
    result = k.tensor("result", "float32", ("rows", size), output=True)
    with k.launch(lambda rows: (ceil_div(size, _THREADS), rows), _THREADS):
        row, index = k.block[1], k.let(k.block[0] * _THREADS + k.thread)
        with k.when(row < rows, index < size):
            token = k.let(tirx.min(s.row_place[row, Place.POSITION] if by_position else s.row_token[row], tokens - 1))
            panel, column = table.view(token // PANEL), k.let(token % PANEL)
            # The weight itself, or its group's scale.
            start = (
                index // GROUP * format.block_size + format.scales_start
                if (format.input_packing == "quantized")
                else index * (PANEL // 2)
            )
            [value] = ptx.from_half(k, panel[start + (column >> 1)] >> (column & 1) * 16)
            if format.input_packing == "quantized":
                block, word = panel.view(index // GROUP * format.block_size, shape=(format.block_size,)), k.register(0)
                for each in range(INPUT_WORDS):
                    own = equal((index >> 2) & (INPUT_WORDS - 1), each)
                    word.value = select(
                        own, input_word(format, block, each, column, 1, format.decoded_bits), word.value
                    )
                integer = ((word.value >> (index & 3) * 8) & 0xFF) - 2 ** (format.decoded_bits - 1)
                value = value * cast(integer, "float32")
            result[row, index] = value


def rescale(k: GpuBuilder, op: Rescale) -> None:
    size = op.width
    scale = op.scale
    cap = op.cap
    rows = k.scalar("rows")
    x, result = k.tensor("x", "float32", ("rows", size)), k.tensor("result", "float32", ("rows", size), output=True)
    with k.launch(lambda rows: (ceil_div(size, _THREADS), rows), _THREADS):
        row, index = k.block[1], k.let(k.block[0] * _THREADS + k.thread)
        with k.when(row < rows, index < size):
            value = x[row, index] * scale
            result[row, index] = soft_cap(k, value, cap) if cap else value
