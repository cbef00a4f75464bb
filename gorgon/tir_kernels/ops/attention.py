"""Grouped-query attention (GQA) over a paged K/V cache, under the mask of a draft tree.

A layer is `RopeAndStore` and then `PagedAttention`. After a step, `CommitKv` moves the accepted rows into place.
"""

from dataclasses import dataclass
from typing import Literal, TypeAlias

import numpy as np

from gorgon.formats.kv import KvFormat
from gorgon.formats.state import PAGE, Place
from gorgon.formats.weights import InputPacking
from gorgon.tir_kernels.ops.base import UNITS, Arrays, Operand, Operands, Operator, rows_of
from gorgon.tir_kernels.ops.linear import packed_rows
from gorgon.tir_kernels.ops.maths import sigmoid, soft_cap, softmax
from gorgon.tir_kernels.ops.norms import rms_normed
from gorgon.tir_kernels.ops.step import Step

KEYS = 0
VALUES = 1

# What a layer's joint projection holds. With "qk" the keys' projection is the values' too. With "q" the layer stores
# nothing, and attends over what another layer stored.
Projected: TypeAlias = Literal["qkv", "qk", "q"]


@dataclass(frozen=True)
class QueryGrowth:
    """Llama 4's attention temperature: queries are scaled by 1 + beta * log(1 + position // period)."""

    beta: float
    period: int


