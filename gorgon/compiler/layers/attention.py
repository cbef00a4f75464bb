"""Grouped-query self-attention over a paged K/V cache."""

from dataclasses import dataclass
from typing import Any

from gorgon.compiler.graph import Graph, Tensor
from gorgon.compiler.layers.basic import Linear, RmsNorm
from gorgon.compiler.layers.rope import Rope
from gorgon.compiler.layers.weights import WeightScope
from gorgon.compiler.precision import MatrixRole
from gorgon.errors import GorgonError
from gorgon.formats.recipes import Recipe
from gorgon.tir_kernels.ops.attention import (
    CacheShape,
    CommitKv,
    GateHeads,
    PagedAttention,
    Projected,
    QueryGrowth,
    RopeAndStore,
)
from gorgon.tir_kernels.ops.rope import MRopeTable, RopeTable


def head_size(config: Any) -> int:
    return getattr(config, "head_dim", None) or config.hidden_size // max(config.num_attention_heads, 1)


@dataclass(frozen=True)
class KvCache:
    """The pages of a group of layers, and the RoPE that their keys get."""

    name: str
    shape: CacheShape
    rope: Rope | None
    frequencies: Recipe | None

    @classmethod
    def declare(cls, config: Any, store: WeightScope, layers: int, rope: Rope | None, window: int = 0) -> "KvCache":
        heads = config.num_attention_heads
        kv_heads = getattr(config, "num_key_value_heads", heads)
        if min(layers, heads, kv_heads) < 1 or heads % kv_heads:
            raise GorgonError(
                f"config.json has {layers} layers of {heads} heads over {kv_heads} key-value heads; correct those sizes"
            )
        # A draft model lags the target, so it would still need the pages that the host takes back.
        table = "window_table" if window and store.origin == "target" else "page_table"
        shape = CacheShape(layers, heads, kv_heads, head_size(config), store.precision.kv_format, window, table)
        frequencies = store.constant("frequencies", rope.frequencies) if rope else None
        return cls(store.name("pages"), shape, rope, frequencies)

    @property
    def rotated_pairs(self) -> int:
        return self.rope.rotated // 2 if self.rope else 0

    def pages(self, g: Graph) -> Tensor:
        """Returns the newest version of the cache."""
        if self.shape.table == "page_table":
            return g.memory(self.name, self.shape.pages(), "pages")
        g.program.window = max(g.program.window, self.shape.window)
        return g.memory(self.name, self.shape.pages(), "window_pages")

    def cos_sin(self, g: Graph) -> Tensor | None:
        """Returns RoPE's table for the step's rows, which the first layer to ask computes."""
        if self.rope and self.frequencies and self.name not in g.shared:
            rotation = (self.rotated_pairs, float(self.rope.magnitude), self.rope.long_after)
            sections = g.program.rope_sections
            table = MRopeTable(*rotation, sections) if sections else RopeTable(*rotation)
            [g.shared[self.name]] = g.call(table, frequencies=g.weight(self.frequencies))
        return g.shared.get(self.name)

    def commit(self, g: Graph) -> None:
        g.call(CommitKv(self.shape), pages=self.pages(g))


@dataclass(frozen=True)
class Attention:
    qkv: Linear
    output: Linear
    cache: KvCache
    layer: int  # within the cache
    norms: tuple[RmsNorm, ...] | None = None  # over each head of the queries, and of any keys
    scale: float | None = None  # of the scores; by default one over the root of the head size
    cap: float | None = None  # soft-caps the scores
    gated: bool = False  # whether each query is followed by a sigmoid gate for its result
    parts: Projected = "qkv"
    head_gates: Linear | None = None  # yields one sigmoid gate for each head's result
    norms_values: bool = False  # as `norms` do, but with no weight
    rotates: bool = True  # whether the layer applies its cache's RoPE
    growth: QueryGrowth | None = None
    sinks: Recipe | None = None  # a score for each head, which takes weight from the cells

    @classmethod
    def declare(
        cls,
        store: WeightScope,
        cache: KvCache,
        layer: int,
        inputs: int,
        outputs: int,
        qkv_bias: bool,
        output_bias: bool,
        gated: bool = False,
        parts: Projected = "qkv",
    ) -> "Attention":
        queries = cache.shape.query_width
        keys = cache.shape.kv_width
        widths = {"q": 2 * queries if gated else queries, "k": keys, "v": keys}
        qkv = Linear.declare(store, {f"{part}_proj": widths[part] for part in parts}, inputs, qkv_bias)
        output = Linear.declare(store, {"o_proj": outputs}, queries, output_bias)
        return cls(qkv, output, cache, layer, gated=gated, parts=parts)

    def remember(self, g: Graph, x: Tensor) -> None:
        """Only caches the rows' keys and values."""
        self._store(g, self.qkv(g, x, MatrixRole.ATTENTION_INPUT))

    def __call__(self, g: Graph, x: Tensor) -> Tensor:
        shape = self.cache.shape
        projected = self.qkv(g, x, MatrixRole.ATTENTION_INPUT)
        queries = self._store(g, projected)
        attention = PagedAttention(shape, float(self.cap) if self.cap else None, has_sinks=bool(self.sinks))
        sinks = self.sinks and g.weight(self.sinks)
        [attended] = g.call(attention, layer=self.layer, queries=queries, pages=self.cache.pages(g), sinks=sinks)
        if self.gated:
            [attended] = g.call(GateHeads(shape), x=attended, projected=projected)
        if self.head_gates:
            [attended] = g.call(GateHeads(shape, per_head=True), x=attended, projected=self.head_gates(g, x))
        return self.output(g, attended)

    def _store(self, g: Graph, projected: Tensor) -> Tensor:
        """Caches any keys and values, and returns the queries."""
        cache = self.cache
        scale = cache.shape.head_size**-0.5 if self.scale is None else float(self.scale)
        epsilon = self.norms[0].epsilon if self.norms else None
        weights = [g.weight(norm.weight) for norm in self.norms or ()]
        norms = dict(zip(("query_norm", "key_norm"), weights, strict=False))
        pairs = cache.rotated_pairs if self.rotates else 0
        store = RopeAndStore(cache.shape, pairs, scale, epsilon, self.gated, self.parts, self.norms_values, self.growth)
        cos_sin = cache.cos_sin(g) if pairs else None
        return g.call(store, layer=self.layer, projected=projected, cos_sin=cos_sin, pages=cache.pages(g), **norms)[0]
