"""Multimodal Gemma 4: a vision transformer of Gemma's own blocks and average pooling, before the text model."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from tvm import relax

from gorgon.compiler.graph import Graph, Tensor, dimensions
from gorgon.compiler.layers.assembly import text_part
from gorgon.compiler.layers.basic import GatedMlp, Linear, RmsNorm, activation_of, add, rescale
from gorgon.compiler.layers.clamped import ClampedLinear, ClampedMlp
from gorgon.compiler.layers.decoder import Block, Chain, Decoder, Vision
from gorgon.compiler.layers.encoder import AxialRope, Encoder, EncoderAttention, gather_rows, lookup
from gorgon.compiler.layers.vision import CHANNELS, axial_theta, check_sizes
from gorgon.compiler.layers.weights import WeightScope
from gorgon.compiler.models.gemma4_text import Gemma4
from gorgon.tir_kernels.ops.norms import AddNormed

_IMAGE_ROWS = 280  # unless the config says otherwise


def build(config: Any, store: WeightScope) -> Decoder:
    return with_tower(config, store, _tower)


def with_tower(config: Any, store: WeightScope, tower: Callable[[Any, int, WeightScope], Encoder]) -> Decoder:
    """`tower` is given the config, the most rows of an image, and its weights."""
    decoder = Gemma4.build(*text_part(config, store))
    if config.vision_config is None:
        return decoder
    rows = getattr(config, "vision_soft_tokens_per_image", _IMAGE_ROWS)
    whole_rows = rows if config.text_config.use_bidirectional_attention == "vision" else 0
    return replace(decoder, vision=Vision(partial(tower, config, rows), whole_rows))


def projection(config: Any, store: WeightScope, width: int) -> Block:
    """Declares what takes a tower's rows to the text model's width. Its norm has no weight."""
    norm = RmsNorm(store.constant("projection_norm", (1.0,) * width), config.vision_config.rms_norm_eps)
    return Chain([norm, Linear.declare(store, {"embedding_projection": config.text_config.hidden_size}, width)])


@dataclass(frozen=True)
class _Layer:
    """Each block has a norm before it, and another before its result joins the residual stream."""

    blocks: Sequence[tuple[RmsNorm, Block, RmsNorm]]

    def __call__(self, g: Graph, x: Tensor) -> Tensor:
        for before, block, after in self.blocks:
            residual = AddNormed(dimensions(x)[1], after.epsilon)
            [x] = g.call(residual, x=x, addend=block(g, before(g, x)), weight=g.weight(after.weight))
        return x


def _tower(config: Any, rows: int, store: WeightScope) -> Encoder:
    """A pass is one image."""
    settings = config.vision_config
    check_sizes(settings, "patch_size", "pooling_kernel_size", "num_hidden_layers", "num_key_value_heads")
    width = settings.hidden_size
    pixels = CHANNELS * settings.patch_size**2
    pooled = settings.pooling_kernel_size**2
    weights = store.within("model.vision_tower.")
    embedder = weights.within("patch_embedder.").unquantized()
    patches = Linear.declare(embedder, {"input_proj": width}, pixels)
    positions = embedder.reshaped("position_embedding_table", (2, settings.position_embedding_size, width), width)
    scopes = [weights.within(f"encoder.layers.{index}.") for index in range(settings.num_hidden_layers)]
    layers = Chain([_layer(settings, scope) for scope in scopes])
    project = projection(config, store.within("model.embed_vision."), width)

    def forward(g: Graph) -> Tensor:
        x = patches(g, g.input("patches", "float32", pixels))
        x = layers(g, add(g, x, lookup(g, positions, g.input("positions", "int32", 2))))
        x = rescale(g, gather_rows(g, x, g.input("merged", "int32", pooled, per="outputs"), mean=True), width**0.5)
        if settings.standardize:
            x = g.emit(relax.op.subtract(x, g.weight(weights.vector({"std_bias": width}))))
            x = g.emit(relax.op.multiply(x, g.weight(weights.vector({"std_scale": width}))))
        return project(g, x)

    return Encoder(forward, rows * pooled, rows)


def _layer(settings: Any, store: WeightScope) -> Block:
    def norm(name: str, size: int = settings.hidden_size) -> RmsNorm:
        return RmsNorm.declare(store, name, size, settings.rms_norm_eps)

    def linear(parts: Mapping[str, int], inputs: int) -> Block:
        weights = store.within("self_attn.")
        if settings.use_clipped_linears:
            return ClampedLinear.declare(weights, parts, inputs)
        return Linear.declare(weights, {f"{name}.linear": outputs for name, outputs in parts.items()}, inputs)

    size = settings.head_dim
    queries = settings.num_attention_heads * size
    keys = settings.num_key_value_heads * size
    attention = EncoderAttention(
        linear({"q_proj": queries, "k_proj": keys, "v_proj": keys}, settings.hidden_size),
        linear({"o_proj": settings.hidden_size}, queries),
        settings.num_attention_heads,
        settings.num_key_value_heads,
        size,
        scale=1.0,
        norms=(norm("self_attn.q_norm", size), norm("self_attn.k_norm", size)),
        value_norm=True,
        rope=AxialRope(axial_theta(settings), split=True),
    )
    mlp = _mlp(settings, store.within("mlp."))
    return _Layer(
        [
            (norm("input_layernorm"), attention, norm("post_attention_layernorm")),
            (norm("pre_feedforward_layernorm"), mlp, norm("post_feedforward_layernorm")),
        ]
    )


def _mlp(settings: Any, store: WeightScope) -> Block:
    hidden = settings.hidden_size
    width = settings.intermediate_size
    if settings.use_clipped_linears:
        return ClampedMlp.declare(store, hidden, width, settings.hidden_activation)
    return GatedMlp(
        Linear.declare(store, {"gate_proj.linear": width, "up_proj.linear": width}, hidden, gated=True),
        Linear.declare(store, {"down_proj.linear": hidden}, width),
        activation_of(settings.hidden_activation, gated=True),
    )
