"""Nemotron-H and its successors: each layer is one of Mamba-2, attention without RoPE, an MLP or experts."""

from functools import cached_property
from typing import Any

from gorgon.compiler.layers.assembly import FULL, Assembly
from gorgon.compiler.layers.basic import Linear, Mlp, RmsNorm, activation_of
from gorgon.compiler.layers.decoder import Block, Cache, Decoder
from gorgon.compiler.layers.mamba import Mamba2, MixerLayer
from gorgon.compiler.layers.moe import ExpertNames, Experts, LatentExperts, Routing
from gorgon.compiler.layers.weights import WeightScope
from gorgon.errors import GorgonError
from gorgon.formats.recipes import EXPERT

# transformers makes these of the letters M, - and E in `hybrid_override_pattern`.
MAMBA = "linear_attention"
MLP = "mlp"
EXPERTS = "moe"

_NAMES = ExpertNames(
    router=("gate.weight",),
    packed_gate_up=("experts.up_proj",),
    packed_down=("experts.down_proj",),
    separate=tuple(f"experts.{EXPERT}.{part}_proj.weight" for part in ("up", "down")),
)


class NemotronH(Assembly):
    layer_kinds = (FULL, MAMBA, MLP, EXPERTS)
    layer_prefix = "backbone.layers.{}."
    embedding_name = "backbone.embeddings"
    final_norm_name = "backbone.norm_f"

    def decoder(self) -> Decoder:
        for option in ("attention_bias", "sliding_window"):
            if getattr(self.config, option):
                raise GorgonError(f"config.json sets {option}, which transformers does not apply here; remove it")
        return super().decoder()

    def layers(self) -> list[Block]:
        scopes = map(self.layer_weights, range(len(self.layer_types)))
        return [
            MixerLayer(self.norm(weights, "norm"), self.mixer(index, weights.within("mixer.")))
            for index, weights in enumerate(scopes)
        ]

    def rms_norm(self, weights: WeightScope, name: str, size: int) -> RmsNorm:
        return RmsNorm.declare(weights, name, size, self.config.layer_norm_epsilon)

    def rope(self, layer_type: str) -> None:
        return None

    def mixer(self, index: int, weights: WeightScope) -> Block:
        kind = self.layer_types[index]
        if kind == MLP:
            return self._mlp(weights, self.config.intermediate_size)
        if kind == EXPERTS:
            return self._mixture(weights)
        return self._mambas.get(index) or self.attention(index, weights)

    def caches(self) -> list[Cache]:
        return [*super().caches(), *self._mambas.values()]

    def _mlp(self, weights: WeightScope, width: int) -> Mlp:
        bias = self.config.mlp_bias
        return Mlp(
            Linear.declare(weights, {"up_proj": width}, self.hidden, bias),
            Linear.declare(weights, {"down_proj": self.hidden}, width, bias),
            activation_of(self.config.mlp_hidden_act, gated=False),
        )

    def _mixture(self, weights: WeightScope) -> Block:
        config = self.config
        latent = config.moe_latent_size
        shared = self._mlp(weights.within("shared_experts."), config.moe_shared_expert_intermediate_size)
        routing = Routing(
            inputs=self.hidden,
            scale=config.routed_scaling_factor,
            sigmoid=True,
            selection_bias="gate.e_score_correction_bias",
            groups=config.n_group,
            top_groups=config.topk_group,
        )
        experts = Experts.declare(
            weights,
            _NAMES,
            count=config.n_routed_experts,
            chosen=config.num_experts_per_tok,
            hidden=latent or self.hidden,
            width=config.moe_intermediate_size,
            activation=config.mlp_hidden_act,
            gated=False,
            renormalize=config.norm_topk_prob,
            routing=routing,
            shared=None if latent else shared,
        )
        if not latent:
            return experts
        narrow = Linear.declare(weights, {"fc1_latent_proj": latent}, self.hidden, config.mlp_bias)
        widen = Linear.declare(weights, {"fc2_latent_proj": self.hidden}, latent, config.mlp_bias)
        return LatentExperts(narrow, experts, widen, shared)

    @cached_property
    def _mambas(self) -> dict[int, Mamba2]:
        config = self.config
        return {
            index: Mamba2.declare(
                self.layer_weights(index).within("mixer."),
                hidden=self.hidden,
                heads=config.mamba_num_heads,
                head_size=config.mamba_head_dim,
                state_size=config.ssm_state_size,
                groups=config.n_groups,
                taps=config.conv_kernel,
                bias=config.use_bias,
                convolution_bias=config.use_conv_bias,
                activation=config.mamba_hidden_act,
                step_limits=config.time_step_limit,
                epsilon=config.layer_norm_epsilon,
            )
            for index, kind in enumerate(self.layer_types)
            if kind == MAMBA
        }


def build(config: Any, store: WeightScope) -> Decoder:
    # Published checkpoints have the first prefix, and transformers' module the second.
    return NemotronH.build(config, store.also("backbone.", "model.").also("backbone.", ""))
