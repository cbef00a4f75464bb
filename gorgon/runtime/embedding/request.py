"""The texts of one call, and their results as they arrive."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from gorgon.formats.embedder import EmbedderSpec
from gorgon.runtime.embedding.pooling import pool


@dataclass(frozen=True, eq=False)
class Text:
    """A text or a pair, as the model reads it."""

    ids: np.ndarray  # int32
    types: np.ndarray | None = None  # int32; None stands for zeros
    skipped: int = 0  # the first tokens, which are not pooled


class PoolingRequest:
    """It is filled on the loop's thread, and calls `wake` there once it is `finished`."""

    def __init__(self, spec: EmbedderSpec, texts: Sequence[Text], dimensions: int) -> None:
        self.spec = spec
        self.texts = texts
        self.results = np.empty((len(texts), dimensions), np.float32)
        self.error: Exception | None = None
        self.tokens_read = 0
        self.wake: Callable[[], None] = lambda: None
        self.cancel: Callable[[], None] = lambda: None  # set by the loop that takes it; any thread may call it
        self._left = len(texts)

    @property
    def finished(self) -> bool:
        return not self._left or self.error is not None

    def take(self, index: int, states: np.ndarray) -> None:
        """Takes a text's hidden states."""
        text = self.texts[index]
        self.results[index] = pool(self.spec, states, text.skipped, self.results.shape[1])
        self.tokens_read += len(text.ids)
        self._left -= 1
        if not self._left:
            self.wake()

    def fail(self, error: Exception) -> None:
        if not self.finished:
            self.error = error
            self.wake()

    def outcome(self) -> np.ndarray:
        """Returns the results of a finished request, or raises its error. A reranker's have one axis."""
        if self.error:
            raise self.error
        return self.results[:, 0] if self.spec.task == "rerank" else self.results
