"""The public engine on a tiny model."""

import gc
import json
import math
import threading
import time
from concurrent.futures import ThreadPoolExecutor, wait

import numpy as np
import pytest
import torch

from gorgon import Engine, GorgonError
from gorgon.errors import QueueFull
from tests.support import tiny
from tests.support.memory import budget_for

PROMPT = tiny.prompt(20)
SEEDED = {"temperature": 1.0, "max_tokens": 80, "ignore_eos": True}


@pytest.mark.parametrize("penalty", [1.0, 1.4])
def test_greedy_tokens_match_transformers(plain, tiny_model, penalty):
    options = {"max_new_tokens": 40, "do_sample": False, "suppress_tokens": list(range(tiny.TOKENS, 267))}
    expected = tiny_model.generate(torch.tensor([PROMPT]), repetition_penalty=penalty, **options)[0, len(PROMPT) :]
    assert plain.generate(PROMPT, max_tokens=40, repetition_penalty=penalty).token_ids == expected.tolist()


def test_spare_output_rows_are_never_sampled(plain):
    output = plain.generate(PROMPT, temperature=50.0, seed=0, max_tokens=400, ignore_eos=True)
    assert len(set(output.token_ids)) > 150
    assert max(output.token_ids) < tiny.TOKENS


def test_streaming_equals_generating(plain):
    messages = [{"role": "user", "content": "héllo"}]
    whole, deltas = plain.generate(messages, seed=1, **SEEDED), list(plain.stream(messages, seed=1, **SEEDED))
    assert "".join(delta.text for delta in deltas) == whole.text == plain.tokenizer.decode(whole.token_ids)
    assert [token for delta in deltas for token in delta.token_ids] == whole.token_ids
    assert [delta.finish_reason for delta in deltas] == [None] * 79 + ["length"]


def test_the_eos_is_counted_but_not_shown(plain):
    output = plain.generate("text", logit_bias={str(tiny.EOS): 100})
    assert (output.token_ids, output.text, output.finish_reason, output.steps) == ([tiny.EOS], "", "stop", 0)


def test_logprobs_match_transformers(plain, tiny_model):
    output = plain.generate(PROMPT, max_tokens=5, logprobs=128, temperature=1.5, seed=0, ignore_eos=True)
    logits = tiny.reference_logits(tiny_model, PROMPT + output.token_ids)[len(PROMPT) - 1 : -1, : tiny.TOKENS]
    for entry, row in zip(output.logprobs, torch.tensor(logits).log_softmax(1), strict=True):
        assert entry.logprob == pytest.approx(row[entry.token_id].item(), abs=1e-3)
        assert [token for token, _ in entry.top[:3]] == row.topk(3).indices.tolist()
        assert [value for _, value in entry.top] == pytest.approx(row.topk(128).values.tolist(), abs=1e-3)


def test_edge_settings(plain):
    def tokens(**options):
        return plain.generate(PROMPT, max_tokens=12, seed=4, **options).token_ids

    assert tokens() == tokens(temperature=1e-40) == tokens(temperature=1, top_k=1) == tokens(temperature=1, top_p=0)
    assert (
        tokens() == tokens(temperature=None, stop=None) != tokens(temperature=1) == tokens(temperature=1, top_k=10**12)
    )


