"""An encoder and its own blocks. It reads whole texts or images at once, without a causal mask or a cache."""

from collections.abc import Callable
from dataclasses import dataclass

from gorgon.compiler.graph import Graph, Tensor, dimensions
from gorgon.compiler.layers.basic import Linear, RmsNorm
from gorgon.compiler.layers.decoder import Block
from gorgon.compiler.layers.weights import WeightScope
from gorgon.errors import GorgonError
from gorgon.formats.manifest import SEGMENTS
from gorgon.formats.recipes import Recipe
from gorgon.formats.weights import WEIGHT_FORMATS
from gorgon.tir_kernels.ops.encoder import AxialRopeTable, DenseAttention, GatherRows, Heads, Lookup, PrepareHeads


@dataclass(frozen=True)
class Encoder:
    forward: Callable[[Graph], Tensor]  # declares its inputs, and returns [rows or outputs, width]
    rows: int  # the most in one pass
    outputs: int = 0  # the most in one pass, if fewer than the rows
    context: int = 0  # the longest text, if it reads text
    vocabulary: int = 0


@dataclass(frozen=True)
class AxialRope:
    """RoPE in which each axis of a row's coordinates turns an equal share of a head's pairs."""

    theta: float
    axes: int = 2
    split: bool = False  # whether each axis has its own part of the head, within which its pairs lie
    input: str = "coordinates"

    def table(self, g: Graph, head_size: int) -> Tensor:
        """Returns the cosines and sines, which all layers share."""
        if head_size % (2 * self.axes):
            raise GorgonError(
                f"config.json gives the encoder heads of size {head_size}; RoPE needs a multiple of {2 * self.axes}"
            )
        table = AxialRopeTable(self.axes, head_size // (2 * self.axes), float(self.theta))
        key = f"{self.input}.{table}"
        if key not in g.shared:
            [g.shared[key]] = g.call(table, coordinates=g.input(self.input, "int32", self.axes))
        return g.shared[key]


@dataclass(frozen=True)
class EncoderAttention:
    """Each row attends to all the rows of its own segment."""

    qkv: Block  # yields the queries, the keys and the values side by side
    output: Block
    heads: int
    kv_heads: int
    head_size: int
    scale: float | None = None  # of the scores, if not the usual one
    norms: tuple[RmsNorm, RmsNorm] | None = None  # of each head of the queries, and of the keys
    value_norm: bool = False  # whether `norms` come with one for the values, which has no weight
    rope: AxialRope | None = None

    def __post_init__(self) -> None:
        if self.heads % self.kv_heads:
            raise GorgonError(
                f"config.json gives the encoder {self.heads} heads and {self.kv_heads} K/V heads; "
                "the first must be a multiple of the second"
            )

    @classmethod
    def declare(
        cls,
        store: WeightScope,
        hidden: int,
        heads: int,
        names: tuple[str, ...] = ("q_proj", "k_proj", "v_proj", "out_proj"),
        bias: bool = True,
    ) -> "EncoderAttention":
        """Declares plain multi-head attention, whose heads divide the hidden size among them.

        `names` has the three input projections, or one that fuses them, and then the output projection.
        """
        if heads < 1 or hidden % heads:
            raise GorgonError(f"config.json gives the encoder {heads} heads for a width of {hidden}; correct its sizes")
        *inputs, output_name = names
        qkv = Linear.declare(store, dict.fromkeys(inputs, 3 * hidden // len(inputs)), hidden, bias)
        output = Linear.declare(store, {output_name: hidden}, hidden, bias)
        return cls(qkv, output, heads, heads, hidden // heads)

    def __call__(self, g: Graph, x: Tensor) -> Tensor:
        heads = Heads(self.heads, self.kv_heads, self.head_size)
        projected = self.qkv(g, x)
        if self.norms or self.rope:
            projected = self._prepare(g, heads, projected)
        attention = DenseAttention(heads, float(self.head_size**-0.5 if self.scale is None else self.scale))
        [mixed] = g.call(attention, projected=projected, segments=g.input(SEGMENTS, "int32", 2))
        return self.output(g, mixed)

    def _prepare(self, g: Graph, heads: Heads, x: Tensor) -> Tensor:
        arguments: dict[str, Tensor] = {}
        epsilon = None
        rope_parts = 0
        if self.norms:
            query_norm, key_norm = self.norms
            arguments |= {"query_gain": g.weight(query_norm.weight), "key_gain": g.weight(key_norm.weight)}
            epsilon = float(query_norm.epsilon)
        if self.rope:
            arguments["cos_sin"] = self.rope.table(g, self.head_size)
            rope_parts = self.rope.axes if self.rope.split else 1
        return g.call(PrepareHeads(heads, rope_parts, epsilon, self.value_norm), x=x, **arguments)[0]


def lookup(g: Graph, table: Recipe, ids: Tensor, weights: Tensor | None = None) -> Tensor:
    """Sums the table's entries that each row of `ids` names, times their weights. A negative id adds nothing."""
    entries, width = table.shape
    operator = Lookup(WEIGHT_FORMATS[table.format], entries, width, dimensions(ids)[1], weights is not None)
    return g.call(operator, ids=ids, table=g.weight(table), weights=weights)[0]


def gather_rows(g: Graph, x: Tensor, indices: Tensor, mean: bool = False) -> Tensor:
    """Makes each output of the rows that its `indices` name, side by side or averaged. A negative index gives zeros."""
    return g.call(GatherRows(dimensions(x)[1], dimensions(indices)[1], mean), x=x, indices=indices)[0]
