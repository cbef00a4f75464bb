"""Grouped-query attention (GQA) over a paged K/V cache, under the mask of a draft tree.

A layer is `RopeAndStore` and then `PagedAttention`. After a step, `CommitKv` moves the accepted rows into place.
"""

from dataclasses import dataclass

from gorgon.formats.kv import KvFormat
from gorgon.formats.state import PAGE
from gorgon.tir_kernels.ops.base import UNITS, Operand, Operands, Operator, rows_of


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

    def projection_width(self, gated: bool) -> int:
        """Returns the width of the joint projection: the queries, each followed by any gate; the keys; the values."""
        return (2 if gated else 1) * self.query_width + 2 * self.kv_width


@dataclass(frozen=True)
class RopeTable(Operator):
    """Computes magnitude * cos and magnitude * sin of position * frequency for each row, once for all layers.

    With `long_after` (LongRoPE), a second set of frequencies follows the first, and serves contexts longer than that.
    """

    name = "rope_table"
    reads_state = True
    pairs: int  # of elements that are rotated in each head
    magnitude: float = 1.0
    long_after: int = 0

    @property
    def inputs(self) -> Operands:
        return {"frequencies": Operand((2 * self.pairs if self.long_after else self.pairs,))}

    @property
    def outputs(self) -> Operands:
        return {"cos_sin": Operand(("rows", 2, self.pairs))}

    @property
    def label(self) -> str:
        return f"rope_table_{self.pairs}"


@dataclass(frozen=True)
class RopeAndStore(Operator):
    """Splits the joint projection, writes each row's key and value to its cell, and returns the scaled queries.

    Each head of the queries and keys first gets an RMSNorm if there is an epsilon, and then rotary position embedding
    (RoPE), which pairs element i with element i + pairs. A row whose cell is -1 stores nothing.
    """

    name = "rope_and_store"
    scalars = ("layer",)
    reads_state = True
    cache: CacheShape
    pairs: int  # of elements that are rotated in each head; 0 for no RoPE
    scale: float  # of the queries, and so of the scores
    norm_epsilon: float | None = None
    gated: bool = False  # whether each query is followed by a gate, which `GateHeads` reads

    @property
    def inputs(self) -> Operands:
        inputs = {"projected": rows_of(self.cache.projection_width(self.gated))}
        if self.pairs:
            inputs["cos_sin"] = Operand(("rows", 2, self.pairs))
        if self.norm_epsilon is not None:
            inputs["query_norm"] = Operand((self.cache.head_size,))
            inputs["key_norm"] = Operand((self.cache.head_size,))
        inputs["pages"] = self.cache.pages(updated=True)
        return inputs

    @property
    def outputs(self) -> Operands:
        return {"queries": rows_of(self.cache.query_width)}

    @property
    def label(self) -> str:
        return f"rope_and_store_{self.cache.heads}x{self.cache.head_size}"


@dataclass(frozen=True)
class PagedAttention(Operator):
    """result = softmax(q K.T) V for each row and head, over the cells that the row sees.

    A row sees the committed text and its own ancestors in the draft tree, as `row_place` lists them, and of those only
    the last `window` positions. With a cap, a score becomes cap * tanh(score / cap). Unseen cells may hold anything.
    """

    name = "paged_attention"
    scalars = ("layer",)
    reads_state = True
    cache: CacheShape
    cap: float | None = None

    @property
    def inputs(self) -> Operands:
        return {"queries": rows_of(self.cache.query_width), "pages": self.cache.pages()}

    @property
    def outputs(self) -> Operands:
        return {"result": rows_of(self.cache.query_width)}

    @property
    def label(self) -> str:
        return f"attention_{self.cache.heads}x{self.cache.head_size}"


@dataclass(frozen=True)
class GateHeads(Operator):
    """Scales attention's result by the sigmoid of the gates that follow the queries in the joint projection."""

    name = "gate_heads"
    cache: CacheShape

    @property
    def inputs(self) -> Operands:
        return {"x": rows_of(self.cache.query_width), "projected": rows_of(self.cache.projection_width(gated=True))}

    @property
    def outputs(self) -> Operands:
        return {"result": rows_of(self.cache.query_width)}

    @property
    def label(self) -> str:
        return f"gate_heads_{self.cache.heads}x{self.cache.head_size}"


@dataclass(frozen=True)
class CommitKv(Operator):
    """Moves the keys and values of accepted nodes, in every layer, from their cells to their positions."""

    name = "commit_kv"
    reads_state = True
    cache: CacheShape

    @property
    def inputs(self) -> Operands:
        return {"pages": self.cache.pages(updated=True)}
