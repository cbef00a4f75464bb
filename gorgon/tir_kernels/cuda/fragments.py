"""From a block of weights in shared memory to the registers that a tensor core multiplies.

A warp takes a panel's 32 outputs and one group of 32 inputs. Lane 4 g + t holds outputs 4 g to 4 g + 3, and a quarter
of the inputs as four pairs, one per chunk of `packing.py`. To spare shuffles, each format keeps the inputs that lie
together: of quantised weights, 8 t + (0, 2), (1, 3), (4, 6) and (5, 7); of float16, t + (0, 4), (8, 12) and so on.
"""

from typing import TypeAlias

from tvm import tirx

from gorgon.formats.weights import PANEL, WeightFormat
from gorgon.tir_kernels.cuda import ptx
from gorgon.tir_kernels.cuda.builder import GpuBuilder
from gorgon.tir_kernels.cuda.layout import GROUP
from gorgon.tir_kernels.cuda.scalars import split
from gorgon.tir_kernels.dsl.arrays import Array
from gorgon.tir_kernels.dsl.expressions import Expr, select

Fragments: TypeAlias = list[list[Expr]]  # by the lane's output, then by chunk

_LOW_HALVES, _HIGH_HALVES = 0x5410, 0x7632  # of two words, for `permute`
_MAGIC = 0x64006400  # 1024, whose last place is 1: setting its low bits adds an integer


def block_words(format: WeightFormat) -> int:
    return format.block_size if (format.input_packing == "quantized") else GROUP * PANEL // 2


def panel_words(format: WeightFormat, inputs: int) -> int:
    _, groups, block = format.packed_shape(PANEL, inputs)
    return groups * block // (1 if (format.input_packing == "quantized") else 2)


def swizzled(format: WeightFormat, piece: Expr) -> Expr:
    """Where a block's 16-byte piece goes in shared memory, so that lanes read from different banks."""
    if not (format.input_packing == "quantized"):
        return piece ^ ((piece >> 2) & 2)
    pieces = 64 if format.bits == 8 else 32
    return select(piece < pieces, piece ^ ((piece >> (3 if format.bits == 8 else 2)) & 6), piece)


def decode(k: GpuBuilder, format: WeightFormat, block: Array) -> Fragments:
    g, t = k.lane >> 2, k.lane & 3
    if not (format.input_packing == "quantized"):
        start = k.let(t * 16 + ((2 * g) ^ ((t & 2) * 4)))
        lines = [split(k, block.load(start + 64 * line, 2), 2) for line in range(8)]
        halves = (_LOW_HALVES, _HIGH_HALVES)
        return [
            [ptx.permute(k, lines[2 * c][i // 2], lines[2 * c + 1][i // 2], halves[i % 2])[0] for c in range(4)]
            for i in range(4)
        ]

    def plane(index: Expr) -> list[Expr]:
        return split(k, block.load(index * PANEL + (g ^ (2 * t)) * 4, 4), 4)

    if format.bits == 4:
        integers = [_from_nibbles(k, word) for word in plane(t)]
    elif format.bits == 8:
        integers = [_from_bytes(k, words) for words in zip(plane(2 * t), plane(2 * t + 1), strict=True)]
    else:
        extra = format.bits - 4
        low_bits = split(k, block.load((4 + (t * extra >> 2)) * PANEL + g * 4, 4), 4)
        place, mask = k.let((2 * t * extra) & 7), ((1 << extra) - 1 << 4 - extra) * 0x01010101
        integers = []
        for high, low in zip(plane(t), low_bits, strict=True):
            low = k.let(low >> place)
            lows = [(low << 4 - extra) & mask, (low << 4 - 2 * extra) & mask]
            words = [ptx.and_or(k, *parts)[0] for parts in zip((high << 4, high), [~0x0F0F0F0F] * 2, lows, strict=True)]
            integers.append(_from_bytes(k, words))
    pairs = split(k, block.load(format.scales_start + 2 * g, 2), 2)
    scales = [ptx.permute(k, pairs[i // 2], 0, (0x1010, 0x3232)[i % 2])[0] for i in range(4)]
    return [[ptx.multiply_halves(k, v, scale)[0] for v in own] for own, scale in zip(integers, scales, strict=True)]


def operand(fragments: Fragments, pair: int, step: int) -> list[Expr]:
    """The left-hand matrix for two of the lane's outputs and half of the group."""
    return [fragments[2 * pair + output][2 * step + chunk] for chunk in (0, 1) for output in (0, 1)]


def _from_nibbles(k: GpuBuilder, word: Expr) -> list[Expr]:
    words = [word, k.let(word >> 8)]
    low = [_affine(k, ptx.and_or(k, each, 0x000F000F, _MAGIC)[0], 0x3C00, 0xE408) for each in words]  # x - 1032
    high = [_affine(k, ptx.and_or(k, each, 0x00F000F0, _MAGIC)[0], 0x2C00, 0xD480) for each in words]  # x / 16 - 72
    return low + high


def _from_bytes(k: GpuBuilder, words: tuple[Expr, ...] | list[Expr]) -> list[Expr]:
    biased = [ptx.permute(k, word, _MAGIC, order)[0] for word in words for order in (0x5250, 0x5351)]
    return [_affine(k, each, 0x3C00, 0xE480) for each in biased]  # x - 1152


def _affine(k: GpuBuilder, halves: Expr, factor: int, offset: int) -> Expr:
    """`factor` and `offset` are the bits of float16 numbers; the offset is negative."""
    return ptx.fma_halves(k, halves, factor * 0x10001, tirx.const(offset * 0x10001 - 2**32, "int32"))[0]
