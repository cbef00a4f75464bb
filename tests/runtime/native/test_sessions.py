"""State between turns, cancellation, threads and memory."""

import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from gorgon.formats.manifest import Manifest
from gorgon.runtime.scheduling.memory import Footprint
from tests.runtime.native.binding import NativeError
from tests.runtime.native.support import GREEDY, HOT, outcome, text

LONG = {**GREEDY, "max_tokens": 400}


def test_a_chat_computes_only_what_is_new(session, plain):
    options = {**HOT, "logit_bias": dict.fromkeys(plain.tokenizer.encode("abc"), 30.0)}
    messages, seen = [], 0
    for turn in range(4):
        messages.append({"role": "user", "content": text(40, turn)})
        answer = session.generate(messages, **options)
        assert outcome(answer) == outcome(plain.generate(messages, **options))
        assert session.statistics.cached_tokens == seen
        seen = session.statistics.prompt_tokens + len(answer.token_ids) - 1
        messages.append({"role": "assistant", "content": answer.text})


def test_an_edited_prompt_keeps_its_start_until_a_reset(session, plain):
    session.generate(text(200), **HOT)
    edited = text(200)[:77] + "?!"
    for cached in (77, 78, 0):
        if not cached:
            session.reset()
        assert outcome(session.generate(edited, **HOT)) == outcome(plain.generate(edited, **HOT))
        assert session.statistics.cached_tokens == cached


@pytest.mark.parametrize("means", ["callback", "cancel", "thread"])
def test_cancelling_ends_the_call_and_leaves_the_session_usable(session, plain, means):
    steps = []

    def watch(answer):
        steps.append(len(answer.token_ids))
        if len(steps) < 3:
            return True
        if means == "cancel":
            session.cancel()
        if means == "thread":
            with ThreadPoolExecutor() as pool:
                pool.submit(session.cancel).result()
        return means != "callback"

    answer, expected = session.generate(text(9), watch, **LONG), plain.generate(text(9), **LONG)
    assert (answer.cancelled, answer.finish_reason, len(steps)) == (True, None, 3)
    assert answer.token_ids == expected.token_ids[: session.statistics.generated_tokens]
    session.cancel()  # with no call running, this does nothing
    assert outcome(session.generate(text(9), **LONG)) == outcome(expected)


def test_a_busy_session_refuses_and_another_serves(model, session, plain):
    seen = []

    def watch(answer):
        for call in (session.reset, lambda: session.generate("a"), lambda: session.request("{}")):
            try:
                call()
            except NativeError as error:
                seen.append(str(error).split(":")[0])
        with model.session() as other:
            seen.append(outcome(other.generate("b", **HOT)))
        seen.append(session.statistics.generated_tokens)

    assert session.generate("a", watch, max_tokens=1).finish_reason == "length"
    assert seen == ["BUSY", "BUSY", "BUSY", outcome(plain.generate("b", **HOT)), 1]


def test_threads_share_a_model(runtime, drafting_bundle, plain):
    barrier = threading.Barrier(4)

    def ask(seed):
        with model.session() as session:
            barrier.wait()
            return outcome(session.generate(text(100 * seed + 1, seed), **{**HOT, "seed": seed, "max_tokens": 90}))

    with runtime.open(drafting_bundle, "drafter", threads=2) as model, ThreadPoolExecutor(4) as pool:
        answers = list(pool.map(ask, range(4)))
    for seed, answer in enumerate(answers):
        assert answer == outcome(plain.generate(text(100 * seed + 1, seed), **{**HOT, "seed": seed, "max_tokens": 90}))


def test_a_session_outlives_its_models_handle(runtime, bundle, plain):
    model = runtime.open(bundle)
    with model.session() as session:
        model.close()
        assert outcome(session.generate("a", **HOT)) == outcome(plain.generate("a", **HOT))


def test_sessions_are_limited_and_their_places_reused(model):
    sessions = [model.session() for _ in range(model.info.max_sessions)]
    with pytest.raises(NativeError, match="RESOURCES: the model has room for 64 sessions"):
        model.session()
    sessions[5].generate(text(99), max_tokens=1)
    sessions.pop(5).close()
    sessions.append(model.session())
    sessions[-1].generate(text(99), max_tokens=1)
    assert sessions[-1].statistics.cached_tokens == 0
    for session in sessions:
        session.close()


def budget(bundle, tokens):
    footprint = Footprint.of(Manifest.read(bundle))
    return footprint.weights + footprint.workspace + footprint.sequence(tokens)


def test_the_context_is_fitted_to_the_memory(runtime, bundle):
    with runtime.open(bundle, max_memory=budget(bundle, 192)) as model, model.session() as session:
        assert model.info.context_size == 192
        assert len(session.generate(text(100), ignore_eos=True).token_ids) == 92
        with pytest.raises(NativeError, match="CONTEXT: the prompt has 192 tokens and the context holds 192"):
            session.generate(text(192))
        assert session.statistics.prompt_tokens == 192
    with pytest.raises(NativeError, match=r"RESOURCES: the model needs \d+ MB \(weights \d+ \+ workspace"):
        runtime.open(bundle, max_memory=budget(bundle, 192), context_size=193)


def test_idle_sessions_give_up_memory_and_running_ones_keep_it(runtime, bundle, plain):
    with runtime.open(bundle, max_memory=budget(bundle, 320)) as model, model.session() as one, model.session() as two:
        for session, seed in [(one, 1), (two, 2), (one, 1)]:
            assert outcome(session.generate(text(200, seed), **HOT)) == outcome(plain.generate(text(200, seed), **HOT))
            assert session.statistics.cached_tokens == 0
        refusals = []

        def watch(answer):
            try:
                two.generate(text(200, 2), **HOT)
            except NativeError as error:
                refusals.append(str(error))

        assert outcome(one.generate(text(250, 3), watch, **HOT)) == outcome(plain.generate(text(250, 3), **HOT))
        assert refusals
        assert all(refusal.startswith("RESOURCES: the answers in progress") for refusal in refusals)
        assert outcome(two.generate(text(200, 2), **HOT)) == outcome(plain.generate(text(200, 2), **HOT))
