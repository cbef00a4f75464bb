"""Multimodal Gemma 3: SigLIP, average pooling and a projection, before the text model."""

import math
from dataclasses import replace
from functools import partial
from typing import Any

from gorgon.compiler.graph import Graph, Tensor
from gorgon.compiler.layers.assembly import text_part
from gorgon.compiler.layers.basic import Linear, RmsNorm
from gorgon.compiler.layers.decoder import Decoder, Vision
from gorgon.compiler.layers.encoder import Encoder, gather_rows
from gorgon.compiler.layers.vision import Siglip
from gorgon.compiler.layers.weights import WeightScope
from gorgon.compiler.models.gemma3_text import Gemma3
from gorgon.errors import GorgonError

_TOWER = "model.vision_tower.vision_model."


def build(config: Any, store: WeightScope) -> Decoder:
    if config.text_config.final_logit_softcapping:  # transformers applies it only outside this wrapper
        raise GorgonError("config.json sets final_logit_softcapping, which Gemma 3 does not use here; set it to null")
    vision = Vision(partial(_tower, config), whole_rows=config.mm_tokens_per_image)
    return replace(Gemma3.build(*text_part(config, store)), vision=vision)


def _tower(config: Any, store: WeightScope) -> Encoder:
    """A pass is one image, or one crop of it."""
    settings = config.vision_config
    width = settings.hidden_size
    weights = store.also(_TOWER, "model.vision_tower.").also(_TOWER, "vision_tower.").within(_TOWER)
    siglip = Siglip.declare(settings, weights)
    outputs = config.mm_tokens_per_image
    if outputs < 1 or math.isqrt(outputs) ** 2 != outputs or siglip.rows % outputs:
        raise GorgonError(f"config.json pools {siglip.rows} patches into {outputs} tokens; correct mm_tokens_per_image")
    projector = store.within("model.multi_modal_projector.")
    norm = RmsNorm.declare(projector.scaled(offset=1.0), "mm_soft_emb_norm", width, settings.layer_norm_eps)
    parts = {"mm_input_projection_weight": config.text_config.hidden_size}
    projection = Linear(projector.transposed().matrix(parts, width))

    def forward(g: Graph) -> Tensor:
        merged = g.input("merged", "int32", siglip.rows // outputs, per="outputs")
        return projection(g, norm(g, gather_rows(g, siglip(g), merged, mean=True)))

    return Encoder(forward, siglip.rows, outputs)
