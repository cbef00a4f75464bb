"""Phi-3 vision: CLIP, windows of four patches with learned separators, and an MLP, before Phi-3.

transformers has no class for it, so its config is read as Phi-3's.
"""

from dataclasses import replace
from functools import partial
from types import SimpleNamespace
from typing import Any

from gorgon.compiler.graph import Graph, Tensor
from gorgon.compiler.layers.basic import LayerNorm, Linear, Mlp, add
from gorgon.compiler.layers.decoder import Chain, Decoder, Vision
from gorgon.compiler.layers.encoder import Encoder, gather_rows, lookup
from gorgon.compiler.layers.vision import CHANNELS, check_sizes, patch_embedding, vit_layers
from gorgon.compiler.layers.weights import WeightScope
from gorgon.compiler.models.phi3 import Phi3
from gorgon.errors import GorgonError

# ViT-L/14 at 336 pixels, which the published configs only name. A `vision_config` overrides these.
_CLIP = {
    "hidden_size": 1024,
    "intermediate_size": 4096,
    "num_hidden_layers": 24,
    "num_attention_heads": 16,
    "image_size": 336,
    "patch_size": 14,
    "hidden_act": "quick_gelu",
    "layer_norm_eps": 1e-5,
}
# All that Microsoft's code runs, by section of the config.
_SUPPORTED: dict[str, dict[str, Any]] = {
    "embd_layer": {
        "use_hd_transform": True,
        "with_learnable_separator": True,
        "hd_transform_order": "sub_glb",
        "projection_cls": "mlp",
    },
    "img_processor": {"model_name": "openai/clip-vit-large-patch14-336", "type_feature": "patch", "layer_idx": -2},
}
_WINDOW = 2  # patches a side


def build(config: Any, store: WeightScope) -> Decoder:
    return replace(Phi3.build(config, store), vision=Vision(partial(_tower, config)))


def _tower(config: Any, store: WeightScope) -> Encoder:
    """A pass is one tile, whose first row is the class token. Its outputs are its windows, and then separators."""
    settings = _clip_settings(config)
    width = settings.hidden_size
    size = settings.patch_size
    side = settings.image_size // size
    rows = 1 + side**2
    merged = _WINDOW**2 * width
    weights = store.within("model.vision_embed_tokens.")
    clip = weights.within("img_processor.vision_model.")
    embeddings = clip.within("embeddings.").unquantized()
    patches = patch_embedding(embeddings, "patch_embedding", (width, CHANNELS, size, size), bias=False)
    row_tables = {
        "classes": embeddings.reshaped("class_embedding", (width,), width),
        "positions": embeddings.matrix({"position_embedding.weight": rows}, width),
    }
    separators = {
        "newlines": weights.unquantized().reshaped("sub_GN", (1, 1, 1, merged), merged),
        "dividers": weights.unquantized().reshaped("glb_GN", (1, 1, merged), merged),
    }
    norm = LayerNorm.declare(clip, "pre_layrnorm", width, settings.layer_norm_eps)
    layers = Chain([norm, *vit_layers(settings, clip, settings.num_hidden_layers - 1)])  # the last is not used
    projection = Mlp(
        Linear.declare(weights, {"img_projection.0": config.hidden_size}, merged, bias=True),
        Linear.declare(weights, {"img_projection.2": config.hidden_size}, config.hidden_size, bias=True),
        "gelu",
    )

    def forward(g: Graph) -> Tensor:
        x = patches(g, g.input("patches", "float32", patches.weight.shape[1]))
        for name, table in row_tables.items():
            x = add(g, x, lookup(g, table, g.input(name, "int32", 1)))
        x = gather_rows(g, layers(g, x), g.input("merged", "int32", _WINDOW**2, per="outputs"))
        for name, table in separators.items():
            x = add(g, x, lookup(g, table, g.input(name, "int32", 1, per="outputs")))
        return projection(g, x)

    lines = side // _WINDOW
    return Encoder(forward, rows, outputs=lines * (lines + 1) + 1)


def _clip_settings(config: Any) -> Any:
    for section, supported in _SUPPORTED.items():
        for key, value in supported.items():
            if (given := _section(config, section).get(key, value)) != value:
                raise GorgonError(f"config.json sets {section}.{key} to {given!r}; Gorgon supports only {value!r}")
    settings = SimpleNamespace(**_CLIP | _section(config, "vision_config"))
    check_sizes(settings, "image_size", "patch_size", "num_hidden_layers", "num_attention_heads")
    return settings


def _section(config: Any, name: str) -> dict[str, Any]:
    if not isinstance(section := getattr(config, name, None) or {}, dict):
        raise GorgonError(f"{name} in config.json is {section!r}; give an object")
    return section
