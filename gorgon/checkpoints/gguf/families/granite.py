"""Granite, with or without experts, a shared MLP and Mamba-2 layers.

llama.cpp's three names for these do not follow transformers' three, so the family is told from what the file holds.
"""

from functools import cached_property
from typing import Any

from gguf import MODEL_TENSOR as Role
from gguf import Keys

from gorgon.checkpoints.gguf.families.mamba import Mamba2Block
from gorgon.checkpoints.gguf.families.transformer import FULL, LINEAR, MLP, SHARED_MLP, Transformer
from gorgon.checkpoints.gguf.tensors import tensor_name
from gorgon.checkpoints.gguf.views import View

# The converter writes these, and the number of chosen experts, also for a Granite 4 that has no use for them.
_MAMBA_KEYS = (
    Keys.SSM.CONV_KERNEL,
    Keys.SSM.STATE_SIZE,
    Keys.SSM.GROUP_COUNT,
    Keys.SSM.INNER_SIZE,
    Keys.SSM.TIME_STEP_RANK,
)


class Granite(Transformer):
    interleaves_pairs = True
    router_name = "block_sparse_moe.router.layer"
    expert_names = ("block_sparse_moe.input_linear.weight", "block_sparse_moe.output_linear.weight")

    def translate(self) -> None:
        kv_heads = self.settings.per_layer(Keys.Attention.HEAD_COUNT_KV, self.layers, self.heads)
        self._layer_types = [FULL if count else LINEAR for count in kv_heads]
        self._mamba = Mamba2Block(self) if LINEAR in self._layer_types else None
        self._has_rope = self.settings.flag(Keys.Rope.SCALING_FINETUNED, True)  # its meaning for Granite alone
        self._is_hybrid = bool(self._mamba) or not self._has_rope or self.has(Role.FFN_UP_SHEXP, 0)
        self.settings.ignore(*_MAMBA_KEYS, Keys.LLM.EXPERT_USED_COUNT)
        super().translate()

    @cached_property
    def experts(self) -> int:
        return self.settings.count(Keys.LLM.EXPERT_COUNT, 0, least=0)

    @cached_property
    def mlp_bias(self) -> bool:
        return self.has_bias(*MLP)

    def mixer(self, layer: int, prefix: str) -> None:
        if self._mamba and self._layer_types[layer] == LINEAR:
            self._mamba.present(layer, f"{prefix}mamba.")
        else:
            super().mixer(layer, prefix)

    def mlp(self, layer: int, prefix: str) -> None:
        if self.experts or not self._is_hybrid:
            super().mlp(layer, prefix)
        if self._is_hybrid:
            gate, up, down = self._shared_roles
            width = self._shared_width
            halves = [self.take(role, layer, (width, self.hidden)) for role in (gate, up)]
            self.views[f"{prefix}shared_mlp.input_linear.weight"] = View((2 * width, self.hidden), halves, True)
            self.linear(f"{prefix}shared_mlp.output_linear", down, layer, (self.hidden, width))

    def own_config(self) -> dict[str, Any]:
        settings = self.settings
        config = super().own_config() | {
            "attention_bias": self.attention_bias,
            "attention_multiplier": settings.factor(Keys.Attention.SCALE, self.head_size**-0.5),
            "embedding_multiplier": settings.factor(Keys.LLM.EMBEDDING_SCALE),
            "residual_multiplier": settings.factor(Keys.LLM.RESIDUAL_SCALE),
            "logits_scaling": settings.factor(Keys.LLM.LOGIT_SCALE),
        }
        if not self.experts and not self._is_hybrid:
            return config | {"model_type": "granite", "mlp_bias": self.mlp_bias}
        config |= {"num_local_experts": self.experts, "num_experts_per_tok": self.experts and self.chosen_experts}
        return config | (self._hybrid_config() if self._is_hybrid else {"model_type": "granitemoe"})

    def _hybrid_config(self) -> dict[str, Any]:
        config = {
            "model_type": "granitemoehybrid",
            "layer_types": self._layer_types,
            "shared_intermediate_size": self._shared_width,
            "position_embedding_type": "rope" if self._has_rope else "nope",
        }
        if not (mamba := self._mamba):
            return config | {"mamba_n_heads": 1}  # transformers checks that it divides the inner size, even unused
        return config | {
            "mamba_expand": mamba.expand,
            "mamba_n_heads": mamba.heads,
            "mamba_d_head": mamba.head_size,
            "mamba_n_groups": mamba.groups,
            "mamba_d_state": mamba.state_size,
            "mamba_d_conv": mamba.taps,
            "mamba_proj_bias": mamba.bias,
            "mamba_conv_bias": mamba.convolution_bias,
        }

    @property
    def _shared_roles(self) -> tuple[Role, Role, Role]:
        return SHARED_MLP if self.experts else MLP

    @property
    def _shared_width(self) -> int:
        return self.tensors.rows(tensor_name(self._shared_roles[1], 0))
