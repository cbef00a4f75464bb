"""Llama 2 and 3, SmolLM, TinyLlama and their kin."""

from typing import Any

from gorgon.compiler.layers.attention import Attention, KvCache
from gorgon.compiler.layers.basic import Embedding, GatedMlp, RmsNorm
from gorgon.compiler.layers.decoder import Decoder, DecoderLayer
from gorgon.compiler.layers.weights import Store


def build(config: Any, store: Store) -> Decoder:
    hidden, epsilon = config.hidden_size, config.rms_norm_eps
    cache = KvCache.declare(config, store, config.num_hidden_layers)

    def layer(index: int) -> DecoderLayer:
        weights = store.within(f"model.layers.{index}.")
        bias = config.attention_bias
        return DecoderLayer(
            RmsNorm.declare(weights, "input_layernorm", hidden, epsilon),
            Attention.declare(weights.within("self_attn."), cache, index, hidden, hidden, bias, bias),
            RmsNorm.declare(weights, "post_attention_layernorm", hidden, epsilon),
            GatedMlp.declare(
                weights.within("mlp."), hidden, config.intermediate_size, config.hidden_act, config.mlp_bias
            ),
        )

    embedding, output = Embedding.declare_with_output(config, store, "model.embed_tokens", "lm_head")
    layers = [layer(index) for index in range(config.num_hidden_layers)]
    norm = RmsNorm.declare(store, "model.norm", hidden, epsilon)
    return Decoder(embedding, layers, norm, output, [cache], cache.rope.context)
