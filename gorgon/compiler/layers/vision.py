"""The parts of a vision transformer that several towers share."""

import math
from dataclasses import dataclass
from typing import Any

from gorgon.compiler.graph import Graph, Tensor
from gorgon.compiler.layers.basic import LayerNorm, Linear, Mlp, activation_of, add
from gorgon.compiler.layers.decoder import Block, Chain, DecoderLayer
from gorgon.compiler.layers.encoder import EncoderAttention, lookup
from gorgon.compiler.layers.weights import WeightScope
from gorgon.errors import GorgonError
from gorgon.formats.recipes import Recipe

CHANNELS = 3  # red, green and blue


def check_sizes(config: Any, *keys: str) -> None:
    """Checks numbers of a tower's config that are computed with. Declaring a weight checks those of its shape."""
    for key in keys:
        if type(value := getattr(config, key)) is not int or value < 1:
            raise GorgonError(f"vision_config.{key} in config.json is {value!r}; give a positive whole number")


def axial_theta(config: Any) -> float:
    """Returns the base of a tower's 2-D RoPE."""
    kind = config.rope_parameters["rope_type"]
    theta = config.rope_parameters["rope_theta"]
    if kind != "axial" or type(theta) not in (int, float) or not 0 < theta < math.inf:
        raise GorgonError(f"config.json gives the tower {kind} RoPE with the base {theta!r}; give axial, and a number")
    return theta


def patch_embedding(store: WeightScope, name: str, stored_shape: tuple[int, ...], bias: bool = True) -> Linear:
    """Declares a convolution whose stride is its size, as a matrix over whole patches. Pixels are never quantised."""
    width, *patch = stored_shape
    weight = store.unquantized().reshaped(f"{name}.weight", stored_shape, math.prod(patch))
    return Linear(weight, store.vector({f"{name}.bias": width}) if bias else None)


def vit_layers(config: Any, store: WeightScope, count: int) -> list[Block]:
    """Declares the first layers of a CLIP or SigLIP encoder."""
    width = config.hidden_size
    inner = config.intermediate_size

    def layer(weights: WeightScope) -> DecoderLayer:
        return DecoderLayer(
            LayerNorm.declare(weights, "layer_norm1", width, config.layer_norm_eps),
            EncoderAttention.declare(weights.within("self_attn."), width, config.num_attention_heads),
            LayerNorm.declare(weights, "layer_norm2", width, config.layer_norm_eps),
            Mlp(
                Linear.declare(weights, {"mlp.fc1": inner}, width, bias=True),
                Linear.declare(weights, {"mlp.fc2": width}, inner, bias=True),
                activation_of(config.hidden_act, gated=False),
            ),
        )

    return [layer(store.within(f"encoder.layers.{index}.")) for index in range(count)]


@dataclass(frozen=True)
class Siglip:
    """SigLIP's vision transformer, without its pooling head. It takes the inputs "patches" and "positions"."""

    patches: Linear
    positions: Recipe
    layers: Block  # with the final norm

    @classmethod
    def declare(cls, config: Any, store: WeightScope) -> "Siglip":
        check_sizes(config, "image_size", "patch_size")
        width = config.hidden_size
        size = config.patch_size
        if size > config.image_size:
            raise GorgonError(f"config.json has patches of {size} pixels in images of {config.image_size}; correct it")
        patches = patch_embedding(store, "embeddings.patch_embedding", (width, config.num_channels, size, size))
        places = (config.image_size // size) ** 2
        positions = store.unquantized().matrix({"embeddings.position_embedding.weight": places}, width)
        norm = LayerNorm.declare(store, "post_layernorm", width, config.layer_norm_eps)
        return cls(patches, positions, Chain([*vit_layers(config, store, config.num_hidden_layers), norm]))

    @property
    def rows(self) -> int:
        """The number of patches in an image."""
        return self.positions.shape[0]

    def __call__(self, g: Graph) -> Tensor:
        x = self.patches(g, g.input("patches", "float32", self.patches.weight.shape[1]))
        return self.layers(g, add(g, x, lookup(g, self.positions, g.input("positions", "int32", 1))))
