"""`AsyncEngine`, and what becomes of a request that is abandoned."""

import asyncio
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from gorgon import AsyncEngine, GorgonError
from tests.support.server import user, wait_until

SEEDED = {"max_tokens": 20, "seed": 1, "temperature": 1.0}
ENDLESS = {"ignore_eos": True}


@pytest.fixture(scope="module")
def engine(roomy_folder):
    with AsyncEngine(roomy_folder, "f32", "off", threads=1) as engine:
        yield engine


def assert_stops(engine):
    steps = engine.statistics().steps
    wait_until(lambda: not ((now := engine.statistics()).running or now.waiting or now.pages_used))
    assert engine.statistics().steps <= steps + 2


def test_async_methods_equal_the_engines(engine, plain):
    async def joined(stream, text):
        return "".join([text(piece) async for piece in stream])

    async def run():
        chunks = await engine.chat.completions.create(messages=user(), stream=True, **SEEDED)
        return await asyncio.gather(
            engine.generate(user(), **SEEDED),
            joined(engine.stream(user(), **SEEDED), lambda delta: delta.text),
            joined(chunks, lambda chunk: chunk.choices[0].delta.content),
            engine.completions.create(prompt="Hi", **SEEDED),
            engine.generate_many(["Hi", "Ho"], **SEEDED),
            engine.logits([5, 6, 7]),
            engine.features([5, 6, 7]),
        )

    output, streamed, chunked, completion, many, logits, features = asyncio.run(run())
    assert output.text == streamed == chunked == plain.generate(user(), **SEEDED).text
    assert [each.token_ids for each in many] == [each.token_ids for each in plain.generate_many(["Hi", "Ho"], **SEEDED)]
    assert completion.choices[0].text == many[0].text
    np.testing.assert_array_equal(logits, plain.logits([5, 6, 7]))
    np.testing.assert_array_equal(features, plain.features([5, 6, 7]))
    with pytest.raises(GorgonError, match="temperature"):
        engine.stream("Hi", temperature=-1)


@pytest.mark.parametrize("how", ["close", "close under a reader", "drop", "drop unread"])
def test_an_abandoned_stream_stops(engine, how):
    stream = engine.engine.completions.create(prompt="Hi", n=2, stream=True, **ENDLESS)
    if how != "drop unread":
        next(stream)
    if how == "close":
        stream.close()
        assert list(stream) == []
    elif how == "close under a reader":
        with ThreadPoolExecutor() as pool:
            reader = pool.submit(list, stream)
            wait_until(reader.running)
            stream.close()
            reader.result(60)
    else:
        del stream
    assert_stops(engine)


@pytest.mark.parametrize("shaped", [False, True])
@pytest.mark.parametrize("how", ["close", "close under a reader", "drop", "exception in a chain", "cancel", "timeout"])
def test_abandoned_async_requests_stop(engine, how, shaped):
    async def start():
        if shaped:
            return await engine.completions.create(prompt="Hi", stream=True, **ENDLESS)
        return engine.stream("Hi", **ENDLESS)

    async def read(stream):
        return [piece async for piece in stream]

    async def relay():
        async for piece in await start():
            yield piece

    async def failing():
        async for _ in relay():
            raise ValueError
        yield

    async def run():
        if how in ("close", "drop"):
            stream = await start()
            await anext(stream)
            if how == "close":
                await stream.aclose()
            else:
                del stream
        elif how == "close under a reader":
            stream = await start()
            reader = asyncio.create_task(read(stream))
            await asyncio.to_thread(wait_until, lambda: engine.statistics().running)
            await stream.aclose()
            await asyncio.wait_for(reader, 60)
        elif how == "exception in a chain":
            with pytest.raises(ValueError) as kept:  # noqa: F841 (its traceback keeps the frames alive)
                await anext(failing())
        else:
            whole = engine.completions.create(prompt="Hi", **ENDLESS) if shaped else engine.generate("Hi", **ENDLESS)
            task = asyncio.create_task(whole)
            await asyncio.to_thread(wait_until, lambda: engine.statistics().running)
            if how == "cancel":
                task.cancel()
            with pytest.raises(asyncio.CancelledError if how == "cancel" else TimeoutError):
                await asyncio.wait_for(task, 0.01)
        for _ in range(3):  # asyncio closes a dropped generator in a task of its own
            await asyncio.sleep(0)
        assert_stops(engine)

    asyncio.run(run())


def test_a_request_stops_when_its_event_loop_closes(engine):
    loop = asyncio.new_event_loop()
    stream = loop.run_until_complete(engine.completions.create(prompt="Hi", stream=True, **ENDLESS))
    wait_until(lambda: engine.statistics().running)
    loop.close()
    assert_stops(engine)
    del stream


def test_closing_ends_requests_and_threads(roomy_folder):
    def loops():
        return sum(thread.name == "gorgon-loop" for thread in threading.enumerate())

    async def run():
        async with await AsyncEngine.open(roomy_folder, "f32", "off", threads=1) as engine:
            before, task = loops(), asyncio.create_task(engine.generate("Hi", **ENDLESS))
            await asyncio.to_thread(wait_until, lambda: engine.statistics().running)
        assert loops() < before
        for request in (task, engine.chat.completions.create(messages=user())):
            with pytest.raises(GorgonError, match="closed"):
                await request

    asyncio.run(run())
