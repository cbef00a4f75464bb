"""Takes the codes and scales out of GGUF's blocks, for the types that one of Gorgon's formats holds as they are.

The gguf package only gives floats, from which the codes could not be had back for certain.
"""

from collections.abc import Callable
from typing import TypeAlias

import numpy as np
from gguf import GGML_QUANT_SIZES
from gguf import GGMLQuantizationType as Kind

from gorgon.formats.weights import INTEGER_FORMATS, WEIGHT_FORMATS, Codes

# The codes, the scales and the lowest values of the groups. The first axis of each runs over the blocks.
_Fields: TypeAlias = tuple[np.ndarray, np.ndarray, np.ndarray | None]

_WIDER_FORMATS = ("q4", "q5", "q6", "q8")
_FLOAT_BITS = 16  # a type with that many for each weight is not quantised
_MXFP4_BIAS = 128  # of the exponent. It is one above E8M0's own, since the table's levels are doubled.


def is_repacked(kind: Kind) -> bool:
    return kind in _READERS


def weight_format(kind: Kind) -> str:
    """Names the format for a matrix of that type: one with the same codes, or else the next wider one."""
    if kind in _READERS:
        return _READERS[kind][0]
    weights, size = GGML_QUANT_SIZES[kind]
    if 8 * size >= _FLOAT_BITS * weights:
        return "f16"
    return next((name for name in _WIDER_FORMATS if WEIGHT_FORMATS[name].bytes_per_weight > size / weights), "q8")


def to_codes(kind: Kind, raw: np.ndarray) -> Codes:
    """Unpacks uint8 [..., rows, bytes of a row], of a type that `is_repacked`."""
    name, read = _READERS[kind]
    weights, size = GGML_QUANT_SIZES[kind]
    blocks = raw.shape[-1] // size
    with np.errstate(over="ignore", invalid="ignore"):  # the converter refuses scales that are not finite, by name
        codes, scales, lowest = read(np.ascontiguousarray(raw).reshape(-1, size))
        offsets = None if lowest is None else lowest + scales * 2 ** (INTEGER_FORMATS[name].bits - 1)

    def by_row(parameters: np.ndarray) -> np.ndarray:
        return parameters.reshape(*raw.shape[:-1], blocks * parameters.shape[1])

    codes = codes.reshape(*raw.shape[:-1], blocks * weights)
    return Codes(name, codes, by_row(scales), None if offsets is None else by_row(offsets))


def _half(blocks: np.ndarray, start: int) -> np.ndarray:
    return blocks[:, start : start + 2].view(np.float16).astype(np.float32)


def _fields(data: np.ndarray, width: int, run: int) -> np.ndarray:
    """Splits bytes into fields of `width` bits. Each `run` of bytes gives its lowest fields first, then the next."""
    runs = np.ascontiguousarray(data).reshape(-1, run)
    fields = np.stack([(runs >> start) & (2**width - 1) for start in range(0, 8, width)], axis=1)
    return fields.reshape(len(data), data.shape[1] * 8 // width)


def _five_bit_codes(data: np.ndarray) -> np.ndarray:
    """Reads four bytes of top bits, and the nibbles after them."""
    return _fields(data[:, 4:], 4, run=16) | np.unpackbits(data[:, :4], axis=1, bitorder="little") * 16


def _q4_0(blocks: np.ndarray) -> _Fields:
    return _fields(blocks[:, 2:], 4, run=16), _half(blocks, 0), None


def _q4_1(blocks: np.ndarray) -> _Fields:
    return _fields(blocks[:, 4:], 4, run=16), _half(blocks, 0), _half(blocks, 2)


def _q5_0(blocks: np.ndarray) -> _Fields:
    return _five_bit_codes(blocks[:, 2:]), _half(blocks, 0), None


def _q5_1(blocks: np.ndarray) -> _Fields:
    return _five_bit_codes(blocks[:, 4:]), _half(blocks, 0), _half(blocks, 2)


def _q8_0(blocks: np.ndarray) -> _Fields:
    return blocks[:, 2:] ^ 0x80, _half(blocks, 0), None


def _k_parameters(blocks: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Reads the first 16 bytes of a Q4_K or Q5_K block: two float16 factors, then eight 6-bit multipliers of each.

    The first four multipliers have a byte each. The others have a nibble, and the top two bits of those bytes.
    """

    def multipliers(own_bytes: np.ndarray, nibbles: np.ndarray) -> np.ndarray:
        return np.concatenate([own_bytes & 0x3F, (own_bytes >> 6) * 16 | nibbles], axis=1)

    scales = _half(blocks, 0) * multipliers(blocks[:, 4:8], blocks[:, 12:16] & 0x0F)
    depths = _half(blocks, 2) * multipliers(blocks[:, 8:12], blocks[:, 12:16] >> 4)
    return scales, -depths


def _q4_k(blocks: np.ndarray) -> _Fields:
    return _fields(blocks[:, 16:], 4, run=32), *_k_parameters(blocks)


def _q5_k(blocks: np.ndarray) -> _Fields:
    codes = _fields(blocks[:, 48:], 4, run=32) | _fields(blocks[:, 16:48], 1, run=32) * 16
    return codes, *_k_parameters(blocks)


def _q6_k(blocks: np.ndarray) -> _Fields:
    codes = _fields(blocks[:, :128], 4, run=64) | _fields(blocks[:, 128:192], 2, run=32) * 16
    return codes, _half(blocks, 208) * blocks[:, 192:208].view(np.int8), None


def _iq4_xs(blocks: np.ndarray) -> _Fields:
    multipliers = _fields(blocks[:, 4:8], 4, run=1) | _fields(blocks[:, 2:4], 2, run=1) * 16
    return _fields(blocks[:, 8:], 4, run=16), _half(blocks, 0) * (multipliers.view(np.int8) - 32), None


def _mxfp4(blocks: np.ndarray) -> _Fields:
    scales = np.ldexp(np.float32(1), blocks[:, :1].astype(np.int32) - _MXFP4_BIAS)
    return _fields(blocks[:, 1:], 4, run=16), scales, None


_READERS: dict[Kind, tuple[str, Callable[[np.ndarray], _Fields]]] = {
    Kind.Q4_0: ("q4", _q4_0),
    Kind.Q5_0: ("q5", _q5_0),
    Kind.Q8_0: ("q8", _q8_0),
    Kind.Q4_1: ("q4_offset", _q4_1),
    Kind.Q5_1: ("q5_offset", _q5_1),
    Kind.Q4_K: ("q4_offset", _q4_k),
    Kind.Q5_K: ("q5_offset", _q5_k),
    Kind.Q6_K: ("q6_halves", _q6_k),
    Kind.IQ4_NL: ("iq4", _q4_0),
    Kind.IQ4_XS: ("iq4", _iq4_xs),
    Kind.MXFP4: ("mxfp4", _mxfp4),
}
