"""BERT: an encoder with learned positions and post-norm layers. The host pools its rows, and applies any head."""

from dataclasses import dataclass, replace
from typing import Any

from gorgon.compiler.graph import Graph, Tensor
from gorgon.compiler.layers.basic import Embedding, LayerNorm, Linear, Mlp, activation_of, add
from gorgon.compiler.layers.decoder import Block, Chain
from gorgon.compiler.layers.encoder import Encoder, EncoderAttention, lookup
from gorgon.compiler.layers.weights import Rows, WeightScope
from gorgon.errors import GorgonError

_LEAST_ROWS = 4096  # in a pass, which is enough to fill a GPU
_LAST_EXACT_MLPS = 2  # layers, whose up projections stay floats at q8
_PROJECTIONS = ("attention.self.query", "attention.self.key", "attention.self.value")
_ATTENTION_OUTPUT = "attention.output.dense"


@dataclass(frozen=True)
class PostNorm:
    """norm(x + block(x))."""

    block: Block
    norm: Block

    def __call__(self, g: Graph, x: Tensor) -> Tensor:
        return self.norm(g, add(g, x, self.block(g, x)))


def encoder(config: Any, store: WeightScope, first_position: int = 0) -> Encoder:
    """The inputs are each row's token, token type and position. Position 0 is that row of the checkpoint's table."""
    _check(config, first_position)
    hidden = config.hidden_size
    tables = store.within("embeddings.")
    positions = Rows(config.max_position_embeddings, ((first_position, config.max_position_embeddings),))
    tokens = Embedding.declare(tables, (config.vocab_size, hidden), "word_embeddings").table
    addends = {
        "types": tables.unquantized().matrix({"token_type_embeddings.weight": config.type_vocab_size}, hidden),
        "positions": tables.unquantized().matrix({"position_embeddings.weight": positions}, hidden),
    }
    layers = [_layer(config, store, index) for index in range(config.num_hidden_layers)]
    stack = Chain([_norm(config, tables), *layers])

    def forward(g: Graph) -> Tensor:
        x = lookup(g, tokens, g.input("tokens", "int32", 1))
        for name, table in addends.items():
            x = add(g, x, lookup(g, table, g.input(name, "int32", 1)))
        return stack(g, x)

    context = config.max_position_embeddings - first_position
    return Encoder(forward, rows=max(context, _LEAST_ROWS), context=context, vocabulary=config.vocab_size)


def build(config: Any, store: WeightScope) -> Encoder:
    return encoder(config, store.also("", "bert."))


def _check(config: Any, first_position: int) -> None:
    for option in ("is_decoder", "add_cross_attention"):
        if getattr(config, option):
            raise GorgonError(f"config.json sets {option}; give a model that is only an encoder")
    if (kind := getattr(config, "position_embedding_type", "absolute")) != "absolute":
        raise GorgonError(f"config.json has the position_embedding_type {kind!r}; Gorgon supports absolute")
    if not 0 <= first_position < config.max_position_embeddings:
        raise GorgonError("config.json has no position after its pad_token_id; correct that or max_position_embeddings")


def _layer(config: Any, store: WeightScope, index: int) -> Block:
    weights = store.in_layer(index, f"encoder.layer.{index}.")
    hidden = config.hidden_size
    width = config.intermediate_size
    # The special tokens' rows have a few huge elements. As int8, they would spoil a short text in these matmuls.
    exact = weights.unquantized() if weights.quantization == "q8" else weights
    is_late = index >= config.num_hidden_layers - _LAST_EXACT_MLPS
    attention = replace(
        EncoderAttention.declare(weights, hidden, config.num_attention_heads, (*_PROJECTIONS, _ATTENTION_OUTPUT)),
        qkv=Linear.declare(exact, dict.fromkeys(_PROJECTIONS, hidden), hidden, bias=True),
    )
    mlp = Mlp(
        Linear.declare(exact if is_late else weights, {"intermediate.dense": width}, hidden, bias=True),
        Linear.declare(weights, {"output.dense": hidden}, width, bias=True),
        activation_of(config.hidden_act, gated=False),
    )
    attention_norm = _norm(config, weights.within("attention.output."))
    return Chain([PostNorm(attention, attention_norm), PostNorm(mlp, _norm(config, weights.within("output.")))])


def _norm(config: Any, weights: WeightScope) -> LayerNorm:
    """Google's checkpoints still have TensorFlow's names."""
    gain, bias = (
        weights.join(f"LayerNorm.{name}", [weights.source((config.hidden_size,), f"LayerNorm.{name}", older)])
        for name, older in (("weight", "LayerNorm.gamma"), ("bias", "LayerNorm.beta"))
    )
    return LayerNorm(gain, bias, config.layer_norm_eps)
