"""Grouped-query self-attention over a paged cache."""

from dataclasses import dataclass
from typing import Any

from gorgon.compiler.graph import Graph, Tensor
from gorgon.compiler.layers.basic import Linear
from gorgon.compiler.layers.rope import Rope
from gorgon.compiler.layers.weights import Store
from gorgon.errors import GorgonError
from gorgon.recipes import Recipe
from gorgon.tir_kernels import kv_cache
from gorgon.tir_kernels.attention import attention
from gorgon.tir_kernels.kv_cache import CacheShape


@dataclass(frozen=True)
class KvCache:
    """The pages of a group of layers, and the rotation that their keys get."""

    name: str
    shape: CacheShape
    rope: Rope
    frequencies: Recipe

    @classmethod
    def declare(cls, config: Any, store: Store, layers: int) -> "KvCache":
        heads, kv_heads = config.num_attention_heads, config.num_key_value_heads
        if min(layers, heads, kv_heads) < 1 or heads % kv_heads:
            raise GorgonError(
                f"config.json has {layers} layers of {heads} heads over {kv_heads} key-value heads; correct those sizes"
            )
        head_size = getattr(config, "head_dim", None) or config.hidden_size // heads
        rope = Rope.from_config(config, head_size)
        shape = CacheShape(layers, heads, kv_heads, head_size, store.cache_dtype)
        return cls(store.name("pages"), shape, rope, store.constant("frequencies", rope.frequencies))

    def pool(self, g: Graph) -> Tensor:
        return g.pages(self.name, self.shape)

    def rotation(self, g: Graph) -> Tensor:
        if self.name not in g.shared:
            options = (g.capacity, self.shape.head_size, self.rope.magnitude)
            g.shared[self.name] = g.call(kv_cache.rotation, *options, frequencies=g.weight(self.frequencies))[0]
        return g.shared[self.name]

    def commit(self, g: Graph) -> None:
        g.call(kv_cache.keep_accepted, g.capacity, self.shape, pool=self.pool(g))


@dataclass(frozen=True)
class Attention:
    qkv: Linear
    output: Linear
    cache: KvCache
    layer: int

    @classmethod
    def declare(
        cls, store: Store, cache: KvCache, layer: int, inputs: int, outputs: int, qkv_bias: bool, output_bias: bool
    ) -> "Attention":
        queries, keys = (heads * cache.shape.head_size for heads in (cache.shape.heads, cache.shape.kv_heads))
        qkv = Linear.declare(store, {"q_proj": queries, "k_proj": keys, "v_proj": keys}, inputs, qkv_bias)
        return cls(qkv, Linear.declare(store, {"o_proj": outputs}, queries, output_bias), cache, layer)

    def store(self, g: Graph, x: Tensor) -> Tensor:
        """Caches the rows' keys and values, and returns their queries."""
        cache = self.cache
        inputs = {"projected": self.qkv(g, x), "turn": cache.rotation(g), "pool": cache.pool(g)}
        return g.call(kv_cache.rotate_and_store, g.capacity, cache.shape, layer=self.layer, **inputs)[0]

    def __call__(self, g: Graph, x: Tensor) -> Tensor:
        queries, cache = self.store(g, x), self.cache
        [mixed] = g.call(
            attention, g.isa, g.capacity, cache.shape, layer=self.layer, queries=queries, pool=cache.pool(g)
        )
        return self.output(g, mixed)
