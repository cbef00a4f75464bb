"""Streams pause for a slow reader, and requests displace each other. No answer may change."""

import asyncio

import pytest

from gorgon import AsyncEngine, Engine
from gorgon.runtime import backlog
from gorgon.runtime.results import Output
from tests.runtime.test_running_ahead import asynchronous
from tests.support import tiny
from tests.support.drafters.layouts import speculation
from tests.support.families.case import all_cases
from tests.support.families.running import load
from tests.support.server import wait_until

PROMPT = tiny.prompt(70)
SAMPLED = {"max_tokens": 150, "ignore_eos": True, "temperature": 1.0, "seed": 3}
UNREAD_TOKENS = 16


@pytest.fixture(autouse=True)
def small_backlog(monkeypatch):
    monkeypatch.setattr(backlog, "LIMIT", UNREAD_TOKENS * 1024)


def wait_for_pause(engine):
    wait_until(lambda: engine.statistics().running and not engine.internals.scheduler.has_work)


@pytest.fixture(params=["lookup", "eagle3-original", "model-small", "granitemoehybrid", "gemma2"])
def open_engine(request, tiny_folder, drafters, saved):
    name = request.param
    if cases := [case for case in all_cases() if case.name == name]:
        return lambda: load(saved(cases[0])[1])
    if name == "lookup":
        return lambda: Engine(tiny_folder, "f32", "lookup", draft_rows=4, threads=1, sharing="none")
    return lambda: Engine(tiny_folder, "f32", speculation(name), drafters(name)[0], draft_rows=4, threads=1)


@pytest.mark.parametrize("runs_ahead", [False, True])
def test_pauses_and_displacement_change_no_token(open_engine, runs_ahead):
    prompts = [[token] for token in range(2, 66)]
    crowd = SAMPLED | {"max_tokens": 12}
    with asynchronous(open_engine) if runs_ahead else open_engine() as engine:
        expected = engine.generate(PROMPT, **SAMPLED).token_ids
        others = [output.token_ids for output in engine.generate_many(prompts, **crowd)]
        stream = engine.stream(PROMPT, **SAMPLED)
        deltas = [next(stream)]
        wait_for_pause(engine)
        deltas += [next(stream) for _ in range(UNREAD_TOKENS)]  # it goes on in the same slot
        wait_for_pause(engine)

        tokens = [[] for _ in prompts]
        deltas_of_short = []
        short = engine.prepare(PROMPT, deltas_of_short.append, SAMPLED | {"max_tokens": 2})
        loads = []

        def sink_of(index):
            def sink(delta):
                tokens[index] += delta.token_ids
                if index == 0 and delta.steps == 1:
                    loads.append(engine.statistics())
                    engine.submit(short)

            return sink

        engine.submit(*(engine.prepare(p, sink_of(i), crowd | {"seed": 3 + i}) for i, p in enumerate(prompts)))
        wait_until(lambda: sum(map(len, tokens)) == 64 * 12 and short.done)
        assert (loads[0].running, loads[0].waiting) == (64, 1)  # the paused stream has given up its slot
        assert tokens == others
        assert Output.join([*deltas, *stream]).token_ids == expected
        assert Output.join(deltas_of_short).token_ids == expected[:2]


@pytest.mark.parametrize(
    "open_stream",
    [
        lambda engine: engine.stream(PROMPT, **SAMPLED),
        lambda engine: engine.completions.create(prompt=PROMPT, stream=True, **SAMPLED),
    ],
)
def test_the_loop_sleeps_during_a_pause_and_wakes_for_a_cancellation(plain, monkeypatch, open_stream):
    scheduler = plain.internals.scheduler
    next_batch = scheduler.next_batch
    turns = []
    monkeypatch.setattr(scheduler, "next_batch", lambda: turns.append(1) or next_batch())
    stream = open_stream(plain)
    next(stream)
    wait_for_pause(plain)
    stream.close()
    wait_until(lambda: not (plain.statistics().running or plain.statistics().pages_used))
    assert len(turns) < 3 * UNREAD_TOKENS


def test_an_asynchronous_stream_pauses_too(tiny_folder, plain):
    async def read():
        async with AsyncEngine(tiny_folder, "f32", "off", threads=1) as engine:
            async with engine.stream(PROMPT, **SAMPLED) as dropped:
                await anext(dropped)
                wait_for_pause(engine.engine)
            wait_until(lambda: not engine.statistics().running)
            stream = engine.stream(PROMPT, **SAMPLED)
            first = await anext(stream)
            wait_for_pause(engine.engine)
            return [first] + [delta async for delta in stream]

    assert Output.join(asyncio.run(read())).token_ids == plain.generate(PROMPT, **SAMPLED).token_ids
