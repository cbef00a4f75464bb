"""What the loop asks of a neural drafter."""

from abc import ABC, abstractmethod
from dataclasses import replace

from gorgon.checkpoints.drafters import DrafterShape
from gorgon.compiler.graph import Graph, Tensor, dimensions
from gorgon.compiler.layers.basic import Linear
from gorgon.compiler.layers.decoder import Decoder
from gorgon.compiler.layers.weights import WeightScope
from gorgon.formats.recipes import Recipe
from gorgon.formats.state import MAX_DEPTH
from gorgon.tir_kernels.ops.blocks import LayOutBlocks
from gorgon.tir_kernels.ops.drafting import KeepRootFeatures, LoadFeatures, StoreFeatures, draft_features
from gorgon.tir_kernels.ops.sampling import Propose
from gorgon.tir_kernels.ops.trees import Grow


class Drafter(ABC):
    depth = MAX_DEPTH  # the most levels that it drafts
    distinct_levels = 1  # that have code of their own; the last serves all deeper levels
    shift = 0  # how far its positions lag the text
    reads_text = False  # whether it runs on tokens alone, without the target's hidden states
    tap_layers: tuple[int, ...] | None = None  # the target's layers whose inputs it reads
    block_layout: LayOutBlocks | None = None  # of its one pass, if that drafts all depths at once

    def __init__(self, shape: DrafterShape, target: Decoder, quantization: str) -> None:
        self.target = target
        # A drafter's errors cost only speed, and its bytes are read at every level.
        self.store = WeightScope("draft", "f32" if quantization == "f32" else "q4")
        size = min(shape.vocabulary or target.vocabulary, target.vocabulary)
        self.vocabulary = Recipe("draft.vocabulary", "draft", "vocabulary", (size,))

    @abstractmethod
    def logits(self, g: Graph, level: int) -> Tensor:
        """Returns logits over the drafter's vocabulary, for the token after each output row."""

    @abstractmethod
    def read(self, g: Graph) -> None:
        """Takes in committed rows: their tokens if `reads_text`, else the hidden states that the target published."""

    def tokens(self, g: Graph) -> Tensor:
        """Returns the target's id for each of the level's logits: one list, or one for each output row."""
        return g.weight(self.vocabulary)

    def grow(self, g: Graph, logits: Tensor) -> None:
        """Adds a level's best tokens to the trees, and lays out the next level."""
        tokens = self.tokens(g)
        propose = Propose(dimensions(logits)[1], self.shift, per_output=len(dimensions(tokens)) > 1)
        proposed, probabilities = g.call(propose, logits=logits, vocabulary=tokens)
        g.call(Grow(self.shift), proposed=proposed, probabilities=probabilities)

    def output(self, g: Graph, x: Tensor, name: str | None = None, rows: int | None = None) -> Tensor:
        """Returns the draft vocabulary's logits, from the drafter's layer `name` of `rows`, or else the target's."""
        width = dimensions(x)[1]
        shape = (self.vocabulary.shape[0], width)
        if name and rows:
            own = self.store.matrix({f"{name}.weight": rows}, width)
            return Linear(replace(own, shape=shape, draft_rows=rows != shape[0]))(g, x)
        return self.cut_logits(g, x, self.target, self.store.quantization)

    def cut_logits(self, g: Graph, x: Tensor, model: Decoder, format: str) -> Tensor:
        """Applies a copy of the model's output layer that has only the rows of the drafter's vocabulary."""
        shape = (self.vocabulary.shape[0], model.hidden_size)
        copy = replace(model.output.weight, name="draft.output", file="draft", format=format)
        bias = model.output.bias
        if bias:
            bias = replace(bias, name="draft.output_bias", file="draft", shape=shape[:1], draft_rows=True)
        return model.logits(g, x, Linear(replace(copy, shape=shape, draft_rows=True), bias))


class FeatureDrafter(Drafter):
    """Starts from the target's hidden states, and hands a feature vector from each node to its children."""

    shift = 1

    @property
    def feature_size(self) -> int:
        return self.target.hidden_size

    @abstractmethod
    def step(self, g: Graph, feature: Tensor, level: int) -> tuple[Tensor, Tensor]:
        """Returns the feature for each row's children, and the logits."""

    def features(self, g: Graph) -> Tensor:
        """Returns the feature that the target left at each row of its last pass."""
        return g.published("hidden")

    def remember(self, g: Graph, features: Tensor) -> None:
        """A drafter that attends caches the committed rows here."""

    def logits(self, g: Graph, level: int) -> Tensor:
        [parents] = g.call(LoadFeatures(self.feature_size), features=self._kept_features(g))
        own, logits = self.step(g, parents, level)
        g.call(StoreFeatures(self.feature_size), x=own, features=self._kept_features(g))
        return logits

    def read(self, g: Graph) -> None:
        features = self.features(g)
        g.call(KeepRootFeatures(self.feature_size), x=features, features=self._kept_features(g))
        self.remember(g, features)

    def _kept_features(self, g: Graph) -> Tensor:
        return g.memory("draft_features", draft_features(self.feature_size))
