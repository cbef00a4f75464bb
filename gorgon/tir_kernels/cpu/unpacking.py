"""Reads a block of quantised weights, as layout.py describes it."""

from gorgon.formats.weights.layout import PANEL, WeightFormat
from gorgon.tir_kernels.cpu.isa import Isa
from gorgon.tir_kernels.dsl.builder import Array, Expr


def weight_word(isa: Isa, format: WeightFormat, block: Array, index: int, column: Expr, lanes: int) -> Expr:
    """Inputs 4 * index onwards of `lanes` outputs: in each lane, four biased values of `isa.decoded_bits`."""

    def plane(word: int) -> Expr:
        return block.load(word * PANEL + column, lanes)

    if format.bits == 8:
        return plane(index)
    if format.bits == 4:
        return isa.nibbles(plane(index // 2), high=index % 2 == 1)
    extra, top = format.bits - 4, isa.decoded_bits(format) - 4
    word, place = divmod(index * extra, 8)
    return _field(plane(index // 2), index % 2 * 4, 4, top) | _field(plane(4 + word), place, extra, top - extra)


def _field(words: Expr, start: int, width: int, target: int) -> Expr:
    """In each byte, `width` bits moved from `start` to `target`, and zeros elsewhere."""
    mask = ((1 << width) - 1 << target) * 0x01010101
    moved = words if start == target else words << target - start if target > start else words >> start - target
    return moved & (mask - 2**32 if mask >= 2**31 else mask)
