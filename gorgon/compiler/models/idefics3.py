"""Idefics 3, as in the first SmolVLMs: SigLIP, a pixel shuffle and a projection, before a Llama."""

from dataclasses import replace
from functools import partial
from typing import Any

from gorgon.compiler.graph import Graph, Tensor
from gorgon.compiler.layers.assembly import text_part
from gorgon.compiler.layers.basic import Linear
from gorgon.compiler.layers.decoder import Decoder, Vision
from gorgon.compiler.layers.encoder import Encoder, gather_rows
from gorgon.compiler.layers.vision import Siglip
from gorgon.compiler.layers.weights import WeightScope
from gorgon.compiler.models import llama
from gorgon.errors import GorgonError


def build(config: Any, store: WeightScope) -> Decoder:
    if (kind := config.text_config.model_type) != "llama":
        raise GorgonError(f"config.json has a text model of the type {kind!r}; this family supports llama")
    decoder = llama.build(*text_part(config, store.also("model.", "model.text_model.")))
    return replace(decoder, vision=Vision(partial(_tower, config)))


def _tower(config: Any, store: WeightScope) -> Encoder:
    """A pass is one tile."""
    siglip = Siglip.declare(config.vision_config, store.within("model.vision_model."))
    merged = config.scale_factor**2
    parts = {"model.connector.modality_projection.proj": config.text_config.hidden_size}
    projection = Linear.declare(store, parts, merged * config.vision_config.hidden_size)

    def forward(g: Graph) -> Tensor:
        return projection(g, gather_rows(g, siglip(g), g.input("merged", "int32", merged, per="outputs")))

    return Encoder(forward, siglip.rows, siglip.rows // merged)
