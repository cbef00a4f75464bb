"""Gemma 4: heads sized by the type of layer, K/V that later layers share, per-layer embeddings, and experts."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

from gorgon.compiler.graph import Graph, Tensor, dimensions
from gorgon.compiler.layers.assembly import FULL, SLIDING, Assembly
from gorgon.compiler.layers.attention import Attention, KvCache
from gorgon.compiler.layers.basic import GatedMlp, Linear, RmsNorm, activation_of, add
from gorgon.compiler.layers.decoder import Block, Chain, Decoder
from gorgon.compiler.layers.moe import ExpertNames, Experts, Routing
from gorgon.compiler.layers.per_layer import PerLayerInputs, PerLayerMlp
from gorgon.compiler.layers.weights import WeightScope
from gorgon.errors import GorgonError
from gorgon.formats.recipes import EXPERT, Recipe
from gorgon.tir_kernels.ops.attention import Projected
from gorgon.tir_kernels.ops.norms import AddNormed

_EXPERT_NAMES = ExpertNames(
    ("router.proj.weight",),
    ("experts.gate_up_proj",),
    ("experts.down_proj",),
    tuple(f"experts.{EXPERT}.{part}_proj.weight" for part in ("gate", "up", "down")),
)
_PER_LAYER_SETTINGS = {"head_dim", "num_key_value_heads"}


@dataclass(frozen=True)
class _Layer:
    """Each block's result is normed and added to the residual stream. The last sum is multiplied by `scalar`."""

    blocks: Sequence[tuple[Block, RmsNorm]]
    scalar: Recipe
    starts: PerLayerInputs | None  # which the first layer computes for all

    def __call__(self, g: Graph, x: Tensor) -> Tensor:
        if self.starts:
            self.starts.compute(g, x)
        for count, (block, norm) in enumerate(self.blocks, 1):
            residual = AddNormed(dimensions(x)[1], norm.epsilon, scaled=count == len(self.blocks))
            [x] = g.call(residual, x=x, addend=block(g, x), weight=g.weight(norm.weight), scale=g.weight(self.scalar))
        return x


@dataclass(frozen=True)
class _MlpAndExperts:
    """The MLP, the router and the experts each have a norm of their own before them."""

    mlp: Block
    router_norm: Block
    experts_norm: Block
    experts: Experts
    result_norm: Block  # of the experts' sum

    def __call__(self, g: Graph, x: Tensor) -> Tensor:
        routed = self.experts(g, self.experts_norm(g, x), router_input=self.router_norm(g, x))
        return add(g, self.mlp(g, x), self.result_norm(g, routed))


