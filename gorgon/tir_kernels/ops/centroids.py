"""A drafter's output layer whose tokens are clustered, so that only the likeliest clusters' rows are read."""

from dataclasses import dataclass

import numpy as np

from gorgon.formats.weights import PANEL, WeightFormat
from gorgon.support.arithmetic import round_up
from gorgon.tir_kernels.ops.base import Arrays, Operand, Operands, Operator, rows_of
from gorgon.tir_kernels.ops.linear import packed_weight


@dataclass(frozen=True)
class CentroidLogits(Operator):
    """Returns the logits of the tokens of each row's chosen centroids, and those tokens.

    Each centroid has `size` consecutive rows of the weight, and `vocabulary` has the token of each row. A back end may
    round x, as for a matmul. The tokens' padding is undefined.
    """

    name = "centroid_logits"
    format: WeightFormat
    centroids: int
    top_k: int
    size: int
    width: int  # of x

    @property
    def entries(self) -> int:
        return self.centroids * self.size

    @property
    def candidates(self) -> int:
        return self.top_k * self.size

    @property
    def inputs(self) -> Operands:
        return {
            "x": rows_of(self.width),
            "chosen": Operand(("rows", self.top_k), "int32"),
            "weight": packed_weight(self.format, self.entries, self.width),
            "vocabulary": Operand((round_up(self.entries, PANEL),), "int32"),
        }

    @property
    def outputs(self) -> Operands:
        tokens = Operand(("rows", round_up(self.candidates, PANEL)), "int32")
        return {"logits": rows_of(self.candidates), "tokens": tokens}

    @property
    def label(self) -> str:
        return f"centroid_logits_{self.format.name}_{self.top_k}x{self.size}x{self.width}"

    def reference(self, x: np.ndarray, chosen: np.ndarray, weight: np.ndarray, vocabulary: np.ndarray) -> Arrays:
        entries = (chosen[:, :, None] * self.size + np.arange(self.size)).reshape(len(x), -1)
        vectors = self.format.decode(weight)[entries, : self.width]
        tokens = np.ma.masked_all((len(x), round_up(self.candidates, PANEL)), np.int32)
        tokens[:, : self.candidates] = vocabulary[entries]
        return {"logits": np.einsum("rcw,rw->rc", vectors, x.astype(float)), "tokens": tokens}
