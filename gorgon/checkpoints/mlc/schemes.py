"""MLC's quantisations, as far as they decide how a weight is stored."""

from dataclasses import dataclass

import numpy as np

_WORD_BITS = 32


@dataclass(frozen=True)
class GroupScheme:
    """A group of inputs shares one scale. Codes fill a uint32 from its low bits, and none straddles two words."""

    bits: int
    group_size: int
    transposed: bool = False  # linear layers, but not embeddings or experts, are stored as [inputs, outputs]

    @property
    def words_per_group(self) -> int:
        return self.group_size // (_WORD_BITS // self.bits)

    def decode(self, words: np.ndarray, scales: np.ndarray) -> np.ndarray:
        """Returns [rows, groups * group_size] from words [rows, groups * words_per_group] and scales [rows, groups]."""
        shifts = np.arange(_WORD_BITS // self.bits, dtype=np.uint32) * self.bits
        codes = (words[..., None] >> shifts) & (2**self.bits - 1)
        zero_point = 2 ** (self.bits - 1) - 1
        values = (codes.astype(np.float32) - zero_point).reshape(*scales.shape, self.group_size) * scales[..., None]
        return values.reshape(len(scales), scales.shape[1] * self.group_size)


_INT3 = GroupScheme(bits=3, group_size=40)
_INT3_TRANSPOSED = GroupScheme(bits=3, group_size=40, transposed=True)
_INT4 = GroupScheme(bits=4, group_size=32)
_INT4_TRANSPOSED = GroupScheme(bits=4, group_size=32, transposed=True)

# None stands for floats. The index gives the type of the floats and of the scales.
SCHEMES: dict[str, GroupScheme | None] = {
    "q0f16": None,
    "q0bf16": None,
    "q0f32": None,
    "q3f16_0": _INT3_TRANSPOSED,
    "q3f16_1": _INT3,
    "q4f16_0": _INT4_TRANSPOSED,
    "q4f16_1": _INT4,
    "q4f16_2": _INT4,  # with floats for the embedding and the output layer
    "q4bf16_0": _INT4_TRANSPOSED,
    "q4bf16_1": _INT4,
    "q4f32_1": _INT4,
}
