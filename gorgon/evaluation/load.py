"""Puts load on any OpenAI-compatible server, and times it as its clients see it."""

import asyncio
import json
import random
import time
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import httpx
import numpy as np

from gorgon.errors import GorgonError
from gorgon.evaluation.prompts import Prompt
from gorgon.support.files import one_line

_PERCENTILES = (50, 90, 99)
_TIMEOUT = httpx.Timeout(600, connect=10)
_ANSWER_TOKENS = 128  # unless the options say otherwise
_MESSAGE_LENGTH = 200  # of a quoted failure
# Each measure's title in the report, and the factor that gives its unit.
_ROWS = {
    "first_token_seconds": ("time to first token, ms", 1000),
    "seconds_per_token": ("time per token, ms", 1000),
    "chunk_gap_seconds": ("gap between chunks, ms", 1000),
    "request_seconds": ("whole request, ms", 1000),
    "request_tokens_per_second": ("tokens/s per request", 1),
}


@dataclass(frozen=True)
class Load:
    requests: int
    concurrency: int | None = None  # the most requests in flight
    rate: float | None = None  # Poisson arrivals per second; without, each client sends as soon as it can


@dataclass
class _Timing:
    sent: float
    arrivals: list[float] = field(default_factory=list)  # of the chunks that hold output
    ended: float = 0.0
    usage: dict[str, Any] = field(default_factory=dict)
    failure: str | None = None

    @property
    def tokens(self) -> int:
        """Returns the answer's length.

        A chunk may hold several tokens, so chunks are counted only if the server reports no usage.
        """
        return int(self.usage.get("completion_tokens") or len(self.arrivals))

    @property
    def cached_tokens(self) -> int:
        details = self.usage.get("prompt_tokens_details") or {}
        return details.get("cached_tokens") or 0


def measure_load(
    url: str,
    prompts: Sequence[Prompt],
    load: Load,
    options: Mapping[str, Any],
    model: str | None = None,
    api_key: str | None = None,
) -> dict[str, Any]:
    """Streams chat completions, cycling through the prompts. `options` are fields of each request."""
    base = url.rstrip("/").removesuffix("/chat/completions")
    try:
        base += "" if httpx.URL(base).path.strip("/") else "/v1"
        headers = httpx.Headers({"authorization": f"Bearer {api_key}"} if api_key else {})
    except (httpx.InvalidURL, UnicodeError) as error:
        raise GorgonError(f"cannot use the URL or the API key ({one_line(error)}); correct it") from error

    async def run() -> list[_Timing]:
        # A new connection each time, since a server may close a kept one just as the next request is sent.
        limits = httpx.Limits(max_connections=None, max_keepalive_connections=0)
        async with httpx.AsyncClient(base_url=base, headers=headers, timeout=_TIMEOUT, limits=limits) as client:
            body = {"model": model or await _first_model(client), "max_tokens": _ANSWER_TOKENS, **options}
            body |= {"stream": True, "stream_options": {"include_usage": True}}
            warm_up = body | {"messages": [{"role": "user", "content": "Warm up"}], "max_tokens": 4}
            if failure := (await _request(client, warm_up, time.perf_counter())).failure:
                raise GorgonError(f"{base} failed a first request with {failure}; check the URL and the flags")
            bodies = [body | {"messages": prompts[index % len(prompts)].messages} for index in range(load.requests)]
            return await _drive(client, bodies, load)

    return _report(asyncio.run(run()), load)


async def _first_model(client: httpx.AsyncClient) -> str:
    try:
        entries = (await client.get("models")).raise_for_status().json()["data"]
        writers = [entry for entry in entries if "tasks" not in entry or "generate" in entry["tasks"]]
        return str((writers or entries)[0]["id"])
    except httpx.TransportError as error:
        raise GorgonError(f"cannot reach {client.base_url} ({_describe(error)}); start the server first") from error
    except (httpx.HTTPError, ValueError, LookupError, TypeError) as error:
        cause = f"status {error.response.status_code}" if isinstance(error, httpx.HTTPStatusError) else "no list"
        raise GorgonError(
            f"{client.base_url}models gave {cause}; check the URL and --api-key, or give --model-name"
        ) from error


async def _drive(client: httpx.AsyncClient, bodies: list[dict[str, Any]], load: Load) -> list[_Timing]:
    clients = asyncio.Semaphore(load.concurrency or (len(bodies) if load.rate else 1))

    async def send(body: dict[str, Any], due: float | None) -> _Timing:
        async with clients:
            # At a set rate the clock starts when the request was due, or a slow server would hide its backlog.
            return await _request(client, body, due or time.perf_counter())

    tasks = []
    gaps = random.Random(0)
    due = time.perf_counter()
    for body in bodies:
        await asyncio.sleep(due - time.perf_counter())
        tasks.append(asyncio.create_task(send(body, due if load.rate else None)))
        due += gaps.expovariate(load.rate) if load.rate else 0
    return await asyncio.gather(*tasks)


