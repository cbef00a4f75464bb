"""In a forked child, whatever would wait for an inherited engine raises instead."""

import asyncio
import threading
from contextlib import contextmanager

from gorgon import AsyncEngine, Engine
from tests.support.forking import failure, in_child

FORKED = "GorgonError: the engine's threads did not survive a fork; open an engine in each process"
OPTIONS = {"quantization": "f32", "speculation": "lookup", "threads": 2}
ENDLESS = {"ignore_eos": True, "temperature": 0}


@contextmanager
def held_by_another_thread(lock):
    taken, done = threading.Event(), threading.Event()

    def hold():
        with lock:
            taken.set()
            done.wait()

    thread = threading.Thread(target=hold)
    thread.start()
    taken.wait()
    try:
        yield
    finally:
        done.set()
        thread.join()


def test_streams_and_calls_fail_and_closing_returns(roomy_folder):
    with Engine(roomy_folder, **OPTIONS) as engine:
        expected = engine.generate("Hi", max_tokens=5).token_ids
        started, unstarted = engine.stream("Hi", **ENDLESS), engine.stream("Ho", **ENDLESS)
        chunks = engine.completions.create(prompt="Hi", stream=True, **ENDLESS)
        next(started), next(chunks)

        def child():
            calls = (
                lambda: list(started),
                lambda: list(unstarted),
                lambda: list(chunks),
                lambda: engine.generate("Hi", response_format={"type": "json_object"}),
                lambda: engine.logits([2, 3]),
                lambda: engine.completions.create(prompt="Hi"),
            )
            errors = [failure(call) for call in calls]
            chunks.close()
            engine.close()
            with Engine(roomy_folder, **OPTIONS) as own:
                return errors, own.generate("Hi", max_tokens=5).token_ids

        with held_by_another_thread(engine._loop._changed), held_by_another_thread(chunks._woken._cond):
            assert in_child(child) == [[FORKED] * 6, expected]
        assert next(started).token_ids and next(chunks).choices
        assert engine.generate("Hi", max_tokens=5).token_ids == expected


def test_asynchronous_streams_fail(roomy_folder):
    async def read(stream):
        async for _ in stream:
            pass

    async def start(engine):
        streams = [engine.stream("Hi", **ENDLESS), await engine.completions.create(prompt="Hi", stream=True, **ENDLESS)]
        for stream in streams:
            await anext(stream)
        return streams

    with AsyncEngine(roomy_folder, **OPTIONS) as engine, asyncio.Runner() as runner:
        streams = runner.run(start(engine))
        work = [*(lambda stream=stream: read(stream) for stream in streams), lambda: engine.generate("Hi")]
        assert in_child(lambda: [failure(lambda each=each: asyncio.run(each())) for each in work]) == [FORKED] * 3
