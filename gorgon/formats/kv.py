"""The formats that cached keys and values are stored in. A new one is a class here, and a codec in each back end.

Pages never leave the device, so a format fixes only the arithmetic. Each back end chooses a page's layout.
"""

from abc import ABC, abstractmethod
from dataclasses import dataclass

import numpy as np

from gorgon.formats.weights.base import saturate

LARGEST_CODE = 127
LARGEST_SCALE = 515.5  # the last float16 whose product with every code float16 holds too


@dataclass(frozen=True)
class KvFormat(ABC):
    name: str

    @abstractmethod
    def encode(self, heads: np.ndarray) -> np.ndarray:
        """Returns what is stored of float32 [..., head size]."""

    @abstractmethod
    def decode(self, stored: np.ndarray) -> np.ndarray:
        """Returns the float32 [..., head size] that attention sees."""

    def hadamard_size(self, head_size: int) -> int:
        """Returns how many consecutive elements `spread` mixes. It is a power of two, and 1 if it mixes none."""
        return 1

    def spread(self, heads: np.ndarray) -> np.ndarray:
        """Applies a Hadamard transform to queries or keys, which spreads an outlier channel over the head.

        The transform is orthonormal, so no score changes.
        """
        size = self.hadamard_size(heads.shape[-1])
        if size == 1:
            return heads
        indices = np.arange(size)
        signs = (-1.0) ** np.bitwise_count(indices[:, None] & indices)
        sums = heads.reshape(-1, size) @ signs
        return sums.astype(np.float32).reshape(heads.shape) * np.float32(size**-0.5)


@dataclass(frozen=True)
class FloatKvFormat(KvFormat):
    """Rounds each element to `dtype`, and clamps those beyond its range."""

    dtype: str

    def encode(self, heads: np.ndarray) -> np.ndarray:
        return saturate(heads, self.dtype)

    def decode(self, stored: np.ndarray) -> np.ndarray:
        return stored.astype(np.float32)


@dataclass(frozen=True)
class Int8KvFormat(KvFormat):
    """Absmax quantisation to int8, with one float16 scale for each key and each value.

    Keys have outlier channels, which would take the whole range. They are spread first, as in QuaRot.
    """

    def hadamard_size(self, head_size: int) -> int:
        return head_size & -head_size  # the largest power of two that divides it

    def encode(self, heads: np.ndarray) -> np.ndarray:
        peaks = np.abs(heads).max(axis=-1, keepdims=True)
        scales = np.minimum(peaks * np.float32(1 / LARGEST_CODE), LARGEST_SCALE).astype(np.float16)
        factors = np.reciprocal(scales.astype(np.float32), out=np.zeros_like(peaks), where=scales > 0)
        stored = np.empty(heads.shape[:-1], [("codes", np.int8, heads.shape[-1:]), ("scale", np.float16, (1,))])
        ratios = np.nan_to_num(heads * factors)  # a NaN shows in the scale
        stored["codes"] = np.rint(np.clip(ratios, -LARGEST_CODE, LARGEST_CODE))
        stored["scale"] = scales
        return stored

    def decode(self, stored: np.ndarray) -> np.ndarray:
        return stored["codes"] * stored["scale"].astype(np.float32)


KV_FORMATS: dict[str, KvFormat] = {
    each.name: each for each in (FloatKvFormat("f32", "float32"), FloatKvFormat("f16", "float16"), Int8KvFormat("q8"))
}
KV_CACHES = ("auto", "f16", "q8")  # what a user may ask for
