"""What Chat Completions and Completions put around their choices."""

import secrets
from collections.abc import Callable, Iterable
from itertools import starmap

from gorgon.protocol.exchange import Exchange, Json
from gorgon.protocol.openai.requests import Request
from gorgon.runtime.results import Output


class Envelope:
    def __init__(self, request: Request, id_prefix: str, response_object: str, chunk_object: str) -> None:
        self._id = id_prefix + secrets.token_hex(12)
        self._includes_usage = request.stream_options.include_usage
        self._response_object = response_object
        self._chunk_object = chunk_object

    def chunks(self, exchange: Exchange, parts: list[Json]) -> list[Json]:
        """Returns a chunk for each entry of `choices`, and what ends the stream if these are its last."""
        chunks = [self._around(exchange, self._chunk_object, [part]) for part in parts]
        if exchange.finished:
            if self._includes_usage:
                chunks.append(self._around(exchange, self._chunk_object, []) | {"usage": _usage(exchange)})
            chunks[-1]["timings"] = timings(exchange.outputs[0])
        return chunks

    def response(self, exchange: Exchange, choice: Callable[[int, Output], Json]) -> Json:
        choices = starmap(choice, sorted(exchange.outputs.items()))  # so that only one is in memory at a time
        totals = {"usage": _usage(exchange), "timings": timings(exchange.outputs[0])}
        return self._around(exchange, self._response_object, choices) | totals

    def _around(self, exchange: Exchange, kind: str, choices: Iterable[Json]) -> Json:
        envelope = {"id": self._id, "object": kind, "created": exchange.created, "model": exchange.model}
        return envelope | {"choices": choices} | ({"usage": None} if self._includes_usage else {})


def timings(output: Output) -> Json:
    """Returns an answer's times under llama.cpp's names."""
    return {
        "cache_n": output.cached_tokens,
        "prompt_n": output.prompt_tokens - output.cached_tokens,
        "prompt_ms": output.prefill_seconds * 1000,
        "predicted_n": len(output.token_ids),
        "predicted_ms": output.decode_seconds * 1000,
        "predicted_per_second": output.tokens_per_second,
        "tokens_per_step": output.tokens_per_step,
    }


def _usage(exchange: Exchange) -> Json:
    usage = exchange.usage()
    return {
        "prompt_tokens": usage.prompt_tokens,
        "completion_tokens": usage.answer_tokens,
        "total_tokens": usage.prompt_tokens + usage.answer_tokens,
        "prompt_tokens_details": {"cached_tokens": usage.cached_tokens},
    }
