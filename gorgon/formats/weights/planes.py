"""How a block stores the codes of 32 outputs and 32 inputs, in as many planes as a code has bits.

A plane is one int32 word for each output. An "input word" is the four bytes that hold the codes of four consecutive
inputs, so a group has eight of them.

  8 bits     Eight planes, one for each input word.
  4 bits     Four planes. Plane i holds input word 2i in its low nibbles and 2i + 1 in its high ones.
  5, 6 bits  The codes' high nibbles lie as those of 4 bits do. One or two more planes hold the bits below them,
             starting with input word 0 in each byte's lowest bits.
"""

import numpy as np

QUANTIZED_GROUP = 32  # inputs in a block
INPUT_WORDS = QUANTIZED_GROUP // 4
NIBBLE_PLANES = INPUT_WORDS // 2
EACH_BYTE = 0x01010101


def to_planes(words: np.ndarray, bits: int) -> np.ndarray:
    """Squeezes uint32 [panel, group, input word, output] into `bits` planes along the third axis."""
    if bits == 8:
        return words
    if bits == 4:
        return _squeeze(words, 4)
    low_bits = bits - 4
    high = (words >> low_bits) & _mask(4)
    return np.concatenate([_squeeze(high, 4), _squeeze(words & _mask(low_bits), low_bits)], axis=2)


def from_planes(planes: np.ndarray, bits: int) -> np.ndarray:
    """Undoes `to_planes`."""
    if bits == 8:
        return planes
    low_bits = bits - 4
    words = _unsqueeze(planes[:, :, :NIBBLE_PLANES], 4) << low_bits
    return words | _unsqueeze(planes[:, :, NIBBLE_PLANES:], low_bits) if low_bits else words


def _mask(width: int) -> int:
    return (2**width - 1) * EACH_BYTE


def _squeeze(fields: np.ndarray, width: int) -> np.ndarray:
    """Puts the fields of consecutive input words, each `width` bits wide, side by side in each byte."""
    count = 8 // width
    planes = fields[:, :, ::count]
    for place in range(1, count):
        planes = planes | fields[:, :, place::count] << (place * width)
    return planes


def _unsqueeze(planes: np.ndarray, width: int) -> np.ndarray:
    fields = [(planes >> start) & _mask(width) for start in range(0, 8, width)]
    return np.stack(fields, axis=3).reshape(*planes.shape[:2], INPUT_WORDS, -1)
