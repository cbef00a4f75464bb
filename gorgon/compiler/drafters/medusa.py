"""Medusa (Cai et al., 2024): head i guesses the token i + 2 ahead from the target's last hidden state alone."""

from tvm import relax

from gorgon.checkpoints.drafters import DrafterShape
from gorgon.compiler.drafters.base import FeatureDrafter
from gorgon.compiler.graph import Graph, Tensor
from gorgon.compiler.layers.basic import Linear, add
from gorgon.compiler.layers.decoder import Decoder


class MedusaHeads(FeatureDrafter):
    def __init__(self, shape: DrafterShape, target: Decoder, quantization: str) -> None:
        super().__init__(shape, target, quantization)
        self._layout = shape.options
        self.depth = min(self._layout["heads"], self.depth)
        self.distinct_levels = self.depth

    def step(self, g: Graph, feature: Tensor, level: int) -> tuple[Tensor, Tensor]:
        layout = self._layout
        x = feature
        for layer in range(layout["layers"]):
            name = layout["block"].format(head=level, layer=layer)
            linear = Linear.declare(self.store, {name: self.feature_size}, self.feature_size, layout["bias"])
            x = add(g, x, g.emit(relax.op.nn.silu(linear(g, x)), "silu"))
        output = layout["output"] and layout["output"].format(head=level)
        return feature, self.output(g, x, output, layout["output_rows"])
