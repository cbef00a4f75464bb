"""Multimodal Gemma 4 without a tower: each large patch of an image is projected straight to a row of the prompt."""

from typing import Any

from gorgon.compiler.graph import Graph, Tensor
from gorgon.compiler.layers.basic import LayerNorm, Linear, add
from gorgon.compiler.layers.decoder import Chain, Decoder
from gorgon.compiler.layers.encoder import Encoder, lookup
from gorgon.compiler.layers.vision import CHANNELS
from gorgon.compiler.layers.weights import WeightScope
from gorgon.compiler.models.gemma4 import projection, with_tower

_EPSILON = 1e-5  # torch's default, which the config cannot change


def build(config: Any, store: WeightScope) -> Decoder:
    return with_tower(config, store, _embedder)


def _embedder(config: Any, rows: int, store: WeightScope) -> Encoder:
    """A pass is one image. The published names come first, and transformers' own are their aliases."""
    settings = config.vision_config
    width = settings.mm_embed_dim
    pixels = CHANNELS * settings.model_patch_size**2
    weights = store.also("model.vision_embedder.", "model.embed_vision.").within("model.vision_embedder.")
    patches = Chain(
        [
            LayerNorm.declare(weights, "patch_ln1", pixels, _EPSILON),
            Linear.declare(weights.unquantized(), {"patch_dense": width}, pixels, bias=True),
            LayerNorm.declare(weights, "patch_ln2", width, _EPSILON),
        ]
    )
    positions = weights.unquantized().reshaped("pos_embedding", (settings.mm_posemb_size, 2, width), width)
    norm = LayerNorm.declare(weights, "pos_norm", width, _EPSILON)
    projector = store.also("model.embed_vision.", "model.embed_vision.multimodal_embedder.")
    project = projection(config, projector.within("model.embed_vision."), width)

    def forward(g: Graph) -> Tensor:
        x = patches(g, g.input("patches", "float32", pixels))
        return project(g, norm(g, add(g, x, lookup(g, positions, g.input("positions", "int32", 2)))))

    return Encoder(forward, rows)
