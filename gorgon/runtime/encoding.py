"""One run of a library's encoder, which reads whole texts or images without a causal mask or a cache."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np


@dataclass(frozen=True)
class EncoderPass:
    """A ragged batch. A row attends to all the rows of its own segment, and to no others."""

    inputs: Mapping[str, np.ndarray]  # by the names under which the encoder declares them
    lengths: tuple[int, ...]  # the rows of each segment: a text, an image or a tile
    outputs: int  # the rows of the result, after any pooling or merging
