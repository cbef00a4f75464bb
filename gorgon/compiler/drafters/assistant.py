"""Gemma 4's assistant: a few small layers with queries alone, which attend over the target's own keys and values.

It has no cache, so a node sees neither the root nor its ancestors. The feature that each hands on carries them.
"""

from dataclasses import replace
from functools import cached_property
from typing import Any

from gorgon.checkpoints.drafters import DrafterShape
from gorgon.compiler.drafters.base import FeatureDrafter
from gorgon.compiler.graph import Graph, Tensor
from gorgon.compiler.layers.assembly import FULL, SLIDING
from gorgon.compiler.layers.attention import KvCache, head_size
from gorgon.compiler.layers.basic import Linear, concat, rescale
from gorgon.compiler.layers.decoder import Chain, Decoder
from gorgon.compiler.layers.weights import WeightScope
from gorgon.compiler.models import with_defaults
from gorgon.compiler.models.gemma4_text import Gemma4
from gorgon.compiler.precision import MatrixRole
from gorgon.errors import GorgonError
from gorgon.formats.weights import WEIGHT_FORMATS
from gorgon.tir_kernels.ops.centroids import CentroidLogits
from gorgon.tir_kernels.ops.drafting import PlaceNodes
from gorgon.tir_kernels.ops.experts import TopKGating

_TOKENS = "draft_tokens"  # those that a centroid head has scored


class _Blocks(Gemma4):
    """Gemma 4's layers, each of which shares the K/V of the target's last layer of its type."""

    storing_layers = 0

    def __init__(self, config: Any, store: WeightScope, target: Decoder) -> None:
        super().__init__(config, store)
        caches = [cache for cache in target.caches if isinstance(cache, KvCache)]
        self._target_caches = dict(zip((FULL, SLIDING), caches, strict=False))

    @cached_property
    def kv_caches(self) -> dict[str, KvCache]:
        return {kind: self._borrow(kind) for kind in dict.fromkeys(self.layer_types)}

    def _borrow(self, kind: str) -> KvCache:
        config = self.layer_config(kind)
        cache = self._target_caches.get(kind)
        heads = config.num_attention_heads
        if not cache or head_size(config) != cache.shape.head_size or heads % cache.shape.kv_heads:
            raise GorgonError(f"the assistant's {kind} heads do not fit the model's; choose the model's own assistant")
        # The window ends at the root, which has no K/V yet. The host may have freed the page before that window.
        window = cache.shape.window and max(cache.shape.window - 1, 1)
        rope = self.rope(kind)
        frequencies = self.store.constant(f"{kind}_frequencies", rope.frequencies) if rope else None
        return replace(
            cache, shape=replace(cache.shape, heads=heads, window=window), rope=rope, frequencies=frequencies
        )


class Assistant(FeatureDrafter):
    def __init__(self, shape: DrafterShape, target: Decoder, quantization: str) -> None:
        super().__init__(shape, target, quantization)
        self._options = shape.options
        self._blocks = _Blocks(with_defaults(shape.options["config"]), self.store, target)
        self._layers = Chain([*self._blocks.layers(), self._blocks.norm(self.store, self._blocks.final_norm_name)])

    def step(self, g: Graph, feature: Tensor, level: int) -> tuple[Tensor, Tensor]:
        hidden = self._blocks.hidden
        token = rescale(g, self.target.embedding(g), self.target.embedding_scale)
        x = Linear.declare(self.store, {"pre_projection": hidden}, 2 * self.feature_size)(g, concat(g, token, feature))

        g.call(PlaceNodes("root"))
        for cache in self._blocks.kv_caches.values():
            cache.cos_sin(g)
        g.call(PlaceNodes("text"))
        x = self._layers(g, x)
        g.call(PlaceNodes("own"))

        own = Linear.declare(self.store, {"post_projection": self.feature_size}, hidden)(g, x)
        if "centroids" in self._options:
            return own, self._centroid_logits(g, x)
        return own, self.output(g, x, self._options["output"], self._options["output_rows"])

    def tokens(self, g: Graph) -> Tensor:
        return g.results[_TOKENS] if "centroids" in self._options else super().tokens(g)

    def _centroid_logits(self, g: Graph, x: Tensor) -> Tensor:
        """The output layer is stored in the centroids' order, so that the rows of each lie together."""
        options = self._options
        count = options["centroids"]
        chosen = options["top_centroids"]
        hidden = self._blocks.hidden
        [size] = self.vocabulary.shape
        centroids = self.store.source((count, hidden), "masked_embedding.centroids.weight")
        scores = Linear(self.store.join("centroids", [centroids], hidden, role=MatrixRole.VOCABULARY))(g, x)
        best, _ = g.call(TopKGating(count, chosen, renormalize=True), logits=scores)

        rows = self.store.source((options["output_rows"], hidden), f"{options['output']}.weight")
        output = self.store.join("output", [rows], hidden, role=MatrixRole.VOCABULARY)
        output = replace(output, shape=(size, hidden), draft_rows=True)
        head = CentroidLogits(WEIGHT_FORMATS[output.format], count, chosen, size // count, hidden)
        logits, tokens = g.call(head, x=x, chosen=best, weight=g.weight(output), vocabulary=g.weight(self.vocabulary))
        g.publish(_TOKENS, tokens)
        return logits
