"""On an asynchronous device, steps start before their callers hear of the last. No caller may be able to tell.

The CPU plays such a device here. Its steps end at once, so whatever is read too late has been overwritten.
"""

import json
import queue
import random
import time
from contextlib import contextmanager
from itertools import pairwise
from types import SimpleNamespace

import pytest

from gorgon import Engine
from gorgon.runtime.backends.cpu.library import CpuLibrary
from gorgon.runtime.speculation import pausing
from gorgon.tir_kernels.ops.planner_memory import numpy_memory
from tests.support import tiny
from tests.support.families.case import all_cases
from tests.support.families.running import load
from tests.support.memory import budget_for
from tests.support.trees import PROMPT, drafted, random_tree

SAMPLED = {"temperature": 1.0, "seed": 3, "logprobs": 2}
RESULTS = ("accepted_count", "accepted_tokens", "accepted_sources")
LOGPROBS = ("accepted_logprobs", "top_tokens", "top_logprobs")


class AsynchronousCpu(CpuLibrary):
    asynchronous = True
    unread = 0  # steps whose results nobody has waited for
    ahead = 0  # steps that started behind such a step

    def queue(self, entry_point, sequences, level=0):
        if entry_point in ("verify", "catch_up") or entry_point.startswith("expand"):
            assert self.known_layout == (self.state.row_count[0], self.state.output_count[0])
        if entry_point == "verify":
            self.ahead += self.unread > 0
        self.call(entry_point, sequences, level)

    def fetch_results(self, sequences, logprobs):
        names = RESULTS + LOGPROBS * logprobs
        results = SimpleNamespace(**{name: self[name][:sequences].copy() for name in names})
        waits = iter([1])
        self.unread += 1

        def wait():
            self.unread -= next(waits, 0)
            return results

        return wait


@contextmanager
def asynchronous(open_engine, *arguments, **options):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("gorgon.runtime.backends.cpu.device.CpuLibrary", AsynchronousCpu)
        engine = open_engine(*arguments, **options)
    with engine:
        yield engine


@pytest.fixture(scope="module")
def engine(tiny_folder):
    with asynchronous(Engine, tiny_folder, "f32", "off") as engine:
        yield engine


def heard(output):
    return output.token_ids, output.text, output.finish_reason, output.logprobs, output.steps


def settle(engine):
    """Waits until the loop has finished the step that a stop made needless."""
    while engine.statistics().running or engine.internals.library.unread:
        time.sleep(0.001)


def test_every_plain_step_but_the_first_is_queued_ahead_and_none_follows_the_length_limit(engine, plain):
    options = {"max_tokens": 90, "ignore_eos": True, **SAMPLED}
    ahead, steps = engine.internals.library.ahead, engine.statistics().steps
    assert heard(engine.generate(PROMPT, **options)) == heard(plain.generate(PROMPT, **options))
    assert engine.internals.library.ahead - ahead == 88
    assert engine.statistics().steps - steps == 90


def test_a_stop_that_is_found_one_step_late_ends_the_answer_where_it_should(engine, plain):
    letters = {plain.tokenizer.encode(letter)[0]: 50 for letter in "abc"}
    options = {"logit_bias": {**letters, tiny.EOS: 48}, "stop": "abc", "max_tokens": 40, **SAMPLED}
    prompts = [tiny.prompt(50 + seed, seed) for seed in range(12)]
    expected = plain.generate_many(prompts, **options)
    assert list(map(heard, engine.generate_many(prompts, **options))) == list(map(heard, expected))
    assert {(each.finish_reason, each.token_ids[-1] == tiny.EOS) for each in expected} >= {
        ("stop", True),
        ("stop", False),
    }
    settle(engine)
    assert engine.statistics().pages_used == 0


def test_trees_and_plain_steps_take_turns(engine, plain):
    options = {"max_tokens": 110, "ignore_eos": True, **SAMPLED}
    expected = plain.generate(PROMPT, **options)
    generator = random.Random(0)

    def hints(done):
        return random_tree(expected.token_ids[done:], generator) if generator.random() < 0.4 else []

    output = drafted(engine, hints, **options)
    assert heard(output)[:4] == heard(expected)[:4]
    assert output.steps < expected.steps


