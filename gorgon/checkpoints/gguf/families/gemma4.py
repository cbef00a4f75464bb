"""The text model of Gemma 4, and its assistant."""

from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
from gguf import MODEL_TENSOR as Role
from gguf import Keys

from gorgon.checkpoints.gguf.families.transformer import FULL, MLP, QKV, SLIDING, Transformer
from gorgon.checkpoints.gguf.header import unsupported
from gorgon.checkpoints.gguf.rope import DEFAULT_THETA, rotary_factor
from gorgon.checkpoints.gguf.tensors import tensor_name
from gorgon.checkpoints.gguf.views import View

_STILL = 1e20  # the converter stops a pair from turning by dividing its frequency by more than this
_PAD_TOKEN = 0  # whose per-layer embedding an image's rows get
# The keys of a head's size: of its keys, of its values, and of the part that RoPE spans.
_HEAD_KEYS = {
    FULL: (Keys.Attention.KEY_LENGTH, Keys.Attention.VALUE_LENGTH, Keys.Rope.DIMENSION_COUNT),
    SLIDING: (Keys.Attention.KEY_LENGTH_SWA, Keys.Attention.VALUE_LENGTH_SWA, Keys.Rope.DIMENSION_COUNT_SWA),
}
_EXPERT_NORMS = {
    "pre_feedforward_layernorm_2": Role.FFN_PRE_NORM_2,
    "post_feedforward_layernorm_1": Role.FFN_POST_NORM_1,
    "post_feedforward_layernorm_2": Role.FFN_POST_NORM_2,
}


class _Heads(NamedTuple):
    kv_heads: int
    size: int


