"""Checks and runs the calls of an embedding model or a reranker, whether it is an encoder or a decoder."""

import math
import threading
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from gorgon.errors import GorgonError
from gorgon.formats.embedder import EmbedderSpec
from gorgon.runtime.embedding.inputs import Input, Inputs, at_most
from gorgon.runtime.embedding.request import PoolingRequest
from gorgon.runtime.text.tokenizer import Tokenizer
from gorgon.support.checks import check_number
from gorgon.support.files import one_line

_USUAL_PROMPTS = {"query": "", "document": ""}  # as in sentence-transformers, any model takes these names


@dataclass(frozen=True)
class Embedder:
    spec: EmbedderSpec
    tokenizer: Tokenizer
    vocabulary: int
    context: int
    submit: Callable[[PoolingRequest], None]

    def prepare_texts(
        self,
        texts: Iterable[Input],
        *,
        prompt_name: str | None = None,
        prompt: str | None = None,
        dimensions: int | None = None,
        truncate: bool = False,
        token_budget: float = math.inf,
        **unknown: object,
    ) -> PoolingRequest:
        """Checks and tokenises a request for embeddings, of at most `token_budget` in all."""
        _refuse_options(unknown, "prompt_name, prompt, dimensions and truncate")
        width = self.spec.width
        if dimensions is None:
            dimensions = min(self.spec.dimensions or width, width)
        dimensions = check_number("dimensions", dimensions, int, 1, width)
        listed = _listed("texts", texts)
        if (prompt or prompt_name) and not all(isinstance(text, str) for text in listed):
            raise GorgonError("token ids are taken as they are, so no prompt can go before them; give strings")
        inputs = self._inputs(prompt_name, prompt, truncate)
        return PoolingRequest(self.spec, at_most(inputs.texts(listed), token_budget), dimensions)

    def prepare_pairs(
        self,
        query: str,
        documents: Iterable[str],
        *,
        prompt_name: str | None = None,
        prompt: str | None = None,
        truncate: bool = False,
        token_budget: float = math.inf,
        **unknown: object,
    ) -> PoolingRequest:
        """Checks and tokenises a request for scores, of at most `token_budget` in all."""
        _refuse_options(unknown, "prompt_name, prompt and truncate")
        _check_string("the query", query)
        listed = _listed("documents", documents)
        for index, document in enumerate(listed):
            _check_string(f"document {index}", document)
        inputs = self._inputs(prompt_name, prompt, truncate)
        return PoolingRequest(self.spec, at_most(inputs.pairs(query, listed), token_budget), dimensions=1)

    def run(self, request: PoolingRequest) -> np.ndarray:
        """Submits the request and waits for it. However this ends, the request is cancelled."""
        ended = threading.Event()
        request.wake = ended.set
        try:
            self.submit(request)
            if not request.finished:
                ended.wait()
            return request.outcome()
        finally:
            request.cancel()

    def _inputs(self, prompt_name: str | None, prompt: str | None, truncate: bool) -> Inputs:
        if not isinstance(truncate, bool):
            raise GorgonError(f"truncate is {one_line(repr(truncate), 60)}; give True or False")
        chosen = self._prompt(prompt_name, prompt)
        return Inputs(self.spec, self.tokenizer, self.vocabulary, self.context, chosen, truncate)

    def _prompt(self, name: str | None, prompt: str | None) -> str:
        if prompt is not None:
            if name is not None:
                raise GorgonError("prompt and prompt_name compete; give only one")
            _check_string("prompt", prompt)
            return prompt
        prompts = _USUAL_PROMPTS | self.spec.prompts
        if name is None:
            return prompts.get(self.spec.default_prompt_name or "", "")
        if name not in list(prompts):
            raise GorgonError(f"prompt_name is {one_line(repr(name), 60)}; give one of {', '.join(prompts)}")
        return prompts[name]


def _refuse_options(unknown: Mapping[str, object], known: str) -> None:
    if unknown:
        raise GorgonError(f"there is no option {min(unknown)!r}; the options are {known}")


def _listed(name: str, items: Iterable[Any]) -> list[Any]:
    if isinstance(items, str | bytes | Mapping) or not isinstance(items, Iterable):  # a text would be read by letters
        raise GorgonError(f"{name} is a {type(items).__name__}; give a list of strings")
    return list(items)


def _check_string(name: str, value: object) -> None:
    if not isinstance(value, str):
        raise GorgonError(f"{name} is a {type(value).__name__}; give a string")
