"""A stack of pre-norm residual layers between an embedding and an output layer."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Protocol, TypeAlias

from gorgon.compiler.graph import Graph, Tensor
from gorgon.compiler.layers.attention import KvCache
from gorgon.compiler.layers.basic import Embedding, Linear, add, rescale
from gorgon.compiler.layers.weights import WeightScope
from gorgon.formats.state import IMAGE_EMBEDDINGS
from gorgon.tir_kernels.ops.supplied import SupplyImageRows

if TYPE_CHECKING:
    from gorgon.compiler.layers.encoder import Encoder

Block: TypeAlias = Callable[[Graph, Tensor], Tensor]


class Cache(Protocol):
    """What layers remember of a sequence."""

    def commit(self, g: Graph) -> None:
        """Keeps the accepted rows of the last `verify`."""


@dataclass(frozen=True)
class Chain:
    """Blocks that run one after another."""

    blocks: Sequence[Block]

    def __call__(self, g: Graph, x: Tensor) -> Tensor:
        for block in self.blocks:
            x = block(g, x)
        return x


@dataclass(frozen=True)
class DecoderLayer:
    mixer_norm: Block
    mixer: Block
    mlp_norm: Block
    mlp: Block
    residual_scale: float = 1.0  # of what each half adds

    def __call__(self, g: Graph, x: Tensor) -> Tensor:
        x = add(g, x, self.mixer(g, self.mixer_norm(g, x)), self.residual_scale)
        return add(g, x, self.mlp(g, self.mlp_norm(g, x)), self.residual_scale)


@dataclass(frozen=True)
class ParallelLayer:
    """The mixer and the MLP read the same normed input, and both add to the residual stream."""

    norm: Block
    mixer: Block
    mlp: Block

    def __call__(self, g: Graph, x: Tensor) -> Tensor:
        normed = self.norm(g, x)
        x = add(g, x, self.mixer(g, normed))
        return add(g, x, self.mlp(g, normed))


@dataclass(frozen=True)
class Vision:
    """How a model sees images."""

    tower: Callable[[WeightScope], "Encoder"] = field(compare=False)  # its results are the rows of an image
    whole_rows: int = 0  # if an image's rows see each other, the most that one has
    rope_sections: tuple[int, ...] = ()  # of interleaved M-RoPE: the pairs that turn with time, height and width


@dataclass(frozen=True)
class Decoder:
    embedding: Embedding
    layers: Sequence[Block]
    norm: Block
    output: Linear
    caches: Sequence[Cache]
    context: int
    embedding_scale: float = 1.0
    positions: Embedding | None = None  # learned
    logit_scale: float = 1.0
    logit_cap: float | None = None
    vision: Vision | None = None

    @property
    def recurrent(self) -> bool:
        return not all(isinstance(cache, KvCache) for cache in self.caches)

    @property
    def vocabulary(self) -> int:
        return self.output.weight.shape[0]

    @property
    def hidden_size(self) -> int:
        return self.output.weight.shape[1]

    def embed(self, g: Graph, scale: float = 1.0, shift: int = 0) -> Tensor:
        """Returns the scaled embeddings of the rows' tokens, and for an image those that the host supplies."""
        x = self.embedding(g)
        if not self.vision:
            return rescale(g, x, scale)
        supply = SupplyImageRows(self.hidden_size, float(scale), shift)
        return g.call(supply, x=x, embeddings=g.memory(IMAGE_EMBEDDINGS, supply.inputs["embeddings"]))[0]

    def __call__(self, g: Graph) -> tuple[Tensor, list[Tensor]]:
        """Returns the rows' states after the final norm, and the residual stream entering each layer and that norm."""
        x = self.embed(g, self.embedding_scale)
        if self.positions:
            x = add(g, x, self.positions(g, by_position=True))
        streams = [x]
        for layer in self.layers:
            streams.append(layer(g, streams[-1]))
        return self.norm(g, streams[-1]), streams

    def logits(self, g: Graph, hidden: Tensor, output: Linear | None = None) -> Tensor:
        """Applies the model's output layer, or `output`, which is a cut-down copy of it."""
        return rescale(g, (output or self.output)(g, hidden), self.logit_scale, self.logit_cap)
