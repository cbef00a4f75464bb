"""Sign flips, which let vpmaddubsw multiply biased 8-bit weights exactly.

The instruction adds two neighbouring products in 16 bits. With weights up to 255, that can saturate only if the two
inputs have the same sign. Packing negates the second input of such a pair, and the kernel complements its weight:

    (255 - weight) * -input = weight * input - 255 * input

The record's offset takes the last term out again, along with the bias. A word has two pairs, and so four variants.
"""

from collections.abc import Iterator

from tvm import tirx

from gorgon.formats.weights import PANEL
from gorgon.formats.weights.planes import INPUT_WORDS
from gorgon.tir_kernels.cpu.isa.base import RECORD_SCALE
from gorgon.tir_kernels.dsl.arrays import Array
from gorgon.tir_kernels.dsl.builder import Builder
from gorgon.tir_kernels.dsl.expressions import Expr, as_int32, cast
from gorgon.tir_kernels.dsl.vector import sum_lanes

OFFSET_WORD = RECORD_SCALE + 1
PLACES_WORD = RECORD_SCALE + 2  # two words, with a byte for each input word: its variant times STRIDE
STRIDE = PANEL  # words from one variant to the next in a kernel's table

MASKS = tuple(map(as_int32, (0x00000000, 0x0000FF00, 0xFF000000, 0xFF00FF00)))  # what each variant complements


def write(k: Builder, values: Expr, record: Array) -> None:
    """Stores a group's int8 values, with their offset and their variants."""
    pairs = k.let(tirx.reinterpret(f"int16x{2 * INPUT_WORDS}", values))
    first = k.let((pairs << 8) >> 8)
    second = k.let(pairs >> 8)
    flipped = k.let(~(first ^ second) >> 15)  # all ones where the signs agree
    stored = k.let((second ^ flipped) - flipped)
    record[0] = tirx.reinterpret(f"int32x{INPUT_WORDS}", (first & 0xFF) | (stored << 8))
    # A weight carries a bias of 128, and its complement one of 127.
    record[OFFSET_WORD] = sum_lanes(k, cast(stored & flipped, "int32") - cast(first + stored, "int32") * 128)
    by_word = k.let(tirx.reinterpret(f"int32x{INPUT_WORDS}", flipped))
    variants = (by_word & 1) | ((by_word >> 16) & 2)
    record[PLACES_WORD] = tirx.reinterpret(f"int32x{INPUT_WORDS // 4}", cast(variants * STRIDE, "int8"))


def places(k: Builder, record: Array) -> Iterator[Expr]:
    """Yields, for each input word, where its variant lies in a table."""
    stored = record.pointer_to(PLACES_WORD, "uint8", INPUT_WORDS)
    for index in range(INPUT_WORDS):
        yield k.let(cast(stored[index], "int64"))
