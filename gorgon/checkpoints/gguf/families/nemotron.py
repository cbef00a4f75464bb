"""Nemotron-H. A layer is an MLP or experts if it has a width, attention if it has key-value heads, and else Mamba-2."""

from functools import cached_property
from typing import Any

from gguf import MODEL_TENSOR as Role
from gguf import Keys

from gorgon.checkpoints.gguf.families.base import BIAS
from gorgon.checkpoints.gguf.families.mamba import Mamba2Block
from gorgon.checkpoints.gguf.families.transformer import FULL, LINEAR, Transformer
from gorgon.checkpoints.gguf.tensors import tensor_name
from gorgon.checkpoints.gguf.views import View

_MLP = "mlp"
_EXPERTS = "moe"


class NemotronH(Transformer):
    model_type = "nemotron_h"
    layer_prefix = "backbone.layers.{}."
    embedding_name = "backbone.embeddings"
    final_norm_name = "backbone.norm_f"
    interleaves_pairs = True  # though nothing is rotated

    def translate(self) -> None:
        settings = self.settings
        settings.ignore(Keys.Rope.DIMENSION_COUNT, Keys.Rope.FREQ_BASE)
        self.layers -= settings.count(Keys.LLM.NEXTN_PREDICT_LAYERS, 0, least=0, most=self.blocks - 1)
        for layer in range(self.layers, self.blocks):  # the MTP layer, which Gorgon does not draft with
            self.tensors.ignore(f"blk.{layer}.")
        self._mamba = Mamba2Block(self)
        super().translate()

    def layer(self, layer: int, prefix: str) -> None:
        self.norm(f"{prefix}norm", Role.ATTN_NORM, layer)
        kind = self._layer_types[layer]
        if kind == _MLP:
            self._mlp(f"{prefix}mixer.", Role.FFN_UP, Role.FFN_DOWN, layer, self.mlp_width)
        else:
            {FULL: self.attention, LINEAR: self._mamba.present, _EXPERTS: self.mixture}[kind](layer, f"{prefix}mixer.")

    def mixture(self, layer: int, prefix: str) -> None:
        count = self.experts
        width = self.mlp_width
        inputs = self._latent or self.hidden
        self.linear(f"{prefix}gate", Role.FFN_GATE_INP, layer, (count, self.hidden))
        self.tensor(f"{prefix}gate.e_score_correction_bias", Role.FFN_EXP_PROBS_B, layer, (count,), BIAS)
        stacks = {"up": (Role.FFN_UP_EXP, (width, inputs)), "down": (Role.FFN_DOWN_EXP, (inputs, width))}
        for name, (role, matrix) in stacks.items():
            shape = (count, *matrix)
            self.views[f"{prefix}experts.{name}_proj"] = View(shape, [self.take(role, layer, shape)], is_matrix=True)
        self._mlp(f"{prefix}shared_experts.", Role.FFN_UP_SHEXP, Role.FFN_DOWN_SHEXP, layer, self._shared_width)
        if self._latent:
            self.linear(f"{prefix}fc1_latent_proj", Role.MOE_LATENT_DOWN, layer, (inputs, self.hidden), self.mlp_bias)
            self.linear(f"{prefix}fc2_latent_proj", Role.MOE_LATENT_UP, layer, (self.hidden, inputs), self.mlp_bias)

    def own_config(self) -> dict[str, Any]:
        mamba = self._mamba
        config = {
            "hidden_size": self.hidden,
            "intermediate_size": self.mlp_width,
            "num_hidden_layers": self.layers,
            "layers_block_type": self._layer_types,
            "num_attention_heads": self.heads,
            "num_key_value_heads": self.kv_heads,
            "head_dim": self.head_size,
            "max_position_embeddings": self.context,
            "layer_norm_epsilon": self.epsilon,
            "mlp_bias": self.mlp_bias,
            "mamba_num_heads": mamba.heads,
            "mamba_head_dim": mamba.head_size,
            "n_groups": mamba.groups,
            "ssm_state_size": mamba.state_size,
            "conv_kernel": mamba.taps,
            "use_bias": mamba.bias,
            "use_conv_bias": mamba.convolution_bias,
        }
        return config | self._experts_config() if self.experts else config

    @property
    def epsilon_key(self) -> str:
        """The converter files `layer_norm_epsilon` under LayerNorm's key."""
        key = Keys.Attention.LAYERNORM_EPS
        return key if key in self.settings else super().epsilon_key

    @property
    def attention_biases(self) -> tuple[bool, bool]:
        return False, False

    @cached_property
    def experts(self) -> int:
        return self.settings.count(Keys.LLM.EXPERT_COUNT, 0, least=0)

    @cached_property
    def mlp_bias(self) -> bool:
        return self.has_bias(Role.FFN_UP, Role.FFN_DOWN, Role.FFN_UP_SHEXP, Role.FFN_DOWN_SHEXP)

    @cached_property
    def mlp_width(self) -> int:
        if len(set(self._widths) - {0}) != 1:
            raise self.settings.refusal(Keys.LLM.FEED_FORWARD_LENGTH)
        return max(self._widths)

    def _mlp(self, prefix: str, up: Role, down: Role, layer: int, width: int) -> None:
        self.linear(f"{prefix}up_proj", up, layer, (width, self.hidden), self.mlp_bias)
        self.linear(f"{prefix}down_proj", down, layer, (self.hidden, width), self.mlp_bias)

    def _experts_config(self) -> dict[str, Any]:
        settings = self.settings
        settings.ignore(Keys.LLM.EXPERT_SHARED_COUNT)  # they are stored as one
        groups = settings.count(Keys.LLM.EXPERT_GROUP_COUNT, 1, least=0, most=self.experts) or 1
        return {
            "n_routed_experts": self.experts,
            "num_experts_per_tok": self.chosen_experts,
            "moe_intermediate_size": self.mlp_width,
            "moe_shared_expert_intermediate_size": self._shared_width,
            "moe_latent_size": self._latent or None,
            "n_group": groups,
            "topk_group": settings.count(Keys.LLM.EXPERT_GROUP_USED_COUNT, 0, least=0, most=groups) or groups,
            "norm_topk_prob": settings.flag(Keys.LLM.EXPERT_WEIGHTS_NORM, False),
            "routed_scaling_factor": settings.factor(Keys.LLM.EXPERT_WEIGHTS_SCALE),
        }

    @cached_property
    def _widths(self) -> list[int]:
        return self.settings.per_layer(Keys.LLM.FEED_FORWARD_LENGTH, self.blocks)[: self.layers]

    @cached_property
    def _layer_types(self) -> list[str]:
        kv_heads = self.settings.per_layer(Keys.Attention.HEAD_COUNT_KV, self.blocks)
        with_width = _EXPERTS if self.experts else _MLP
        layers = zip(self._widths, kv_heads, strict=False)
        return [with_width if width else FULL if heads else LINEAR for width, heads in layers]

    @cached_property
    def _latent(self) -> int:
        return self.settings.count(Keys.LLM.MOE_LATENT_SIZE, 0, least=0)

    @cached_property
    def _shared_width(self) -> int:
        return self.tensors.rows(tensor_name(Role.FFN_UP_SHEXP, self._layer_types.index(_EXPERTS)))