@pytest.mark.parametrize(
    ("prompt", "options", "cause"),
    [
        ([5] * 513, {}, "513 tokens and the context holds 512"),
        ([], {}, "empty"),
        ([267], {}, "token id is 267"),
        ([1.5], {}, "token id is 1.5"),
        (None, {}, "NoneType"),
        ([5], {"temperature": math.nan}, "temperature is nan"),
        ([5], {"max_tokens": 0}, "max_tokens is 0"),
        ([5], {"top_p": 2}, "top_p is 2"),
        ([5], {"logit_bias": {267: 1}}, "logit_bias token is 267"),
        ([5], {"stop": 3}, "stop is 3"),
        ([5], {"temprature": 1}, "no option 'temprature'"),
        ([5], {"heads_top_k": [2]}, "0 draft heads"),
    ],
)
def test_bad_requests_are_refused_and_the_engine_goes_on(plain, prompt, options, cause):
    for call in (plain.generate, plain.stream):
        with pytest.raises(GorgonError, match=cause):
            call(prompt, **options)
    assert len(plain.generate(PROMPT, max_tokens=1).token_ids) == 1


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"quantization": "q3"}, "quantization is 'q3'"),
        ({"speculation": "medusa"}, "no medusa drafter"),
        ({"threads": 0}, "threads is 0"),
        ({"device": "tpu"}, "device is 'tpu'"),
        ({"context_window_size": 513}, "the model has 512"),
        ({"max_memory": 10**6}, r"weights \d+ \+ workspace \d+ \+ K/V \d+"),
    ],
)
def test_bad_engine_options(tiny_folder, options, cause):
    with pytest.raises(GorgonError, match=cause):
        Engine(tiny_folder, **{"quantization": "f32", **options})


def test_preempted_scoring_returns_each_row_once(tiny_folder, plain, monkeypatch):
    tokens, starts = tiny.prompt(300), []
    with Engine(tiny_folder, "f32", "off", max_memory=budget_for(plain, 8)) as engine:
        step, stream = engine.internals.stepper.start, engine.stream(tiny.prompt(61), max_tokens=20, ignore_eos=True)

        def watched(batch):
            starts.extend(job.computed for job, _ in batch if job.prompt_length == len(tokens))
            while not (starts or engine.statistics().waiting) and batch[0][0].decoding:
                time.sleep(0.01)  # until the scoring has been asked for
            return step(batch)

        monkeypatch.setattr(engine.internals.stepper, "start", watched)
        next(stream)
        assert np.array_equal(engine.logits(tokens), plain.logits(tokens))
    assert starts.count(0) == 2


def test_a_fault_in_the_loop_reaches_the_caller(tiny_folder, monkeypatch):
    with Engine(tiny_folder, "f32", "off") as engine:
        monkeypatch.setattr(engine.internals.scheduler, "next_batch", lambda: 1 / 0)
        with pytest.raises(ZeroDivisionError):
            engine.generate(PROMPT)
        with pytest.raises(GorgonError, match="closed"):
            engine.generate(PROMPT)


@pytest.mark.parametrize(("threads", "mode", "pages"), [(1, "hybrid", 200), (3, "chunked", 200), (2, "hybrid", 9)])
def test_tokens_do_not_depend_on_batch_threads_or_preemption(tiny_folder, plain, threads, mode, pages):
    prompts = [tiny.prompt(length, length) for length in (1, 63, 64, 65, 300, 17)]
    alone = [plain.generate(prompt, seed=10 + index, **SEEDED).token_ids for index, prompt in enumerate(prompts)]
    budget = budget_for(plain, pages)
    with Engine(tiny_folder, "f32", "off", threads=threads, prefill_mode=mode, max_memory=budget) as engine:
        assert [output.token_ids for output in engine.generate_many(prompts, seed=10, **SEEDED)] == alone
        assert np.array_equal(engine.logits(prompts[4]), plain.logits(prompts[4]))


def test_a_repeated_prompt_reuses_its_pages(plain):
    prompt = tiny.prompt(200, 99)
    cold, warm = (plain.generate(prompt, seed=0, **SEEDED) for _ in range(2))
    assert (cold.cached_tokens, warm.cached_tokens) == (0, 192)
    assert warm.token_ids == cold.token_ids


def test_calls_from_several_threads(plain):
    def answer(seed):
        return plain.generate(tiny.prompt(30, seed), seed=seed, **SEEDED).token_ids

    with ThreadPoolExecutor(6) as executor:
        assert list(executor.map(answer, range(12))) == list(map(answer, range(12)))