class Gemma4(Transformer):
    model_type = "gemma4_text"
    mlp_norm = Role.ATTN_POST_NORM  # what transformers' post_attention_layernorm is here
    router_name = "router.proj"
    expert_names = ("experts.gate_up_proj", "experts.down_proj")

    def layer(self, layer: int, prefix: str) -> None:
        super().layer(layer, prefix)
        self.norm(f"{prefix}pre_feedforward_layernorm", Role.FFN_PRE_NORM, layer)
        self.norm(f"{prefix}post_feedforward_layernorm", Role.FFN_POST_NORM, layer)
        self.tensor(f"{prefix}layer_scalar", Role.LAYER_OUT_SCALE, layer, (1,))
        if width := self._per_layer_width:
            self.linear(f"{prefix}per_layer_input_gate", Role.PER_LAYER_INP_GATE, layer, (width, self.hidden))
            self.linear(f"{prefix}per_layer_projection", Role.PER_LAYER_PROJ, layer, (self.hidden, width))
            self.norm(f"{prefix}post_per_layer_input_norm", Role.PER_LAYER_POST_NORM, layer)

    def own_config(self) -> dict[str, Any]:
        full = self._heads[FULL]
        sliding = self._heads[SLIDING]
        if full.kv_heads != sliding.kv_heads and not self._keys_are_values:  # transformers has no such model
            raise self.settings.refusal(Keys.Attention.HEAD_COUNT_KV)
        sliding_theta = self.settings.number(Keys.Rope.FREQ_BASE_SWA, DEFAULT_THETA, above=1)
        config = {
            "hidden_size": self.hidden,
            "intermediate_size": self._dense_width(0),
            "num_hidden_layers": self.layers,
            "layer_types": self._layer_types,
            "num_attention_heads": self.heads,
            "num_key_value_heads": sliding.kv_heads,
            "head_dim": sliding.size,
            "num_global_key_value_heads": full.kv_heads,
            "global_head_dim": full.size,
            "attention_k_eq_v": self._keys_are_values,
            "num_kv_shared_layers": self._shared_layers,
            "use_double_wide_mlp": self._has_wide_mlps,
            "sliding_window": self.settings.count(Keys.Attention.SLIDING_WINDOW),
            "max_position_embeddings": self.context,
            "rope_parameters": {FULL: self.rope, SLIDING: {"rope_type": "default", "rope_theta": sliding_theta}},
            "rms_norm_eps": self.epsilon,
            "final_logit_softcapping": self.settings.factor(Keys.LLM.FINAL_LOGIT_SOFTCAPPING, 0) or None,
            "pad_token_id": _PAD_TOKEN,
            # The file does not say. As in llama.cpp, the rows of an image see each other except in E2B and E4B.
            "use_bidirectional_attention": None if self._per_layer_width else "vision",
            **self._per_layer_inputs(),
        }
        if not self.experts:
            return config
        sizes = {"num_experts": self.experts, "top_k_experts": self.chosen_experts}
        return {**config, "enable_moe_block": True, **sizes, "moe_intermediate_size": self.mlp_width}

    # Attention

    @cached_property
    def _layer_types(self) -> list[str]:
        key = Keys.Attention.SLIDING_WINDOW_PATTERN
        types = [SLIDING if slides else FULL for slides in self.settings.per_layer(key, self.layers)]
        if SLIDING not in types or types[-1] != FULL:  # transformers would change the last
            raise self.settings.refusal(key)
        return types

    @cached_property
    def _heads(self) -> dict[str, _Heads]:
        counts = self.settings.per_layer(Keys.Attention.HEAD_COUNT_KV, self.layers, self.heads)
        heads = {}
        for kind, (size_key, *other_keys) in _HEAD_KEYS.items():
            size = self.settings.count(size_key)
            for key in other_keys:
                if self.settings.count(key, size) != size:
                    raise self.settings.refusal(key)
            count, *others = {count for count, each in zip(counts, self._layer_types, strict=True) if each == kind}
            if others or not count or self.heads % count:
                raise self.settings.refusal(Keys.Attention.HEAD_COUNT_KV)
            heads[kind] = _Heads(count, size)
        return heads

    @cached_property
    def _shared_layers(self) -> int:
        most = self.layers - 1 - max(self._layer_types.index(kind) for kind in _HEAD_KEYS)
        return self.settings.count(Keys.Attention.SHARED_KV_LAYERS, 0, least=0, most=most)

    @cached_property
    def _keys_are_values(self) -> bool:
        first_full = self._layer_types.index(FULL)
        return not (self.has(Role.ATTN_V, first_full) or self.has(Role.ATTN_QKV, first_full))

    @cached_property
    def rope(self) -> dict[str, Any]:
        """The full layers' proportional RoPE, which the file holds as a factor for each pair."""
        name = tensor_name(Role.ROPE_FREQS)
        pairs = self._heads[FULL].size // 2
        factors = self.tensors.values(name, pairs)
        turning = int((factors == 1).sum())
        if not turning or not np.all(factors[turning:] > _STILL):
            raise unsupported(self.header.path, f"has factors in {name!r} that are not those of proportional RoPE")
        return {
            "rope_type": "proportional",
            "rope_theta": self.settings.number(Keys.Rope.FREQ_BASE, above=1),
            "partial_rotary_factor": rotary_factor(turning, pairs),
        }

    def attention(self, layer: int, prefix: str) -> None:
        kind = self._layer_types[layer]
        kv_heads, size = self._heads[kind]
        widths = [self.heads * size, kv_heads * size, kv_heads * size]
        parts = "qk" if kind == FULL and self._keys_are_values else "qkv"
        if layer >= self.layers - self._shared_layers:
            parts = "q"
            for role in (Role.ATTN_K, Role.ATTN_K_NORM, Role.ATTN_V):  # most files have them, though nothing reads them
                self.tensors.ignore(tensor_name(role, layer))
        if self.has(Role.ATTN_QKV, layer):
            pieces = self.take(Role.ATTN_QKV, layer, (sum(widths), self.hidden)).split(widths)
        else:
            pieces = [self.take(QKV[index], layer, (widths[index], self.hidden)) for index in range(len(parts))]
        for part, width, piece in zip(parts, widths, pieces, strict=False):
            self.views[f"{prefix}{part}_proj.weight"] = View((width, self.hidden), [piece], is_matrix=True)
        for part, role in zip(parts, (Role.ATTN_Q_NORM, Role.ATTN_K_NORM), strict=False):
            self.norm(f"{prefix}{part}_norm", role, layer, size)
        self.linear(f"{prefix}o_proj", Role.ATTN_OUT, layer, (self.hidden, widths[0]))

    # MLPs and experts

    def _dense_width(self, layer: int) -> int:
        return self.tensors.rows(tensor_name(Role.FFN_UP, layer))

    @cached_property
    def _has_wide_mlps(self) -> bool:
        return self._dense_width(self.layers - 1) == 2 * self._dense_width(0)

    @cached_property
    def experts(self) -> int:
        return self.settings.count(Keys.LLM.EXPERT_COUNT, 0, least=0)

    def mlp(self, layer: int, prefix: str) -> None:
        is_wide = self._has_wide_mlps and layer >= self.layers - self._shared_layers
        self.gated_mlp(f"{prefix}mlp.", MLP, layer, self._dense_width(0) * (2 if is_wide else 1), bias=False)
        if not self.experts:
            return
        self.mixture(layer, prefix)
        self.tensor(f"{prefix}router.scale", Role.FFN_GATE_INP, layer, (self.hidden,), ".scale")
        self.tensor(f"{prefix}router.per_expert_scale", Role.FFN_DOWN_EXP, layer, (self.experts,), ".scale")
        for name, role in _EXPERT_NORMS.items():
            self.norm(prefix + name, role, layer)

    # Per-layer embeddings

    @cached_property
    def _per_layer_width(self) -> int:
        return self.settings.count(Keys.LLM.EMBD_LENGTH_PER_LAYER_INP, 0, least=0)

    def _per_layer_inputs(self) -> dict[str, int]:
        """Presents the tensors that all layers share, and returns their part of the config."""
        width = self._per_layer_width
        entries = self.config["vocab_size"] if width else 0
        if width:
            total = self.layers * width
            self.linear("model.embed_tokens_per_layer", Role.PER_LAYER_TOKEN_EMBD, None, (entries, total))
            self.linear("model.per_layer_model_projection", Role.PER_LAYER_MODEL_PROJ, None, (total, self.hidden))
            self.norm("model.per_layer_projection_norm", Role.PER_LAYER_PROJ_NORM, None, width)
        return {"hidden_size_per_layer_input": width, "vocab_size_per_layer_input": entries}


class Gemma4Assistant(Gemma4):
    """The converter leaves out the centroids, so this has a plain output layer."""

    _keys_are_values = True  # it has neither, and this lets its full layers have K/V heads of their own

    @cached_property
    def _shared_layers(self) -> int:
        self.settings.ignore(Keys.Attention.SHARED_KV_LAYERS, Keys.LLM.NEXTN_PREDICT_LAYERS)
        return self.layers

    def translate(self) -> None:
        backbone = self.settings.count(Keys.LLM.EMBEDDING_LENGTH_OUT)
        shapes = {"pre_projection": (self.hidden, 2 * backbone), "post_projection": (backbone, self.hidden)}
        for name, shape in shapes.items():
            piece = self.tensors.take(f"nextn.{name}.weight", shape)
            self.views[f"{name}.weight"] = View(shape, [piece], is_matrix=True)
        super().translate()
        self.config = {"model_type": "gemma4_assistant", "backbone_hidden_size": backbone, "text_config": self.config}
