"""Assembles a Llama-style model from a config. A family subclasses this and overrides what differs."""

import copy
from dataclasses import replace
from functools import cached_property
from typing import Any

from gorgon.compiler.layers.attention import Attention, KvCache, head_size
from gorgon.compiler.layers.basic import Embedding, GatedMlp, Linear, RmsNorm
from gorgon.compiler.layers.decoder import Block, Cache, Decoder, DecoderLayer
from gorgon.compiler.layers.rope import Rope
from gorgon.compiler.layers.weights import WeightScope
from gorgon.errors import GorgonError

# transformers' names for the kinds of layer.
FULL = "full_attention"
SLIDING = "sliding_attention"


class Assembly:
    layer_kinds: tuple[str, ...] = (FULL,)  # that the family's layers may be of
    partial_rotary = False  # whether the family honours `partial_rotary_factor`
    head_norms = False  # whether each head of the queries and keys is normed
    gated_attention = False
    norm_offset = 0.0  # added to the weights of RMSNorms
    layer_prefix = "model.layers.{}."
    embedding_name = "model.embed_tokens"
    final_norm_name = "model.norm"

    def __init__(self, config: Any, store: WeightScope) -> None:
        self.config = config
        self.store = store
        self.hidden = config.hidden_size

    @classmethod
    def build(cls, config: Any, store: WeightScope) -> Decoder:
        return cls(config, store).decoder()

    def decoder(self) -> Decoder:
        layers = self.layers()
        embedding, output = self.vocabulary(self.store)
        final_norm = self.norm(self.store, self.final_norm_name)
        ropes = [cache.rope for cache in self.kv_caches.values() if cache.rope]
        context = max([self.config.max_position_embeddings, *(rope.context for rope in ropes)])
        return Decoder(embedding, layers, final_norm, output, self.caches(), context)

    def layers(self) -> list[Block]:
        return [self.layer(index, self.layer_weights(index)) for index in range(len(self.layer_types))]

    def layer_weights(self, index: int) -> WeightScope:
        return self.store.in_layer(index, self.layer_prefix.format(index))

    def vocabulary(self, weights: WeightScope) -> tuple[Embedding, Linear]:
        """Returns the embedding and the output layer."""
        return Embedding.declare_with_output(self.config, weights, self.embedding_name, "lm_head")

    def layer(self, index: int, weights: WeightScope) -> DecoderLayer:
        return DecoderLayer(
            self.norm(weights, "input_layernorm"),
            self.mixer(index, weights),
            self.norm(weights, "post_attention_layernorm"),
            self.mlp(index, weights),
        )

    def norm(self, weights: WeightScope, name: str) -> Block:
        """Returns a norm of the residual stream."""
        return self.rms_norm(weights, name, self.hidden)

    def rms_norm(self, weights: WeightScope, name: str, size: int) -> RmsNorm:
        return RmsNorm.declare(weights.scaled(offset=self.norm_offset), name, size, self.config.rms_norm_eps)

    def mlp(self, index: int, weights: WeightScope) -> Block:
        config = self.config
        return GatedMlp.declare(weights.within("mlp."), self.hidden, config.intermediate_size, config.hidden_act)

    def mixer(self, index: int, weights: WeightScope) -> Block:
        """Returns the block that mixes tokens: attention, or a recurrent block in its place."""
        return self.attention(index, weights.within("self_attn."))

    def attention(self, index: int, weights: WeightScope) -> Attention:
        cache, place = self.kv_cache(index)
        qkv_bias, output_bias = self.attention_biases()
        hidden = self.hidden
        block = Attention.declare(weights, cache, place, hidden, hidden, qkv_bias, output_bias, self.gated_attention)
        if not self.head_norms:
            return block
        query_norm = self.rms_norm(weights, "q_norm", cache.shape.head_size)
        key_norm = self.rms_norm(weights, "k_norm", cache.shape.head_size)
        return replace(block, norms=(query_norm, key_norm))

    def attention_biases(self) -> tuple[bool, bool]:
        """Returns whether the queries, keys and values have a bias, and whether the output has."""
        return self.config.attention_bias, self.config.attention_bias

    def rope(self, layer_type: str) -> Rope | None:
        return Rope.from_config(self.config, head_size(self.layer_config(layer_type)), layer_type, self.partial_rotary)

    def layer_config(self, layer_type: str) -> Any:
        """Returns the config that gives the heads of that type of layer."""
        return self.config

    def cached_layers(self, layer_type: str) -> int:
        """Returns how many layers of that type store keys and values."""
        return self.layer_types.count(layer_type)

    def caches(self) -> list[Cache]:
        """Returns all that remembers a sequence, and so takes part in a commit."""
        return list(self.kv_caches.values())

    def configured_layer_types(self) -> list[str]:
        if listed := getattr(self.config, "layer_types", None):
            return listed
        slides = SLIDING in self.layer_kinds and self.config.sliding_window is not None
        return [SLIDING if slides else FULL] * self.config.num_hidden_layers

    @cached_property
    def layer_types(self) -> list[str]:
        types = self.configured_layer_types()
        count = self.config.num_hidden_layers
        if count < 1 or len(types) != count:
            raise GorgonError(f"config.json has {count} layers and {len(types)} layer_types; correct num_hidden_layers")
        if unknown := next((kind for kind in types if kind not in self.layer_kinds), None):
            raise GorgonError(
                f"config.json has {unknown!r} in layer_types; this family supports {', '.join(self.layer_kinds)}"
            )
        return types

    def place(self, index: int) -> int:
        """Returns how many layers of the same type come before this one."""
        return self.layer_types[:index].count(self.layer_types[index])

    def kv_cache(self, index: int) -> tuple[KvCache, int]:
        """Returns an attention layer's cache, and its place there."""
        return self.kv_caches[self.layer_types[index]], self.place(index)

    @cached_property
    def kv_caches(self) -> dict[str, KvCache]:
        """One cache for the layers of each type."""
        caches = {}
        if count := self.cached_layers(FULL):
            caches[FULL] = KvCache.declare(self.layer_config(FULL), self.store, count, self.rope(FULL))
        if count := self.cached_layers(SLIDING):
            window = self.config.sliding_window
            rope = self.rope(SLIDING)
            if not isinstance(window, int) or window < 1:
                raise GorgonError(f"config.json has sliding layers and the sliding_window {window}; give it a size")
            if window >= (rope.context if rope else self.config.max_position_embeddings):
                window = 0  # it never hides anything
            store = self.store.within("window_")
            caches[SLIDING] = KvCache.declare(self.layer_config(SLIDING), store, count, rope, window)
        return caches


def text_part(config: Any, store: WeightScope) -> tuple[Any, WeightScope]:
    """Returns the config and the weights of the text model inside a multimodal one."""
    text = copy.copy(config.text_config)
    text.tie_word_embeddings = config.tie_word_embeddings
    return text, store.also("model.", "model.language_model.").also("", "language_model.")
