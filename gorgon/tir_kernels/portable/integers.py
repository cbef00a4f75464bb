"""Reads the codes out of a block of an `IntegerFormat`, four bytes to a lane."""

from collections.abc import Callable, Sequence

from gorgon.formats.weights import PANEL
from gorgon.formats.weights.integers import IntegerFormat
from gorgon.formats.weights.planes import EACH_BYTE, NIBBLE_PLANES
from gorgon.tir_kernels.dsl.arrays import Array
from gorgon.tir_kernels.dsl.builder import Builder
from gorgon.tir_kernels.dsl.expressions import Expr, Index, as_int32, bits


def nibbles(words: Expr, high: bool) -> Expr:
    """Returns the low or the high half of each byte."""
    return ((words >> 4) if high else words) & (0x0F * EACH_BYTE)


def input_word(
    format: IntegerFormat,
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


def look_up(k: Builder, codes: Expr, table: Sequence[int]) -> Expr:
    """Replaces each byte, a code of 4 bits, with its unsigned entry in the table. Each bit halves the candidates."""
    codes = k.let(codes)

    def has_bit(bit: int) -> Expr:
        ones = bits((codes >> bit) & EACH_BYTE, "uint32")  # a signed product would overflow
        return k.let(bits(ones * 0xFF, "int32"))

    entries = [as_int32(entry * EACH_BYTE) for entry in table]
    is_odd = has_bit(0)
    candidates = [(is_odd & (even ^ odd)) ^ even for even, odd in zip(entries[::2], entries[1::2], strict=True)]
    for bit in range(1, 4):
        is_set = has_bit(bit)
        pairs = zip(map(k.let, candidates[::2]), candidates[1::2], strict=True)
        candidates = [(is_set & (low ^ high)) ^ low for low, high in pairs]
    return candidates[0]


def _move_field(words: Expr, start: int, width: int, target: int) -> Expr:
    """In each byte, moves `width` bits from `start` to `target` and clears the others."""
    if target > start:
        words = words << (target - start)
    elif target < start:
        words = words >> (start - target)
    return words & as_int32(((2**width - 1) << target) * EACH_BYTE)
