"""Granite 4: layers of Mamba-2 or attention, each followed by a shared MLP and, in the larger models, experts."""

from functools import cached_property

from gorgon.compiler.layers.assembly import FULL
from gorgon.compiler.layers.basic import GatedMlp, Linear, activation_of
from gorgon.compiler.layers.decoder import Block, Cache
from gorgon.compiler.layers.mamba import Mamba2
from gorgon.compiler.layers.rope import Rope
from gorgon.compiler.layers.weights import WeightScope
from gorgon.compiler.models.granite import Granite
from gorgon.compiler.models.granitemoe import granite_experts
from gorgon.errors import GorgonError

MAMBA = "linear_attention"  # transformers reads "mamba" as this


class GraniteMoeHybrid(Granite):
    layer_kinds = (FULL, MAMBA)

    def mixer(self, index: int, weights: WeightScope) -> Block:
        return self.mambas.get(index) or super().mixer(index, weights)

    def caches(self) -> list[Cache]:
        return [*super().caches(), *self.mambas.values()]

    @cached_property
    def mambas(self) -> dict[int, Mamba2]:
        config = self.config
        return {
            index: Mamba2.declare(
                self.layer_weights(index).within("mamba."),
                hidden=self.hidden,
                heads=config.mamba_n_heads,
                head_size=config.mamba_d_head,
                state_size=config.mamba_d_state,
                groups=config.mamba_n_groups,
                taps=config.mamba_d_conv,
                bias=config.mamba_proj_bias,
                convolution_bias=config.mamba_conv_bias,
                activation=config.hidden_act,
                step_limits=config.time_step_limit,
                epsilon=config.rms_norm_eps,
            )
            for index, kind in enumerate(self.layer_types)
            if kind == MAMBA
        }

    def rope(self, layer_type: str) -> Rope | None:
        kind = self.config.position_embedding_type
        if kind not in ("rope", "nope", None):
            raise GorgonError(f"config.json has the position_embedding_type {kind!r}; Gorgon supports rope and nope")
        return super().rope(layer_type) if kind == "rope" else None

    def mlp(self, index: int, weights: WeightScope) -> Block:
        config = self.config
        own = weights.within("shared_mlp.")
        width = config.shared_intermediate_size
        shared = GatedMlp(
            Linear.declare(own, {"input_linear": 2 * width}, self.hidden, gated=True),
            Linear.declare(own, {"output_linear": self.hidden}, width),
            activation_of(config.hidden_act, gated=True),
        )
        return granite_experts(config, weights, shared=shared) if config.num_local_experts else shared


build = GraniteMoeHybrid.build
