"""Reads the integers out of a block of `SymmetricFormat`, four bytes to a lane."""

from collections.abc import Callable

from gorgon.formats.weights import PANEL
from gorgon.formats.weights.planes import NIBBLE_PLANES
from gorgon.formats.weights.symmetric import SymmetricFormat
from gorgon.tir_kernels.dsl.arrays import Array
from gorgon.tir_kernels.dsl.expressions import Expr, Index, as_int32

_EACH_BYTE = 0x01010101


def nibbles(words: Expr, high: bool) -> Expr:
    """Returns the low or the high half of each byte."""
    return ((words >> 4) if high else words) & (0x0F * _EACH_BYTE)


def input_word(
    format: SymmetricFormat,
    block: Array,
    index: int,
    column: Index,
    lanes: int,
    decoded_bits: int,
    take_nibbles: Callable[[Expr, bool], Expr] = nibbles,
) -> Expr:
    """Returns input word `index` of `lanes` outputs from `column` on. Each byte is a biased integer of that width."""

    def plane(number: int) -> Expr:
        return block.load(number * PANEL + column, lanes)

    if format.bits == 8:
        return plane(index)
    number, is_high = divmod(index, 2)
    if format.bits == 4:
        return take_nibbles(plane(number), bool(is_high))
    nibble_target = decoded_bits - 4
    nibble = _move_field(plane(number), start=4 * is_high, width=4, target=nibble_target)
    low_width = format.bits - 4
    low_plane, low_start = divmod(index * low_width, 8)
    low = _move_field(plane(NIBBLE_PLANES + low_plane), low_start, low_width, target=nibble_target - low_width)
    return nibble | low


def _move_field(words: Expr, start: int, width: int, target: int) -> Expr:
    """In each byte, moves `width` bits from `start` to `target` and clears the others."""
    if target > start:
        words = words << (target - start)
    elif target < start:
        words = words >> (start - target)
    return words & as_int32(((2**width - 1) << target) * _EACH_BYTE)
