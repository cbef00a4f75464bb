"""EAGLE-3: one layer over three depths of the target's residual stream and the next token's embedding."""

from gorgon.checkpoints.drafters import DrafterShape
from gorgon.compiler.drafters.attending import AttendingDrafter
from gorgon.compiler.graph import Graph, Tensor, dimensions
from gorgon.compiler.layers.basic import Embedding, Linear, concat
from gorgon.compiler.layers.decoder import Decoder
from gorgon.errors import GorgonError


def usual_taps(layers: int) -> tuple[int, ...]:
    """Returns the early, the middle and the late layer that EAGLE-3 reads unless its config names others."""
    return tuple(min(max(layer, 0), layers - 1) for layer in (2, layers // 2, layers - 3))


class Eagle3(AttendingDrafter):
    attention_inputs = 2

    def __init__(self, shape: DrafterShape, target: Decoder, quantization: str) -> None:
        super().__init__(shape, target, quantization)
        layers = len(target.layers)
        self.tap_layers = tuple(self.options["taps"] or usual_taps(layers))
        if not all(0 <= layer < layers for layer in self.tap_layers):
            raise GorgonError(f"the heads read layers {self.tap_layers} of a model with {layers}; choose other heads")
        self._embedding = target.embedding
        if self.options["embedding"]:
            self._embedding = Embedding.declare(self.store, (target.vocabulary, self.feature_size), "embed_tokens")
        if self.feature_size != target.hidden_size and not (self.options["embedding"] and self.options["output_rows"]):
            raise GorgonError(
                f"heads of width {self.feature_size} cannot share the embedding or output layer of a model of width "
                f"{target.hidden_size}; choose other heads"
            )

    def features(self, g: Graph) -> Tensor:
        taps = g.published("taps")
        return Linear.declare(self.store, {"fc": self.feature_size}, dimensions(taps)[1])(g, taps)

    def inputs(self, g: Graph, feature: Tensor) -> tuple[Tensor, Tensor]:
        normed = self.norm(g, "hidden_norm", feature)
        joined = concat(g, self.norm(g, "input_layernorm", self._embedding(g)), normed)
        residual = normed if self.options["norm_before_residual"] else feature
        return residual, joined

    def step(self, g: Graph, feature: Tensor, level: int) -> tuple[Tensor, Tensor]:
        x = self.run_layer(g, feature)
        normed = self.blocks.norm(self.store, "norm")(g, x)
        logits = self.output(g, normed, "lm_head", self.options["output_rows"])
        return (normed if self.options["norm_output"] else x), logits