class Gemma4(Assembly):
    layer_kinds = (FULL, SLIDING)

    def decoder(self) -> Decoder:
        cap = self.config.final_logit_softcapping
        return replace(super().decoder(), embedding_scale=self.hidden**0.5, logit_cap=cap)

    def layers(self) -> list[Block]:
        if others := sorted(set(self.config.per_layer_attributes or ()) - _PER_LAYER_SETTINGS):
            raise GorgonError(f"config.json sets {others[0]} in per_layer_config; give one value for all layers")
        return [self._layer(index, self.layer_weights(index)) for index in range(len(self.layer_types))]

    def layer_config(self, layer_type: str) -> Any:
        try:
            return self.config.per_layer_config[layer_type]
        except ValueError as error:
            raise GorgonError(
                f"per_layer_config in config.json differs between the {layer_type} layers; give them the same heads"
            ) from error

    @cached_property
    def storing_layers(self) -> int:
        """How many layers, from the first, have keys and values of their own."""
        shared = self.config.num_kv_shared_layers
        count = max(len(self.layer_types) - shared, 0)
        if set(self.layer_types[:count]) != set(self.layer_types):
            raise GorgonError(
                f"num_kv_shared_layers in config.json is {shared}, so some have no K/V to share; lower it"
            )
        return count

    @cached_property
    def kv_caches(self) -> dict[str, KvCache]:
        """Only in the sliding layers may an image's rows see each other."""
        return {
            kind: replace(cache, shape=replace(cache.shape, causal=kind == FULL))
            for kind, cache in super().kv_caches.items()
        }

    def cached_layers(self, layer_type: str) -> int:
        return self.layer_types[: self.storing_layers].count(layer_type)

    def attention(self, index: int, weights: WeightScope) -> Attention:
        cache, place = self.kv_cache(index)
        parts: Projected = "qk" if self.config.attention_k_eq_v and self.layer_types[index] == FULL else "qkv"
        if index >= self.storing_layers:
            parts = "q"
            place = cache.shape.layers - 1
        bias = self.config.attention_bias
        block = Attention.declare(weights, cache, place, self.hidden, self.hidden, bias, bias, parts=parts)
        norms = tuple(self.rms_norm(weights, f"{part}_norm", cache.shape.head_size) for part in parts[:2])
        return replace(block, norms=norms, norms_values=True, scale=1.0)

    def mlp(self, index: int, weights: WeightScope) -> Block:
        """Returns the MLP with its norm, and any experts beside it."""
        config = self.config
        is_wide = config.use_double_wide_mlp and index >= self.storing_layers
        width = config.intermediate_size * (2 if is_wide else 1)
        mlp = GatedMlp.declare(weights.within("mlp."), self.hidden, width, config.hidden_activation)
        blocks: list[Block] = [self.norm(weights, "pre_feedforward_layernorm"), mlp]
        if not getattr(config, "enable_moe_block", False):
            return Chain(blocks)
        if not config.num_experts or not config.moe_intermediate_size or not config.top_k_experts:
            raise GorgonError(
                "config.json sets enable_moe_block; give num_experts, top_k_experts and moe_intermediate_size too"
            )
        experts = Experts.declare(
            weights,
            _EXPERT_NAMES,
            count=config.num_experts,
            chosen=config.top_k_experts,
            hidden=self.hidden,
            width=config.moe_intermediate_size,
            activation=config.hidden_activation,
            routing=Routing(expert_scales="router.per_expert_scale"),
        )
        return _MlpAndExperts(
            Chain([*blocks, self.norm(weights, "post_feedforward_layernorm_1")]),
            RmsNorm(weights.scaled(self.hidden**-0.5).vector({"router.scale": self.hidden}), config.rms_norm_eps),
            self.norm(weights, "pre_feedforward_layernorm_2"),
            experts,
            self.norm(weights, "post_feedforward_layernorm_2"),
        )

    def _layer(self, index: int, weights: WeightScope) -> Block:
        inputs = self._per_layer_inputs
        blocks: dict[str, Block] = {
            "post_attention_layernorm": Chain([self.norm(weights, "input_layernorm"), self.mixer(index, weights)]),
            "post_feedforward_layernorm": self.mlp(index, weights),
        }
        if inputs:
            width = inputs.norm.group_width
            gate = Linear.declare(weights, {"per_layer_input_gate": width}, self.hidden)
            down = Linear.declare(weights, {"per_layer_projection": self.hidden}, width)
            activation = activation_of(self.config.hidden_activation, gated=False)
            blocks["post_per_layer_input_norm"] = PerLayerMlp(gate, down, activation, inputs, index)
        normed = [(block, self.rms_norm(weights, name, self.hidden)) for name, block in blocks.items()]
        return _Layer(normed, weights.vector({"layer_scalar": 1}), starts=inputs if index == 0 else None)

    @cached_property
    def _per_layer_inputs(self) -> PerLayerInputs | None:
        config = self.config
        if not (width := getattr(config, "hidden_size_per_layer_input", 0)):
            return None
        entries = config.vocab_size_per_layer_input
        if entries < config.vocab_size:
            raise GorgonError(f"vocab_size_per_layer_input in config.json is {entries}; give at least vocab_size")
        store = self.store.within("model.")
        layers = len(self.layer_types)
        pad_token = config.pad_token_id or 0  # whose entry an image's rows read
        if not 0 <= pad_token < entries:
            raise GorgonError(f"pad_token_id in config.json is {pad_token}; give a token of the vocabulary")
        return PerLayerInputs.declare(store, entries, self.hidden, layers, width, config.rms_norm_eps, pad_token)


build = Gemma4.build