async def _request(client: httpx.AsyncClient, body: dict[str, Any], sent: float) -> _Timing:
    timing = _Timing(sent, failure="a stream that was cut short")
    try:
        async with client.stream("POST", "chat/completions", json=body) as response:
            if response.status_code != 200:
                timing.failure = f"status {response.status_code}: {_message(await response.aread())}"
                return timing
            unread = b""
            async for piece in response.aiter_bytes():
                *lines, unread = (unread + piece).split(b"\n")
                for line in lines:
                    if line.startswith(b"data:") and (data := line.removeprefix(b"data:").strip()) != b"[DONE]":
                        _read_chunk(timing, data)
    except (httpx.HTTPError, ValueError, TypeError, AttributeError) as error:
        timing.failure = _describe(error)
    finally:
        timing.ended = time.perf_counter()
    return timing


def _read_chunk(timing: _Timing, data: bytes) -> None:
    chunk = json.loads(data)
    if chunk.get("error"):
        timing.failure = f"an error in the stream: {_message(data)}"
    timing.usage = chunk.get("usage") or timing.usage
    for choice in chunk.get("choices") or ():
        if any(value for name, value in (choice.get("delta") or {}).items() if name != "role"):
            timing.arrivals.append(time.perf_counter())
        if choice.get("finish_reason"):
            timing.failure = None


def _message(body: bytes) -> str:
    try:
        return one_line(json.loads(body)["error"]["message"], _MESSAGE_LENGTH)
    except (ValueError, LookupError, TypeError):
        return one_line(body.decode(errors="replace"), _MESSAGE_LENGTH)


def _describe(error: Exception) -> str:
    return one_line(f"{type(error).__name__} {error}", _MESSAGE_LENGTH)


def _report(timings: list[_Timing], load: Load) -> dict[str, Any]:
    failures = Counter(timing.failure for timing in timings if timing.failure)
    answered = [timing for timing in timings if not timing.failure]
    if not answered:
        raise GorgonError(f"every request failed, most with {failures.most_common(1)[0][0]}; check the prompts")
    seconds = max(timing.ended for timing in timings) - min(timing.sent for timing in timings)
    with_output = [timing for timing in answered if timing.arrivals]
    samples: dict[str, list[float]] = {
        "first_token_seconds": [timing.arrivals[0] - timing.sent for timing in with_output],
        "seconds_per_token": [(t.ended - t.arrivals[0]) / (t.tokens - 1) for t in with_output if t.tokens > 1],
        "chunk_gap_seconds": [gap for timing in with_output for gap in np.diff(timing.arrivals)],
        "request_seconds": [timing.ended - timing.sent for timing in answered],
        "request_tokens_per_second": [timing.tokens / (timing.ended - timing.sent) for timing in answered],
    }
    tokens = sum(timing.tokens for timing in answered)
    return {
        **vars(load),
        "answered": len(answered),
        "failures": dict(failures),
        "seconds": seconds,
        "prompt_tokens": sum(timing.usage.get("prompt_tokens") or 0 for timing in answered),
        "cached_tokens": sum(timing.cached_tokens for timing in answered),
        "completion_tokens": tokens,
        "tokens_per_second": tokens / seconds,
        "requests_per_second": len(answered) / seconds,
        **{name: _spread(values) for name, values in samples.items()},
    }


def _spread(values: list[float]) -> dict[str, float]:
    if not values:
        return {}
    return {"mean": float(np.mean(values))} | {f"p{rank}": float(np.percentile(values, rank)) for rank in _PERCENTILES}


def render(report: Mapping[str, Any]) -> str:
    lines = [
        f"{report['answered']} of {report['requests']} requests answered in {report['seconds']:.1f} s: "
        f"{report['requests_per_second']:.2f} requests/s, {report['tokens_per_second']:.1f} tokens/s",
        f"{report['prompt_tokens']} prompt tokens ({report['cached_tokens']} cached), "
        f"{report['completion_tokens']} generated",
        "",
        f"{'':24}{'mean':>10}" + "".join(f"{f'p{rank}':>10}" for rank in _PERCENTILES),
    ]
    for name, (title, scale) in _ROWS.items():
        lines.append(f"{title:24}" + "".join(f"{value * scale:10.1f}" for value in report[name].values()))
    lines += [f"{count} failed with {failure}" for failure, count in report["failures"].items()]
    return "\n".join(lines)
