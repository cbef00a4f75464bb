"""Qwen3.5's text model: gated delta rule layers, with gated attention in every few."""

from functools import cached_property
from typing import Any

from gorgon.compiler.layers.assembly import FULL, Assembly
from gorgon.compiler.layers.decoder import Block, Cache, Decoder
from gorgon.compiler.layers.delta_net import GatedDeltaNet
from gorgon.compiler.layers.weights import WeightScope
from gorgon.errors import GorgonError

LINEAR = "linear_attention"


class Qwen35(Assembly):
    """Its RoPE has sections for the axes of an image. For text they share one position, which is plain RoPE."""

    layer_kinds = (FULL, LINEAR)
    partial_rotary = True
    head_norms = True
    gated_attention = True
    norm_offset = 1.0
    packs_by_key_head = False  # as `GatedDeltaNet.declare` has it

    def decoder(self) -> Decoder:
        for option, supported in {"attn_output_gate": (True,), "output_gate_type": ("swish", "silu")}.items():
            if (value := getattr(self.config, option, supported[0])) not in supported:
                raise GorgonError(f"config.json sets {option} to {value!r}; Gorgon supports only {supported[0]!r}")
        return super().decoder()

    def mixer(self, index: int, weights: WeightScope) -> Block:
        return self._delta_nets[index] if index in self._delta_nets else super().mixer(index, weights)

    def caches(self) -> list[Cache]:
        return [*super().caches(), *self._delta_nets.values()]

    @cached_property
    def _delta_nets(self) -> dict[int, GatedDeltaNet]:
        return {
            index: GatedDeltaNet.declare(
                self.config, self.layer_weights(index).within("linear_attn."), self.packs_by_key_head
            )
            for index, kind in enumerate(self.layer_types)
            if kind == LINEAR
        }


def build(config: Any, store: WeightScope) -> Decoder:
    # A text model that was cut out of the multimodal one often keeps its names.
    return Qwen35.build(config, store.also("model.", "model.language_model."))
