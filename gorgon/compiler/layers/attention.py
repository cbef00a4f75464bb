"""Grouped-query self-attention over a paged cache."""

from dataclasses import dataclass
from typing import Any

from gorgon.compiler.graph import Graph, Tensor
from gorgon.compiler.layers.basic import Linear, RmsNorm
from gorgon.compiler.layers.rope import Rope
from gorgon.compiler.layers.weights import Store
from gorgon.errors import GorgonError
from gorgon.formats.recipes import Recipe
from gorgon.tir_kernels.cpu import kv_cache
from gorgon.tir_kernels.cpu.attention import attention
from gorgon.tir_kernels.cpu.kv_cache import CacheShape, HeadSteps


def head_size(config: Any) -> int:
    return getattr(config, "head_dim", None) or config.hidden_size // max(config.num_attention_heads, 1)


@dataclass(frozen=True)
class KvCache:
    """The pages of a group of layers, and the rotation that their keys get."""

    name: str
    shape: CacheShape
    rope: Rope | None
    frequencies: Recipe | None

    @classmethod
    def declare(cls, config: Any, store: Store, layers: int, rope: Rope | None, window: int = 0) -> "KvCache":
        heads = config.num_attention_heads
        kv_heads = getattr(config, "num_key_value_heads", heads)
        if min(layers, heads, kv_heads) < 1 or heads % kv_heads:
            raise GorgonError(
                f"config.json has {layers} layers of {heads} heads over {kv_heads} key-value heads; correct those sizes"
            )
        # A draft model lags the target, so it would still need the pages that the host takes back.
        table = "window_table" if window and store.origin == "target" else "page_table"
        shape = CacheShape(layers, heads, kv_heads, head_size(config), store.cache_dtype, window, table)
        return cls(store.name("pages"), shape, rope, store.constant("frequencies", rope.frequencies) if rope else None)

    def pool(self, g: Graph) -> Tensor:
        return g.pages(self.name, self.shape, self.shape.window if self.shape.table == "window_table" else 0)

    def rotation(self, g: Graph) -> Tensor | None:
        if self.rope and self.frequencies and self.name not in g.shared:
            options = (g.capacity, self.rope.rotated, self.rope.magnitude, self.rope.long_after)
            g.shared[self.name] = g.call(kv_cache.rotation, *options, frequencies=g.weight(self.frequencies))[0]
        return g.shared.get(self.name)

    def commit(self, g: Graph) -> None:
        g.call(kv_cache.keep_accepted, g.capacity, self.shape, pool=self.pool(g))


@dataclass(frozen=True)
class Attention:
    qkv: Linear
    output: Linear
    cache: KvCache
    layer: int  # within the cache
    norms: tuple[RmsNorm, RmsNorm] | None = None  # over each head of the queries, and of the keys
    scale: float | None = None  # of the scores; by default one over the root of the head size
    cap: float | None = None  # soft-caps the scores
    gated: bool = False  # whether each query is followed by a sigmoid gate for its result

    @classmethod
    def declare(
        cls,
        store: Store,
        cache: KvCache,
        layer: int,
        inputs: int,
        outputs: int,
        qkv_bias: bool,
        output_bias: bool,
        gated: bool = False,
    ) -> "Attention":
        queries, keys = (heads * cache.shape.head_size for heads in (cache.shape.heads, cache.shape.kv_heads))
        qkv = Linear.declare(store, {"q_proj": queries * (1 + gated), "k_proj": keys, "v_proj": keys}, inputs, qkv_bias)
        return cls(qkv, Linear.declare(store, {"o_proj": outputs}, queries, output_bias), cache, layer, gated=gated)

    def remember(self, g: Graph, x: Tensor) -> None:
        """Only caches the rows' keys and values."""
        self._store(g, self.qkv(g, x))

    def __call__(self, g: Graph, x: Tensor) -> Tensor:
        projected, shape = self.qkv(g, x), self.cache.shape
        inputs = {"queries": self._store(g, projected), "pool": self.cache.pool(g)}
        cap = self.cap and float(self.cap)
        mixed, *_ = g.call(attention, g.isa, g.capacity, shape, cap, layer=self.layer, **inputs)
        if self.gated:
            [mixed] = g.call(kv_cache.gate_heads, shape, x=mixed, projected=projected)
        return self.output(g, mixed)

    def _store(self, g: Graph, projected: Tensor) -> Tensor:
        """Caches the keys and values, and returns the queries."""
        cache, epsilon = self.cache, None
        inputs = {"projected": projected, "turn": cache.rotation(g), "pool": cache.pool(g)}
        if self.norms:
            epsilon = self.norms[0].epsilon
            inputs["query_norm"], inputs["key_norm"] = (g.weight(norm.weight) for norm in self.norms)
        steps = HeadSteps(cache.rope.rotated if cache.rope else 0, self.scale, epsilon, self.gated)
        return g.call(kv_cache.rotate_and_store, g.capacity, cache.shape, steps, layer=self.layer, **inputs)[0]
