"""A stack of pre-norm residual layers between an embedding and an output layer."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Protocol, TypeAlias

from gorgon.compiler.graph import Graph, Tensor
from gorgon.compiler.layers.basic import Embedding, Linear, add

Block: TypeAlias = Callable[[Graph, Tensor], Tensor]


class Cache(Protocol):
    """What layers remember of a sequence."""

    def commit(self, g: Graph) -> None:
        """Keeps the accepted rows of the last `verify`."""


@dataclass(frozen=True)
class DecoderLayer:
    mixer_norm: Block
    mixer: Block
    mlp_norm: Block
    mlp: Block

    def __call__(self, g: Graph, x: Tensor) -> Tensor:
        x = add(g, x, self.mixer(g, self.mixer_norm(g, x)))
        return add(g, x, self.mlp(g, self.mlp_norm(g, x)))


@dataclass(frozen=True)
class Decoder:
    embedding: Embedding
    layers: Sequence[Block]
    norm: Block
    output: Linear
    caches: Sequence[Cache]
    context: int

    @property
    def vocabulary(self) -> int:
        return self.output.weight.shape[0]

    @property
    def hidden_size(self) -> int:
        return self.output.weight.shape[1]

    def __call__(self, g: Graph) -> tuple[Tensor, list[Tensor]]:
        """The rows' hidden states after the final norm, and the residual stream entering each layer."""
        streams = [self.embedding(g)]
        for layer in self.layers:
            streams.append(layer(g, streams[-1]))
        return self.norm(g, streams[-1]), streams[:-1]
