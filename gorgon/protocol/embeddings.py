"""/v1/embeddings in OpenAI's shape, and /v1/rerank in the one that Jina, Cohere and llama-server share."""

import base64
from collections.abc import Callable, Mapping
from typing import Any, Literal, Protocol

import numpy as np
from pydantic import ConfigDict, Field, StrictBool, StrictInt, StrictStr

from gorgon.formats.embedder import Task
from gorgon.protocol.exchange import EngineInterface, Exchange, Json, Usage
from gorgon.protocol.fields import Fields, InvalidField
from gorgon.protocol.pieces import LazyList
from gorgon.runtime.embedding.embedder import Embedder
from gorgon.runtime.embedding.request import PoolingRequest

MAX_INPUTS = 2048  # texts or documents in a request, as at OpenAI
MAX_TOKENS = 512 * MAX_INPUTS  # in all of them
_MAX_REPEATED = 8 * MAX_TOKENS  # characters of a prompt or a query, counted once for each text that it goes with


class EmbeddingEngine(EngineInterface, Protocol):
    def embedder(self, task: Task) -> Embedder: ...


class _Request(Fields):
    model_config = ConfigDict(extra="forbid")
    ignored = frozenset({"user"})

    model: StrictStr | None = None
    prompt_name: StrictStr | None = None
    prompt: StrictStr | None = None
    truncate: StrictBool = False

    def options(self) -> dict[str, Any]:
        return {"prompt_name": self.prompt_name, "prompt": self.prompt, "truncate": self.truncate}


class _EmbeddingRequest(_Request):
    input: Any
    encoding_format: Literal["float", "base64"] = "float"
    dimensions: StrictInt | None = Field(None, ge=1)

    def texts(self) -> list[str | list[int]]:
        def is_one(text: Any) -> bool:
            return isinstance(text, str) or (isinstance(text, list) and all(type(token) is int for token in text))

        texts = [self.input] if self.input != [] and is_one(self.input) else self.input
        if not (isinstance(texts, list) and texts and all(map(is_one, texts))):
            raise InvalidField("input", "input is malformed or empty; give text, token ids, or a list of either")
        _check_count("input", len(texts))
        _check_repeats("prompt", self.prompt, len(texts))
        return texts


class _RerankRequest(_Request):
    query: StrictStr
    documents: list[Any]
    top_n: StrictInt | None = Field(None, ge=1)
    return_documents: StrictBool = False

    def texts(self) -> list[str]:
        _check_count("documents", len(self.documents))
        _check_repeats("prompt", self.prompt, len(self.documents))
        _check_repeats("query", self.query, len(self.documents))
        texts: list[Any] = [each.get("text") if isinstance(each, Mapping) else each for each in self.documents]
        for index, text in enumerate(texts):
            if not isinstance(text, str):
                path = f"documents[{index}]"
                raise InvalidField(path, f"{path} is malformed; give a string, or an object with a text")
        return texts


class _PoolingExchange(Exchange):
    """An exchange whose one response is sent when all its texts have been read."""

    def __init__(self, engine: EngineInterface, embedder: Embedder, request: PoolingRequest) -> None:
        super().__init__(engine, {}, choices=1, stream=False)
        self._embedder = embedder
        self._request = request

    @property
    def finished(self) -> bool:
        return self._request.finished

    def start(self, wake: Callable[[], None], interval: float = 0.0) -> None:
        self._request.wake = wake
        self._embedder.submit(self._request)

    def cancel(self) -> None:
        self.cancelled = True
        self._request.cancel()
        self._request.wake = self._wake  # the caller's refers to this object, so keeping it would make a cycle

    def usage(self) -> Usage:
        return Usage(self._request.tokens_read, cached_tokens=0, answer_tokens=0)

    def _envelope(self, key: str, items: Any) -> Json:
        tokens = self._request.tokens_read
        usage = {"prompt_tokens": tokens, "total_tokens": tokens}
        return {"object": "list", "model": self.model, key: items, "usage": usage}


class EmbeddingExchange(_PoolingExchange):
    task = "embed"

    def __init__(self, engine: EmbeddingEngine, fields: Any, defaults: Mapping[str, Any]) -> None:
        embedder = engine.embedder(self.task)
        request = _EmbeddingRequest.parse(fields)
        options = {**request.options(), "dimensions": request.dimensions}
        texts = embedder.prepare_texts(request.texts(), token_budget=MAX_TOKENS, **options)
        super().__init__(engine, embedder, texts)
        self._encoding_format = request.encoding_format

    def response(self) -> Json:
        vectors = self._request.outcome()

        def item(index: int) -> Json:
            return {"object": "embedding", "index": index, "embedding": self._encoded(vectors[index])}

        return self._envelope("data", LazyList(item, range(len(vectors))))

    def _encoded(self, vector: np.ndarray) -> str | list[float]:
        if self._encoding_format == "base64":
            return base64.b64encode(vector.astype("<f4").tobytes()).decode()
        return vector.tolist()


class RerankExchange(_PoolingExchange):
    task = "rerank"

    def __init__(self, engine: EmbeddingEngine, fields: Any, defaults: Mapping[str, Any]) -> None:
        embedder = engine.embedder(self.task)
        request = _RerankRequest.parse(fields)
        texts = request.texts()
        pairs = embedder.prepare_pairs(request.query, texts, token_budget=MAX_TOKENS, **request.options())
        super().__init__(engine, embedder, pairs)
        self._top_n = request.top_n
        self._returned = texts if request.return_documents else None

    def response(self) -> Json:
        scores = self._request.outcome()

        def item(index: int) -> Json:
            result: Json = {"index": index, "relevance_score": float(scores[index])}
            return result if self._returned is None else result | {"document": {"text": self._returned[index]}}

        best_first = np.argsort(-scores, kind="stable")[: self._top_n].tolist()
        return self._envelope("results", LazyList(item, best_first))


def _check_repeats(field: str, text: str | None, count: int) -> None:
    """Such a text is tokenised again for each input, so a small body could cost minutes."""
    if text and len(text) * count > _MAX_REPEATED:
        raise InvalidField(field, f"{field} is too long to go with {count:,} texts; shorten it, or send fewer")


def _check_count(field: str, count: int) -> None:
    if count > MAX_INPUTS:
        raise InvalidField(field, f"{field} has {count:,} items; send at most {MAX_INPUTS:,} in a request")
