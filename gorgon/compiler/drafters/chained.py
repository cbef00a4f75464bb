"""Chained heads: Medusa heads that each see the token before theirs, and the feature of the head before."""

from gorgon.checkpoints.drafters import DrafterShape
from gorgon.compiler.drafters.base import FeatureDrafter
from gorgon.compiler.graph import Graph, Tensor
from gorgon.compiler.layers.basic import GatedMlp, Linear, RmsNorm, add, concat
from gorgon.compiler.layers.decoder import Decoder


class ChainedHeads(FeatureDrafter):
    def __init__(self, shape: DrafterShape, target: Decoder, quantization: str) -> None:
        super().__init__(shape, target, quantization)
        self._config = shape.options
        self.depth = min(self._config["num_heads"], self.depth)
        self.distinct_levels = min(self._config["blocks"], self.depth)

    def step(self, g: Graph, feature: Tensor, level: int) -> tuple[Tensor, Tensor]:
        store = self.store.within(f"blocks.{level}.")
        size = self.feature_size

        def norm(name: str, x: Tensor) -> Tensor:
            return RmsNorm.declare(store, f"{name}_norm", size, self._config["rms_norm_eps"])(g, x)

        joined = concat(g, norm("token", self.target.embedding(g)), norm("state", feature))
        x = add(g, feature, Linear.declare(store, {"fc": size}, 2 * size)(g, joined))
        mlp = GatedMlp.declare(store.within("mlp."), size, self._config["intermediate_size"])
        x = add(g, x, mlp(g, norm("mlp", x)))
        return x, self.output(g, norm("output", x))