def test_requests_come_and_go_while_steps_are_under_way(engine, plain):
    """Sinks run on the loop's thread, so each event lands between the start of a step and its end."""
    schema = {"type": "json_schema", "json_schema": {"name": "answer", "schema": {"type": "boolean"}}}
    requests = [
        (tiny.prompt(40), {"max_tokens": 60, "ignore_eos": True, **SAMPLED}),
        (tiny.prompt(9, 1), {"max_tokens": 400, "ignore_eos": True, **SAMPLED}),  # cancelled, and its slot reused
        (tiny.prompt(70, 2), {"max_tokens": 9, "ignore_eos": True, "temperature": 1.0, "seed": 1}),
        (tiny.prompt(5, 3), {"max_tokens": 9, "response_format": schema, **SAMPLED}),
    ]
    tokens = [[] for _ in requests]
    ended = queue.SimpleQueue()
    arrivals = {5: 1, 16: 2, 30: 3}

    def sink_of(index):
        def sink(delta):
            tokens[index] += delta.token_ids
            if index == 0 and len(tokens[0]) in arrivals:
                engine.submit(jobs[arrivals[len(tokens[0])]])
            if index == 1 and len(tokens[1]) == 6:
                jobs[1].cancelled = True
            if delta.finish_reason:
                ended.put(index)

        return sink

    jobs = [engine.prepare(prompt, sink_of(index), options) for index, (prompt, options) in enumerate(requests)]
    engine.submit(jobs[0])
    assert {ended.get(timeout=60) for _ in range(3)} == {0, 2, 3}
    requests[1][1]["max_tokens"] = 6
    assert tokens == [plain.generate(prompt, **options).token_ids for prompt, options in requests]


def test_a_sequence_is_preempted_while_its_last_token_is_unknown(tiny_folder, plain, monkeypatch):
    prompts = [tiny.prompt(50 + 3 * seed, seed) for seed in range(3)]
    options = {"max_tokens": 100, "ignore_eos": True, **SAMPLED}
    with asynchronous(Engine, tiny_folder, "f32", "off", max_memory=budget_for(plain, 7)) as engine:
        scheduler, last_tokens = engine.internals.scheduler, []
        detach = scheduler.allocator.detach
        monkeypatch.setattr(
            scheduler.allocator, "detach", lambda job: last_tokens.append(job.tokens[-1]) or detach(job)
        )
        outputs = engine.generate_many(prompts, **options)
    assert min(last_tokens) < 0
    assert list(map(heard, outputs)) == list(map(heard, plain.generate_many(prompts, **options)))


@pytest.mark.parametrize("name", ["granitemoehybrid", "gemma2"])
def test_an_answer_leaves_the_same_states_and_window_pages_in_the_prefix_cache(saved, name):
    [folder] = [saved(case)[1] for case in all_cases() if case.name == name]
    options = {"max_tokens": 80, "ignore_eos": True, **SAMPLED}

    def two_turns(engine):
        first = engine.generate(PROMPT, **options)
        second = engine.generate(PROMPT + first.token_ids, **options)
        return heard(first), heard(second), second.cached_tokens

    with load(folder) as waiting, asynchronous(load, folder) as engine:
        expected = two_turns(waiting)
        assert two_turns(engine) == expected
        assert engine.internals.library.ahead == 2 * 78
    assert expected[2] == 128


def test_the_trace_has_each_step_once_with_its_calls_inside(tiny_folder, plain, tmp_path):
    options = {"max_tokens": 30, "logit_bias": {70: 100.0}, "stop": plain.tokenizer.decode([70] * 10)}
    with asynchronous(Engine, tiny_folder, "f32", "off", trace=tmp_path / "trace.json") as engine:
        assert len(engine.generate(PROMPT, **options).token_ids) == 10
        settle(engine)
    events = json.loads((tmp_path / "trace.json").read_text())
    steps, verifies = ([event for event in events if event["name"] == name] for name in ("step", "verify"))
    assert [step["args"]["tokens"] for step in steps] == [1] * 10 + [0]
    assert all(before["ts"] + before["dur"] <= after["ts"] for before, after in pairwise(steps))
    for step, verify in zip(steps, verifies, strict=True):
        assert step["ts"] <= verify["ts"] <= verify["ts"] + verify["dur"] <= step["ts"] + step["dur"]
    assert [event["args"]["answer_tokens"] for event in events if event["ph"] == "b"] == [10]


