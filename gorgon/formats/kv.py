"""The formats that cached keys and values are stored in. A new one is a class here, and a codec in each back end.

Pages never leave the device, so a format fixes only the arithmetic. Each back end chooses a page's layout.
"""

from abc import ABC, abstractmethod
from dataclasses import dataclass

import numpy as np

from gorgon.formats.weights.base import saturate


@dataclass(frozen=True)
class KvFormat(ABC):
    name: str

    @abstractmethod
    def encode(self, heads: np.ndarray) -> np.ndarray:
        """Returns what is stored of float32 [..., head size]."""

    @abstractmethod
    def decode(self, stored: np.ndarray) -> np.ndarray:
        """Returns the float32 [..., head size] that attention sees."""


@dataclass(frozen=True)
class FloatKvFormat(KvFormat):
    """Rounds each element to `dtype`, and clamps those beyond its range."""

    dtype: str

    def encode(self, heads: np.ndarray) -> np.ndarray:
        return saturate(heads, self.dtype)

    def decode(self, stored: np.ndarray) -> np.ndarray:
        return stored.astype(np.float32)


KV_FORMATS: dict[str, KvFormat] = {
    each.name: each for each in (FloatKvFormat("f32", "float32"), FloatKvFormat("f16", "float16"))
}
KV_CACHES = ("auto", "f16")  # what a user may ask for
