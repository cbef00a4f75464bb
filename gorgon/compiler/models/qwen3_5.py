"""Multimodal Qwen3.5: a vision transformer with 2-D RoPE and a patch merger, before the text model."""

from dataclasses import replace
from functools import partial
from typing import Any

from gorgon.compiler.graph import Graph, Tensor
from gorgon.compiler.layers.assembly import text_part
from gorgon.compiler.layers.basic import LayerNorm, Linear, Mlp, activation_of, add
from gorgon.compiler.layers.decoder import Block, Chain, Decoder, DecoderLayer, Vision
from gorgon.compiler.layers.encoder import AxialRope, Encoder, EncoderAttention, gather_rows, lookup
from gorgon.compiler.layers.vision import CHANNELS, axial_theta, check_sizes, patch_embedding
from gorgon.compiler.layers.weights import WeightScope
from gorgon.compiler.models.qwen3_5_text import Qwen35
from gorgon.errors import GorgonError

# It holds 1920 x 1080 pixels. Checkpoints allow eight times as many, whose attention would cost 64 times as much.
_MAX_PATCHES = 8192
_EPSILON = 1e-6  # which the config cannot change
_ROPE_SECTIONS = (11, 11, 10)  # unless the config says otherwise
_TAPS = 4  # a patch's position is interpolated between that many learned ones


def build(config: Any, store: WeightScope) -> Decoder:
    return with_tower(config, Qwen35.build(*text_part(config, store)))


def with_tower(config: Any, decoder: Decoder) -> Decoder:
    return replace(decoder, vision=Vision(partial(_tower, config), rope_sections=_rope_sections(config)))


def _rope_sections(config: Any) -> tuple[int, ...]:
    """Returns none if the config has too few, since text needs none. As in transformers, a fourth is ignored."""
    sections = config.text_config.rope_parameters.get("mrope_section", _ROPE_SECTIONS)
    return tuple(sections[: len(_ROPE_SECTIONS)]) if len(sections) >= len(_ROPE_SECTIONS) else ()


def _tower(config: Any, store: WeightScope) -> Encoder:
    """A pass is one image."""
    if not _rope_sections(config):
        raise GorgonError("mrope_section in config.json is too short; give time's, height's and width's")
    settings = config.vision_config
    check_sizes(settings, "patch_size", "temporal_patch_size", "spatial_merge_size", "depth", "num_heads")
    weights = store.within("model.visual.")
    width = settings.hidden_size
    size = settings.patch_size
    merged = settings.spatial_merge_size**2
    patches = patch_embedding(weights, "patch_embed.proj", (width, CHANNELS, settings.temporal_patch_size, size, size))
    positions = weights.unquantized().matrix({"pos_embed.weight": settings.num_position_embeddings}, width)
    layers = [_layer(settings, weights.within(f"blocks.{index}.")) for index in range(settings.depth)]
    norm = LayerNorm.declare(weights, "merger.norm", width, _EPSILON)
    merger = _mlp(weights.within("merger."), merged * width, merged * width, config.text_config.hidden_size, "gelu")

    def forward(g: Graph) -> Tensor:
        x = patches(g, g.input("patches", "float32", patches.weight.shape[1]))
        taps = g.input("positions", "int32", _TAPS)
        x = add(g, x, lookup(g, positions, taps, g.input("position_weights", "float32", _TAPS)))
        x = Chain([*layers, norm])(g, x)
        return merger(g, gather_rows(g, x, g.input("merged", "int32", merged, per="outputs")))

    return Encoder(forward, _MAX_PATCHES, _MAX_PATCHES // merged)


def _layer(settings: Any, store: WeightScope) -> Block:
    width = settings.hidden_size
    plain = EncoderAttention.declare(store, width, settings.num_heads, ("attn.qkv", "attn.proj"))
    attention = replace(plain, rope=AxialRope(axial_theta(settings)))
    return DecoderLayer(
        LayerNorm.declare(store, "norm1", width, _EPSILON),
        attention,
        LayerNorm.declare(store, "norm2", width, _EPSILON),
        _mlp(store.within("mlp."), width, settings.intermediate_size, width, settings.hidden_act),
    )


def _mlp(store: WeightScope, inputs: int, inner: int, outputs: int, activation: str) -> Mlp:
    return Mlp(
        Linear.declare(store, {"linear_fc1": inner}, inputs, bias=True),
        Linear.declare(store, {"linear_fc2": outputs}, inner, bias=True),
        activation_of(activation, gated=False),
    )