def on_made_up_clock(engine, monkeypatch, waiting_seconds):
    """A step takes one second, and that much more if it speculates. Returns the list of whether each step did."""
    library, speculated, clock = engine.internals.library, [], SimpleNamespace(now=0.0)
    call, fetch_results = library.call, library.fetch_results

    def watched(entry_point, sequences, level=0):
        if entry_point.endswith("plant"):
            speculated.append(entry_point == "price_and_plant")
        call(entry_point, sequences, level)

    def timed(sequences, logprobs):
        wait, seconds = fetch_results(sequences, logprobs), iter([1 + waiting_seconds * speculated[-1]])

        def timed_wait():
            clock.now += next(seconds, 0)
            return wait()

        return timed_wait

    monkeypatch.setattr(library, "call", watched)
    monkeypatch.setattr(library, "fetch_results", timed)
    made_up_time = SimpleNamespace(perf_counter=lambda: clock.now)
    for module in ("stepper", "drafting"):
        monkeypatch.setattr(f"gorgon.runtime.speculation.{module}.time", made_up_time)
    return speculated


def test_auto_pauses_while_speculation_loses_to_plain_steps_and_comes_back(tiny_folder, plain, monkeypatch):
    unforeseeable = {"max_tokens": 400, "ignore_eos": True, "temperature": 50.0, "seed": 0}
    expected = plain.generate(PROMPT, **unforeseeable).token_ids
    with asynchronous(Engine, tiny_folder, "f32") as engine:
        speculated = on_made_up_clock(engine, monkeypatch, waiting_seconds=0.5)
        assert engine.generate(PROMPT, **unforeseeable).token_ids == expected
        assert 0 < sum(speculated[-2 * pausing.LONGEST_PAUSE + 20 :]) <= 8
        assert engine.generate(PROMPT, max_tokens=400, logit_bias={70: 100.0}).steps < pausing.LONGEST_PAUSE + 40


@pytest.mark.parametrize("options", [{"speculation": "lookup"}, {"draft_rows": 4}])
def test_speculation_that_was_asked_for_never_pauses(tiny_folder, monkeypatch, options):
    with asynchronous(Engine, tiny_folder, "f32", **options) as engine:
        speculated = on_made_up_clock(engine, monkeypatch, waiting_seconds=5)
        engine.generate(PROMPT, max_tokens=30, ignore_eos=True, temperature=50.0)
    assert all(speculated)


@pytest.mark.parametrize("layout", ["eagle3-original", "model-small"])
def test_a_drafter_is_probed_after_each_pause(tiny_folder, plain, drafters, monkeypatch, layout):
    options = {"max_tokens": 120, "ignore_eos": True, **SAMPLED}
    expected = plain.generate_many([PROMPT, tiny.prompt(290)], **options)
    with asynchronous(Engine, tiny_folder, "f32", draft=drafters(layout)[0]) as engine:
        speculated = on_made_up_clock(engine, monkeypatch, waiting_seconds=5)
        library, drafting = engine.internals.library, set()
        numpy_memory(library.state.planner_memory).doubt[0] = 0  # as on a GPU
        queued = library.queue

        def watched(entry_point, *sizes):
            queued(entry_point, *sizes)
            if entry_point == "expand_0":
                drafting.add(len(speculated) - 1)

        monkeypatch.setattr(library, "queue", watched)
        outputs = engine.generate_many([PROMPT, tiny.prompt(290)], **options)
    assert [heard(each)[:4] for each in outputs] == [heard(each)[:4] for each in expected]
    probes = [step for step in range(10, len(speculated) - 2) if speculated[step] and not speculated[step - 1]]
    assert probes
    assert set(probes) <= drafting
