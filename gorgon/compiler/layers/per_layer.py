"""Gemma 4's per-layer embeddings (PLE): a small vector for each token and layer, which gates a block of that layer."""

from dataclasses import dataclass, replace

from gorgon.compiler.graph import Graph, Tensor
from gorgon.compiler.layers.basic import Embedding, Linear, Mlp, add
from gorgon.compiler.layers.weights import WeightScope
from gorgon.compiler.precision import MatrixRole
from gorgon.formats.recipes import Recipe
from gorgon.tir_kernels.ops.linear import Activate
from gorgon.tir_kernels.ops.norms import GroupNorm
from gorgon.tir_kernels.ops.rows import MultiplyColumns

_MIX = 0.5**0.5  # the weight of each of the two terms


@dataclass(frozen=True)
class PerLayerInputs:
    """The vectors of all layers, side by side: a table's entry, plus a normed projection of the token's embedding."""

    table: Embedding
    projection: Linear
    norm: GroupNorm
    norm_weight: Recipe

    @classmethod
    def declare(
        cls, store: WeightScope, vocabulary: int, hidden: int, layers: int, width: int, epsilon: float, pad_token: int
    ) -> "PerLayerInputs":
        """The rows of an image read the table's entry for `pad_token`."""
        # The projection is to be divided by the root of `hidden` before its norm, which only the epsilon feels.
        norm = GroupNorm(layers, width, epsilon * hidden, shared_weight=True)
        return cls(
            replace(
                Embedding.declare(store, (vocabulary, norm.width), "embed_tokens_per_layer"), image_entry=pad_token
            ),
            Linear.declare(store, {"per_layer_model_projection": norm.width}, hidden),
            norm,
            store.scaled(_MIX).vector({"per_layer_projection_norm.weight": width}),
        )

    def compute(self, g: Graph, embedded: Tensor) -> None:
        """Takes the residual stream that enters the first layer, and keeps the result for `scale`."""
        projected = self.projection(g, embedded, MatrixRole.VOCABULARY)  # as precise as the table that it joins
        [projected] = g.call(self.norm, x=projected, weight=g.weight(self.norm_weight))
        g.shared[self.table.table.name] = add(g, projected, self.table(g), _MIX * self.norm.group_width**0.5)

    def scale(self, g: Graph, x: Tensor, layer: int) -> Tensor:
        """Multiplies `x` by that layer's vectors."""
        width = self.norm.group_width
        factors = g.shared[self.table.table.name]
        return g.call(MultiplyColumns(width, self.norm.width), start=layer * width, x=x, factors=factors)[0]


@dataclass(frozen=True)
class PerLayerMlp(Mlp):
    """A gated MLP, with the layer's input vector in the place of the up projection. `up` is the gate."""

    inputs: PerLayerInputs
    layer: int

    def __call__(self, g: Graph, x: Tensor) -> Tensor:
        [gate] = g.call(Activate(self.activation, self.up.weight.shape[0]), x=self.up(g, x))
        return self.down(g, self.inputs.scale(g, gate, self.layer))
