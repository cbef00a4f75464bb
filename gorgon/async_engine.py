"""The engine for asyncio."""

import asyncio
import os
from collections import deque
from collections.abc import AsyncGenerator, Callable, Iterable, Mapping, Sequence
from typing import Any, Self

import numpy as np

from gorgon.engine import Engine, Prompt, each_request
from gorgon.protocol.async_api import AsyncChat, AsyncCompletions, AsyncStream, Doorbell
from gorgon.runtime.backlog import Backlog
from gorgon.runtime.embedding.embedder import Embedder
from gorgon.runtime.embedding.inputs import Input
from gorgon.runtime.embedding.request import PoolingRequest
from gorgon.runtime.jobs import Generation
from gorgon.runtime.results import Delta, Output, Statistics


class AsyncEngine:
    """An `Engine` whose methods are awaited or iterated. Cancelling a task cancels its request."""

    def __init__(self, model: str | os.PathLike[str], *arguments: Any, **options: Any) -> None:
        """Takes `Engine`'s arguments, and blocks while the model loads; `open` does not."""
        engine = Engine(model, *arguments, **options)
        self.engine = engine
        self.name = engine.name
        self.tasks = engine.tasks
        self.manifest = engine.manifest
        self.tokenizer = engine.tokenizer
        self.threads = engine.threads
        self.context_window_size = engine.context_window_size
        self.device = engine.device
        self.device_note = engine.device_note
        self.drafter_note = engine.drafter_note
        self.chat = AsyncChat(engine)
        self.completions = AsyncCompletions(engine)

    @classmethod
    async def open(cls, model: str | os.PathLike[str], *arguments: Any, **options: Any) -> Self:
        return await asyncio.to_thread(cls, model, *arguments, **options)

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exception: object) -> None:
        await self.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.engine.close()

    async def close(self) -> None:
        """Ends running requests with an error, and frees the threads and the memory."""
        await asyncio.to_thread(self.engine.close)

    def statistics(self) -> Statistics:
        return self.engine.statistics()

    async def generate(self, prompt: Prompt, **options: Any) -> Output:
        return (await self.generate_many([prompt], **options))[0]

    async def generate_many(self, prompts: Iterable[Prompt], **options: Any) -> list[Output]:
        """Answers the prompts as one batch. With a `seed`, prompt i uses seed + i."""
        group = _RequestGroup(self.engine, streams=False)

        def prepare() -> None:
            for prompt, own in each_request(prompts, options):
                group.add(prompt, own)

        await asyncio.to_thread(prepare)
        answers: list[list[Delta]] = [[] for _ in group.jobs]
        async for index, delta in group.run():
            answers[index].append(delta)
        return [Output.join(deltas) for deltas in answers]

    def stream(self, prompt: Prompt, **options: Any) -> AsyncStream[Delta]:
        """Yields a delta per step. Closing or dropping the iterator cancels the request."""
        group = _RequestGroup(self.engine, streams=True)
        group.add(prompt, options)  # here, so that a bad request fails at the call
        return AsyncStream((delta async for _, delta in group.run()), group.cancel)

    async def logits(self, token_ids: Iterable[int]) -> np.ndarray:
        return await asyncio.to_thread(self.engine.logits, token_ids)

    async def features(self, token_ids: Iterable[int], layers: Sequence[int] = ()) -> np.ndarray:
        return await asyncio.to_thread(self.engine.features, token_ids, layers)

    async def embed(self, texts: Iterable[Input], **options: Any) -> np.ndarray:
        embedder = self.engine.embedder("embed")
        return await _outcome(embedder, await asyncio.to_thread(embedder.prepare_texts, texts, **options))

    async def rerank(self, query: str, documents: Iterable[str], **options: Any) -> np.ndarray:
        embedder = self.engine.embedder("rerank")
        return await _outcome(embedder, await asyncio.to_thread(embedder.prepare_pairs, query, documents, **options))


async def _outcome(embedder: Embedder, request: PoolingRequest) -> np.ndarray:
    """Submits the request and awaits it. However this ends, the request is cancelled."""
    doorbell = Doorbell(lambda: None)  # it rings only once the work is over
    request.wake = doorbell.ring
    try:
        embedder.submit(request)
        if not request.finished:
            await doorbell.wait()
        return request.outcome()
    finally:
        request.cancel()


class _RequestGroup:
    """Requests that are queued together, and end together if one fails."""

    def __init__(self, engine: Engine, streams: bool) -> None:
        self.jobs: list[Generation] = []
        self._engine = engine
        self._backlog = Backlog() if streams else None  # a stream is woken for every delta, not only for the last
        self._events: deque[tuple[int, Delta | Exception]] = deque()
        self._wake: Callable[[], None] = lambda: None

    def add(self, prompt: Prompt, options: Mapping[str, Any]) -> None:
        index = len(self.jobs)

        def sink(event: Delta | Exception) -> None:
            if self._backlog and isinstance(event, Delta):
                self._backlog.add(event)
            self._events.append((index, event))
            if self._backlog or isinstance(event, Exception) or event.finish_reason:
                self._wake()

        job = self._engine.prepare(prompt, sink, options)
        job.backlog = self._backlog
        self.jobs.append(job)

    def cancel(self) -> None:
        jobs = self.jobs
        self.jobs = []  # their sinks refer to this object
        for job in jobs:
            job.cancelled = True
        if self._backlog:
            self._backlog.discard()
        if jobs:
            self._wake()

    async def run(self) -> AsyncGenerator[tuple[int, Delta], None]:
        """Submits the requests, and yields each delta after its request's index."""
        doorbell = Doorbell(self.cancel)
        running = len(self.jobs)
        self._wake = doorbell.ring
        try:
            self._engine.submit(*self.jobs)
            while running and self.jobs:
                await doorbell.wait()
                while self._events:
                    index, event = self._events.popleft()
                    if isinstance(event, Exception):
                        raise event
                    if self._backlog:
                        self._backlog.take(event)
                    if event.finish_reason:
                        running -= 1
                    yield index, event
        finally:
            self.cancel()
