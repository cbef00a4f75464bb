"""An encoder's operators. None of them reads the loop's state, since the host passes all geometry as tensors."""

from dataclasses import dataclass

import numpy as np

from gorgon.formats.weights import WeightFormat
from gorgon.tir_kernels.ops.base import Arrays, Operand, Operands, Operator, rows_of
from gorgon.tir_kernels.ops.linear import packed_weight
from gorgon.tir_kernels.ops.maths import softmax
from gorgon.tir_kernels.ops.norms import rms_normed

# The fields of `segments`, which gives each row the first row of its segment and the row after the last.
START = 0
STOP = 1


@dataclass(frozen=True)
class Heads:
    """Describes a joint projection: the heads of the queries, then those of the keys, then those of the values."""

    queries: int
    kv: int
    size: int

    @property
    def group(self) -> int:
        """The number of query heads that share one K/V head."""
        return self.queries // self.kv

    @property
    def count(self) -> int:
        return self.queries + 2 * self.kv

    @property
    def width(self) -> int:
        return self.count * self.size

    @property
    def label(self) -> str:
        return f"{self.queries}_{self.kv}x{self.size}"

    def split(self, projected: np.ndarray) -> list[np.ndarray]:
        """Returns the queries, the keys and the values, each as [row, head, element]."""
        heads = projected.astype(float).reshape(len(projected), self.count, self.size)
        return np.split(heads, [self.queries, self.queries + self.kv], axis=1)


@dataclass(frozen=True)
class DenseAttention(Operator):
    """Grouped-query attention without a causal mask or a cache. A row sees all the rows of its own segment."""

    name = "dense_attention"
    heads: Heads
    scale: float

    @property
    def inputs(self) -> Operands:
        return {"projected": rows_of(self.heads.width), "segments": Operand(("rows", 2), "int32")}

    @property
    def outputs(self) -> Operands:
        return {"result": rows_of(self.heads.queries * self.heads.size)}

    @property
    def label(self) -> str:
        return f"dense_attention_{self.heads.label}"

    def reference(self, projected: np.ndarray, segments: np.ndarray) -> Arrays:
        queries, *shared = self.heads.split(projected)
        keys, values = (part.repeat(self.heads.group, axis=1) for part in shared)
        result = np.empty(queries.shape)
        for row, (start, stop) in enumerate(segments):
            scores = np.einsum("he,khe->hk", queries[row], keys[start:stop]) * self.scale
            result[row] = np.einsum("hk,khe->he", softmax(scores), values[start:stop])
        return {"result": result.reshape(len(projected), -1)}


@dataclass(frozen=True)
class PrepareHeads(Operator):
    """Applies RMSNorm to each head of a joint projection, and then RoPE to those of the queries and the keys.

    RoPE cuts a head into `rope_parts`, and turns each element of a part's first half with its like in the second.
    """

    name = "prepare_heads"
    heads: Heads
    rope_parts: int = 0  # 0 without RoPE
    epsilon: float | None = None  # of the norms, or None without any
    norms_values: bool = False  # which have no gain

    @property
    def inputs(self) -> Operands:
        size = self.heads.size
        inputs = {"x": rows_of(self.heads.width)}
        if self.epsilon is not None:
            inputs |= {"query_gain": Operand((size,)), "key_gain": Operand((size,))}
        if self.rope_parts:
            inputs["cos_sin"] = Operand(("rows", 2, size // 2))
        return inputs

    @property
    def outputs(self) -> Operands:
        return {"projected": rows_of(self.heads.width)}

    @property
    def label(self) -> str:
        return f"prepare_heads_{self.heads.label}"

    def reference(self, x: np.ndarray, cos_sin: np.ndarray | None = None, **gains: np.ndarray) -> Arrays:
        queries, keys, values = self.heads.split(x)
        if self.epsilon is not None:
            queries = rms_normed(queries, self.epsilon) * gains["query_gain"]
            keys = rms_normed(keys, self.epsilon) * gains["key_gain"]
            values = rms_normed(values, self.epsilon) if self.norms_values else values
        turned = np.concatenate([queries, keys], axis=1)
        if cos_sin is not None:
            cos, sin = np.moveaxis(cos_sin.reshape(len(x), 2, 1, self.rope_parts, -1), 1, 0)
            first, second = np.moveaxis(turned.reshape(*turned.shape[:2], self.rope_parts, 2, -1), 3, 0)
            turned = np.stack([first * cos - second * sin, second * cos + first * sin], axis=3).reshape(turned.shape)
        return {"projected": np.concatenate([turned, values], axis=1).reshape(x.shape)}


@dataclass(frozen=True)
class AxialRopeTable(Operator):
    """Gives RoPE's cosines and sines, where each axis of a row's coordinates turns an equal share of the pairs."""

    name = "axial_rope_table"
    axes: int
    axis_pairs: int
    theta: float

    @property
    def inputs(self) -> Operands:
        return {"coordinates": Operand(("rows", self.axes), "int32")}

    @property
    def outputs(self) -> Operands:
        return {"cos_sin": Operand(("rows", 2, self.axes * self.axis_pairs))}

    def reference(self, coordinates: np.ndarray) -> Arrays:
        frequencies = (self.theta ** (-np.arange(self.axis_pairs) / self.axis_pairs)).astype(np.float32)
        angles = (coordinates.astype(np.float32)[..., None] * frequencies).reshape(len(coordinates), -1).astype(float)
        return {"cos_sin": np.stack([np.cos(angles), np.sin(angles)], axis=1)}


@dataclass(frozen=True)
class Lookup(Operator):
    """Sums the entries of a packed table that each row's ids name, perhaps with weights.

    A negative id adds nothing, and one past the end reads the last entry.
    """

    name = "lookup"
    format: WeightFormat
    entries: int
    width: int
    taps: int = 1  # ids in a row
    weighted: bool = False

    @property
    def inputs(self) -> Operands:
        inputs = {
            "ids": Operand(("rows", self.taps), "int32"),
            "table": packed_weight(self.format, self.entries, self.width),
        }
        return {**inputs, "weights": rows_of(self.taps)} if self.weighted else inputs

    @property
    def outputs(self) -> Operands:
        return {"result": rows_of(self.width)}

    @property
    def label(self) -> str:
        return f"lookup_{self.format.name}_{self.entries}x{self.width}"

    def reference(self, ids: np.ndarray, table: np.ndarray, weights: np.ndarray | float = 1.0) -> Arrays:
        entries = self.format.decode(table)[ids.clip(0, self.entries - 1), : self.width].astype(float)
        return {"result": np.einsum("rt,rtw->rw", (ids >= 0) * weights, entries)}


@dataclass(frozen=True)
class GatherRows(Operator):
    """Makes each output of the rows that its indices name, side by side or averaged. A negative index gives zeros."""

    name = "gather_rows"
    width: int
    count: int  # of rows in an output
    mean: bool = False

    @property
    def inputs(self) -> Operands:
        return {"x": rows_of(self.width), "indices": Operand(("outputs", self.count), "int32")}

    @property
    def outputs(self) -> Operands:
        return {"result": Operand(("outputs", self.width if self.mean else self.count * self.width))}

    @property
    def label(self) -> str:
        return f"{'pool' if self.mean else 'gather'}_rows_{self.count}x{self.width}"

    def reference(self, x: np.ndarray, indices: np.ndarray) -> Arrays:
        rows = np.where(indices[:, :, None] >= 0, x[indices].astype(float), 0)
        return {"result": rows.mean(axis=1) if self.mean else rows.reshape(len(indices), -1)}
