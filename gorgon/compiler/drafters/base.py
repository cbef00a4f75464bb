"""What the loop asks of a neural drafter."""

from abc import ABC, abstractmethod
from dataclasses import replace

from gorgon.checkpoints.drafters import DrafterShape
from gorgon.compiler.graph import Graph, Tensor, dimensions
from gorgon.compiler.layers.basic import Linear
from gorgon.compiler.layers.decoder import Decoder
from gorgon.compiler.layers.weights import Store
from gorgon.formats.recipes import Recipe
from gorgon.formats.state import MAX_DEPTH
from gorgon.tir_kernels.cpu import drafting


class Drafter(ABC):
    depth = MAX_DEPTH
    variants = 1  # of `logits`; the last serves all deeper levels
    shift = 0  # see `BatchWriter`
    reads_text = False
    tap_layers: tuple[int, ...] | None = None

    def __init__(self, shape: DrafterShape, target: Decoder, quantization: str) -> None:
        self.target = target
        # A drafter's errors cost only speed, and its bytes are read at every level.
        self.store = Store("draft", "f32" if quantization == "f32" else "q4")
        self.vocabulary = Recipe("draft.vocabulary", "draft", "vocabulary", (shape.vocabulary or target.vocabulary,))

    @abstractmethod
    def logits(self, g: Graph, level: int) -> Tensor:
        """Over the drafter's vocabulary, for the token after each output row."""

    @abstractmethod
    def read(self, g: Graph) -> None:
        """Takes in committed rows: their tokens if `reads_text`, else the hidden states that the target published."""


class FeatureDrafter(Drafter):
    """Starts from the target's hidden states, and hands a state from each node to its children."""

    shift = 1

    @property
    def state_size(self) -> int:
        return self.target.hidden_size

    @abstractmethod
    def step(self, g: Graph, state: Tensor, level: int) -> tuple[Tensor, Tensor]:
        """The next state and the logits."""

    def features(self, g: Graph) -> Tensor:
        return g.published("hidden")

    def remember(self, g: Graph, features: Tensor) -> None:
        """A drafter that attends caches the committed rows here."""

    def logits(self, g: Graph, level: int) -> Tensor:
        state, logits = self.step(g, g.call(drafting.load_states, g.capacity, self.state_size)[0], level)
        g.call(drafting.store_states, g.capacity, self.state_size, x=state)
        return logits

    def read(self, g: Graph) -> None:
        features = self.features(g)
        g.call(drafting.keep_root_states, g.capacity, dimensions(features)[1], x=features)
        self.remember(g, features)

    def output(self, g: Graph, x: Tensor, name: str | None = None, rows: int | None = None) -> Tensor:
        """Logits of the draft vocabulary, from the drafter's layer `name` of `rows` outputs, or else the target's."""
        shape = (self.vocabulary.shape[0], self.state_size)
        if name and rows:
            whole = self.store.matrix({f"{name}.weight": rows}, shape[1])
        else:
            whole = replace(
                self.target.output.weight, name="draft.output", file="draft", format=self.store.quantization
            )
        layer = Linear(replace(whole, shape=shape, draft_rows=whole.shape[0] != shape[0] or not rows))
        return layer(g, x) if name and rows else self.target.logits(g, x, layer)
