"""Looks up the levels of 4-bit codes in registers, four at a time, with the codes as the selectors of `ptx.permute`.

That instruction chooses among eight bytes, so a table is looked up by halves. A selector whose top bit is set gives the
chosen byte's sign instead, and so a zero if all eight bytes are below 128.
"""

from collections.abc import Sequence

import numpy as np

from gorgon.formats.weights.planes import EACH_BYTE
from gorgon.tir_kernels.cuda import ptx
from gorgon.tir_kernels.dsl.builder import Builder
from gorgon.tir_kernels.dsl.expressions import Expr, as_int32, constant
from gorgon.tir_kernels.gpu.decoders import BYTE_BIAS, as_words

_HALF_TABLE = 8  # levels
_TOP_BIT_OF_FOUR_NIBBLES = 0x8888
_LOW_BITS_OF_EACH_NIBBLE = 0x77777777
_SIGN_OF_EACH_HALF = as_int32(0x80008000)
# The nibble in each half of a word that has a code of the input pairs (0, 2), (1, 3), (4, 6) and (5, 7).
_NIBBLES_OF_PAIRS = (0, 2, 1, 3)
# This selector takes byte 0 of each of two words, and puts a zero below each. Adding the next moves on to byte 1.
_BYTES_AS_HIGH_BYTES = 0x4808
_NEXT_BYTES = 0x1010


def has_signed_halves(table: Sequence[int]) -> bool:
    """Returns whether the levels in each half of the table have one sign, and magnitudes below 128."""
    return all(not min(levels) < 0 < max(levels) and -BYTE_BIAS not in levels for levels in _halves(table))


def biased_levels(k: Builder, table: Sequence[int], codes: Expr) -> Expr:
    """Returns level + 128 as a byte, for each of the four lowest nibbles. The table `has_signed_halves`.

    Each code finds a magnitude in its own half of the table and a zero in the other, so the results can be added.
    """
    total = constant(as_int32(BYTE_BIAS * EACH_BYTE), "int32")
    for levels, selectors in zip(_halves(table), (codes, codes ^ _TOP_BIT_OF_FOUR_NIBBLES), strict=True):
        magnitudes = _look_up(k, [abs(level) for level in levels], selectors)
        combine = ptx.wrapping_subtract if min(levels) < 0 else ptx.wrapping_add
        [total] = combine(k, total, magnitudes)
    return total


def is_small_float(table: Sequence[int]) -> bool:
    """Returns whether a code's top bit is a sign, and each level is a float16 whose low byte is zero, as in FP4."""
    positive, negative = _halves(table)
    is_mirrored = all(level >= 0 and mirror == -level for level, mirror in zip(positive, negative, strict=True))
    return is_mirrored and not _float16_bytes(positive)[:, 0].any()


def small_floats(k: Builder, table: Sequence[int], word: Expr) -> list[Expr]:
    """Returns the four pairs of float16 levels that a word's codes stand for. The table `is_small_float`."""
    high_bytes = _float16_bytes(table[:_HALF_TABLE])[:, 1].tolist()
    unsigned = k.let(word & _LOW_BITS_OF_EACH_NIBBLE)
    magnitudes = [_look_up(k, high_bytes, codes) for codes in (unsigned, unsigned >> 16)]
    pairs = []
    for nibble in _NIBBLES_OF_PAIRS:
        [pair] = ptx.permute(k, *magnitudes, _BYTES_AS_HIGH_BYTES + nibble * _NEXT_BYTES)
        [signed] = ptx.and_or(k, word << (12 - 4 * nibble), _SIGN_OF_EACH_HALF, pair)
        pairs.append(signed)
    return pairs


def _look_up(k: Builder, entries: Sequence[int], selectors: Expr) -> Expr:
    first, second = as_words(entries)
    [held] = ptx.hold_constant(k, first)  # only one of the two can be an immediate
    return ptx.permute(k, held, second, selectors)[0]


def _halves(table: Sequence[int]) -> tuple[Sequence[int], Sequence[int]]:
    return table[:_HALF_TABLE], table[_HALF_TABLE:]


def _float16_bytes(levels: Sequence[int]) -> np.ndarray:
    """Returns the low and the high byte of each."""
    return np.array(levels, "<f2").view(np.uint8).reshape(-1, 2)
