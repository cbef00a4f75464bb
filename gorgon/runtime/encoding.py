"""One run of a library's encoder, which reads whole texts or images without a causal mask or a cache."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from gorgon.formats.manifest import SEGMENTS, SIZES, EncoderInfo


@dataclass(frozen=True)
class EncoderPass:
    """A ragged batch. A row attends to all the rows of its own segment, and to no others."""

    inputs: Mapping[str, np.ndarray]  # by the names under which the encoder declares them
    lengths: tuple[int, ...]  # the rows of each segment: a text, an image or a tile
    outputs: int  # the rows of the result, after any pooling or merging

    @property
    def sizes(self) -> dict[str, int]:
        """The sizes of the call, in the order of `SIZES`."""
        return dict.fromkeys(SIZES, 0) | {"rows": sum(self.lengths), "outputs": self.outputs}

    def arrays(self, encoder: EncoderInfo) -> dict[str, np.ndarray]:
        """Returns the first rows of each of the encoder's inputs, as it stores them. No kernel checks its bounds."""
        rows = sum(self.lengths)
        if not (0 < rows <= encoder.rows and 0 < self.outputs <= encoder.outputs and min(self.lengths) > 0):
            raise ValueError(f"segments of {self.lengths} rows with {self.outputs} outputs do not fit the encoder")
        stops = np.cumsum(self.lengths)
        given = {**self.inputs, SEGMENTS: np.column_stack([stops - self.lengths, stops]).repeat(self.lengths, axis=0)}
        arrays = {}
        for name, spec in encoder.inputs.items():
            shape = (self.outputs if name in encoder.output_inputs else rows, *spec.shape[1:])
            arrays[name] = np.ascontiguousarray(given[name], spec.dtype).reshape(shape)
        return arrays