def test_a_dropped_stream_ends_its_request(plain, monkeypatch):
    step, steps = plain.internals.stepper.start, []
    monkeypatch.setattr(plain.internals.stepper, "start", lambda batch: steps.append(time.sleep(0.01)) or step(batch))
    next(plain.stream(PROMPT, ignore_eos=True))
    while plain.internals.scheduler.running:
        time.sleep(0.01)
    assert len(steps) < 100  # of the 492 that the answer would take


def test_closing_ends_requests_and_threads(tiny_folder):
    before = threading.active_count()
    engine = Engine(tiny_folder, "f32", "off")
    stream = engine.stream(PROMPT, ignore_eos=True)
    engine.close()
    with pytest.raises(GorgonError, match="closed"):
        list(stream)
    Engine(tiny_folder, "f32", "off")
    gc.collect()
    assert threading.active_count() == before


def test_every_caller_of_close_waits_for_the_step_under_way(tiny_folder):
    engine, stepping, proceed = Engine(tiny_folder, "f32", "off"), threading.Event(), threading.Event()
    engine.submit(engine.prepare(PROMPT, lambda _: stepping.set() or proceed.wait(), {}))
    stepping.wait()
    with ThreadPoolExecutor(2) as executor:
        early = wait([executor.submit(engine.close) for _ in range(2)], timeout=0.1).done
        proceed.set()
    assert not early


def test_one_text_is_not_taken_for_a_batch_of_letters(plain):
    with pytest.raises(GorgonError, match="give a list of prompts"):
        plain.generate_many("Hello")


def test_a_full_queue_refuses_and_later_accepts(tiny_folder, monkeypatch):
    with Engine(tiny_folder, "f32", "off", max_queue=2) as engine:
        step, stepping, proceed = engine.internals.stepper.start, threading.Event(), threading.Event()
        monkeypatch.setattr(
            engine.internals.stepper, "start", lambda batch: stepping.set() or (proceed.wait() and step(batch))
        )
        requests = [engine.prepare(PROMPT, lambda _: None, {"max_tokens": 1}) for _ in range(4)]
        try:
            engine.submit(requests[0])
            stepping.wait()
            engine.submit(*requests[1:3])
            with pytest.raises(QueueFull, match="2 requests are waiting"):
                engine.submit(requests[3])
            assert (engine.statistics().running, engine.statistics().waiting) == (1, 2)
        finally:
            proceed.set()
        while engine.statistics().waiting:
            time.sleep(0.01)
        assert engine.generate(PROMPT, max_tokens=1).token_ids


def test_a_failing_sink_leaves_the_other_requests_running(plain):
    plain.submit(plain.prepare(PROMPT, lambda _: 1 / 0, {"max_tokens": 50}))
    assert len(plain.generate(PROMPT, **SEEDED).token_ids) == 80


def test_choices_share_their_prompt(plain):
    outputs = plain.generate_many([tiny.prompt(140, 77)] * 3, seed=0, **SEEDED)
    assert [output.cached_tokens for output in outputs] == [0, 128, 128]
    assert len({tuple(output.token_ids) for output in outputs}) == 3


def test_the_trace_holds_each_step_and_request(tiny_folder, tmp_path):
    with Engine(tiny_folder, "f32", "off", trace=tmp_path / "trace.json") as engine:
        engine.generate(PROMPT, max_tokens=5, ignore_eos=True)
    events = json.loads((tmp_path / "trace.json").read_text())
    steps, passes = ([event for event in events if event["name"] == name] for name in ("step", "verify"))
    assert [step["args"]["rows"] for step in steps] == [20, 1, 1, 1, 1]
    assert all(step["ts"] <= one["ts"] <= step["ts"] + step["dur"] for step, one in zip(steps, passes, strict=True))
    assert [event["args"]["answer_tokens"] for event in events if event["ph"] == "b"] == [5]
    with pytest.raises(GorgonError, match="cannot write the trace"):
        Engine(tiny_folder, "f32", "off", trace=tmp_path)