@dataclass(frozen=True)
class CacheShape:
    """Describes the K/V cache that a group of layers shares."""

    layers: int
    heads: int  # of queries
    kv_heads: int
    head_size: int
    format: KvFormat
    window: int = 0  # how many positions a row sees, its own included; 0 for all
    table: str = "page_table"  # the tensor of the loop's state that lists a sequence's pages
    window_from: Place = Place.POSITION  # the field of a row's place from which its window reaches back
    causal: bool = False  # whether even the rows of an image see no later ones

    @property
    def group(self) -> int:
        """The number of query heads that share one K/V head."""
        return self.heads // self.kv_heads

    @property
    def query_width(self) -> int:
        return self.heads * self.head_size

    @property
    def kv_width(self) -> int:
        return self.kv_heads * self.head_size

    def pages(self, updated: bool = False) -> Operand:
        """Returns the cache as an operand: [page, layer, K/V head, keys or values, cell, element]."""
        return Operand((UNITS, self.layers, self.kv_heads, 2, PAGE, self.head_size), updated=updated, opaque=True)

    def projection_width(self, gated: bool, parts: Projected = "qkv") -> int:
        """Returns the width of the joint projection: the queries, each followed by any gate; the keys; the values."""
        return (2 if gated else 1) * self.query_width + (len(parts) - 1) * self.kv_width

    def split_projection(self, projected: np.ndarray, gated: bool, parts: Projected = "qkv") -> Arrays:
        """Returns the queries, any gates, the keys and the values, each as [row, head, element]."""
        heads = projected.reshape(len(projected), -1, self.head_size)
        first_key = (2 if gated else 1) * self.heads
        front, keys, values = np.split(heads, [first_key, first_key + self.kv_heads], axis=1)
        if parts == "qk":
            values = keys
        if gated:
            return {"queries": front[:, 0::2], "gates": front[:, 1::2], "keys": keys, "values": values}
        return {"queries": front, "keys": keys, "values": values}

    def locate(self, step: Step, row: int, cells: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Returns the page that holds each of those cells of the row's sequence, and the offset in that page."""
        table = getattr(step, self.table)[step.row_place[row, Place.SLOT]]
        return table[cells // PAGE], cells % PAGE


@dataclass(frozen=True)
class RopeAndStore(Operator):
    """Splits the joint projection, writes each row's key and value to its cell, and returns the scaled queries.

    Each head of the queries and keys first gets an RMSNorm if there is an epsilon, and then rotary position embedding
    (RoPE), which pairs element i with element i + pairs, and last the format's `spread`.

    A row whose cell is -1 stores nothing.
    """

    name = "rope_and_store"
    scalars = ("layer",)
    reads_state = True
    cache: CacheShape
    pairs: int  # of elements that are rotated in each head; 0 for no RoPE
    scale: float  # of the queries, and so of the scores
    norm_epsilon: float | None = None
    gated: bool = False  # whether each query is followed by a gate, which `GateHeads` reads
    parts: Projected = "qkv"
    norms_values: bool = False  # whether each head of the values gets an RMSNorm too, which has no weight
    growth: QueryGrowth | None = None

    @property
    def stores(self) -> bool:
        return self.parts != "q"

    @property
    def inputs(self) -> Operands:
        inputs = {"projected": rows_of(self.cache.projection_width(self.gated, self.parts))}
        if self.pairs:
            inputs["cos_sin"] = Operand(("rows", 2, self.pairs))
        if self.norm_epsilon is not None:
            inputs["query_norm"] = Operand((self.cache.head_size,))
        if self.norm_epsilon is not None and self.stores:
            inputs["key_norm"] = Operand((self.cache.head_size,))
        if self.stores:
            inputs["pages"] = self.cache.pages(updated=True)
        return inputs

    @property
    def outputs(self) -> Operands:
        return {"queries": rows_of(self.cache.query_width)}

    @property
    def label(self) -> str:
        name = "rope_and_store" if self.stores else "rope_queries"
        return f"{name}_{self.cache.heads}x{self.cache.head_size}"

    def reference(
        self,
        step: Step,
        layer: int,
        projected: np.ndarray,
        pages: np.ndarray | None = None,
        cos_sin: np.ndarray | None = None,
        query_norm: np.ndarray | None = None,
        key_norm: np.ndarray | None = None,
    ) -> Arrays:
        cache = self.cache
        parts = cache.split_projection(projected, self.gated, self.parts)
        if pages is not None:
            keys = self._prepare(parts["keys"], key_norm, cos_sin)
            values = parts["values"]
            if self.norms_values and self.norm_epsilon is not None:
                values = rms_normed(values, self.norm_epsilon)
            stored = cache.format.decode(cache.format.encode(np.stack([keys, values], axis=2).astype(np.float32)))
            for row, cell in enumerate(step.row_place[: step.rows, Place.CELL]):
                if cell >= 0:
                    page, offset = cache.locate(step, row, cell)
                    pages[page, layer, :, :, offset] = stored[row]

        queries = self.scale * self._prepare(parts["queries"], query_norm, cos_sin).reshape(step.rows, -1)
        if self.growth:
            periods = step.row_place[: step.rows, Place.POSITION, None] // self.growth.period
            queries = queries * (1 + self.growth.beta * np.log1p(periods))
        return {"queries": queries}

    def _prepare(self, heads: np.ndarray, norm: np.ndarray | None, cos_sin: np.ndarray | None) -> np.ndarray:
        if self.norm_epsilon is not None:
            heads = rms_normed(heads, self.norm_epsilon) * norm
        return self.cache.format.spread(heads if cos_sin is None else self._rotate(heads, cos_sin))

    def _rotate(self, heads: np.ndarray, cos_sin: np.ndarray) -> np.ndarray:
        low, high, rest = np.split(heads.astype(float), [self.pairs, 2 * self.pairs], axis=2)
        cos, sin = np.split(cos_sin, 2, axis=1)
        return np.concatenate([low * cos - high * sin, high * cos + low * sin, rest], axis=2)


@dataclass(frozen=True)
class PagedAttention(Operator):
    """result = softmax(q K.T) V for each row and head, over the cells that the row sees.

    A row sees the committed text and its own ancestors in the draft tree, as `row_place` lists them, and of those only
    the last `window` positions. With a cap, a score becomes cap * tanh(score / cap). A head's sink is one more
    score in its softmax, of a cell whose value is zero.

    A row of an image may also see the later rows of that image. Its window still reaches back from its own position.

    Unseen cells may hold whatever another sequence stored, NaN included. Pages wholly behind the window may be gone.
    """

    name = "paged_attention"
    scalars = ("layer",)
    reads_state = True
    cache: CacheShape
    cap: float | None = None
    packing: InputPacking | None = None  # if set, the result is packed for a matmul, as by `PackInput`
    has_sinks: bool = False

    @property
    def inputs(self) -> Operands:
        inputs = {"queries": rows_of(self.cache.query_width), "pages": self.cache.pages()}
        return inputs | {"sinks": Operand((self.cache.heads,))} if self.has_sinks else inputs

    @property
    def outputs(self) -> Operands:
        width = self.cache.query_width
        return {"result": packed_rows(width) if self.packing else rows_of(width)}

    @property
    def label(self) -> str:
        name = f"attention_pack_{self.packing}" if self.packing else "attention"
        return f"{name}_{self.cache.heads}x{self.cache.head_size}"

    def reference(
        self, step: Step, layer: int, queries: np.ndarray, pages: np.ndarray, sinks: np.ndarray | None = None
    ) -> Arrays:
        cache = self.cache
        grouped = queries.astype(float).reshape(-1, cache.kv_heads, cache.group, cache.head_size)
        result = np.empty_like(grouped)
        for row in range(step.rows):
            page, offset = cache.locate(step, row, self._seen_cells(step.row_place[row]))
            keys = pages[page, layer, :, KEYS, offset].swapaxes(0, 1)  # [K/V head, cell, element]
            values = pages[page, layer, :, VALUES, offset].swapaxes(0, 1)
            scores = soft_cap(grouped[row] @ keys.mT, self.cap)
            if sinks is not None:
                scores = np.concatenate([scores, sinks.reshape(cache.kv_heads, cache.group, 1)], axis=2)
            result[row] = softmax(scores)[:, :, : len(page)] @ values
        return {"result": result.reshape(queries.shape)}

    def _seen_cells(self, place: np.ndarray) -> np.ndarray:
        """Returns the cell of each position that a row sees."""
        depth = max(place[Place.POSITION] + 1 - place[Place.SHARED], 0)
        cells = np.concatenate([np.arange(place[Place.SHARED]), place[Place.PATH : Place.PATH + depth]])
        if self.cache.causal:
            cells = cells[: place[Place.POSITION] + 1]
        return cells[max(place[self.cache.window_from] + 1 - self.cache.window, 0) :] if self.cache.window else cells


@dataclass(frozen=True)
class GateHeads(Operator):
    """Scales attention's result by the sigmoid of the gates that follow the queries in the joint projection."""

    name = "gate_heads"
    cache: CacheShape
    per_head: bool = False  # the projection holds only one gate for each head instead

    @property
    def inputs(self) -> Operands:
        width = self.cache.heads if self.per_head else self.cache.projection_width(gated=True)
        return {"x": rows_of(self.cache.query_width), "projected": rows_of(width)}

    @property
    def outputs(self) -> Operands:
        return {"result": rows_of(self.cache.query_width)}

    @property
    def label(self) -> str:
        return f"gate_heads_{self.cache.heads}x{self.cache.head_size}"

    def reference(self, x: np.ndarray, projected: np.ndarray) -> Arrays:
        if self.per_head:
            gates = projected.repeat(self.cache.head_size, axis=1)
        else:
            gates = self.cache.split_projection(projected, gated=True)["gates"]
        return {"result": x * sigmoid(gates).reshape(x.shape)}


@dataclass(frozen=True)
class CommitKv(Operator):
    """Moves the keys and values of accepted nodes, in every layer, from their cells to their positions."""

    name = "commit_kv"
    reads_state = True
    cache: CacheShape

    @property
    def inputs(self) -> Operands:
        return {"pages": self.cache.pages(updated=True)}

    def reference(self, step: Step, pages: np.ndarray) -> Arrays:
        for entry in range(step.sequences):
            for row in step.accepted_path(entry):
                old_page, old_offset = self.cache.locate(step, row, step.row_place[row, Place.CELL])
                new_page, new_offset = self.cache.locate(step, row, step.row_place[row, Place.POSITION])
                pages[new_page, :, :, :, new_offset] = pages[old_page, :, :, :, old_offset]
        return {}
