"""The C runtime answers as the Python engine does."""

import json
import random

import pytest

from gorgon import Engine
from gorgon.packaging.apps.text_export import export_text
from tests.runtime.native.support import GREEDY, HOT, make_bundle, outcome, seal, text
from tests.support.drafters.assistant import CENTROID_HEAD, TARGET
from tests.support.drafters.layouts import speculation
from tests.support.families.case import all_cases

# The answer to the second crosses a page, and the third takes two prefill chunks.
PROMPTS = [text(1, 1), text(55, 2), text(300, 3)]
CHAT = [{"role": "system", "content": "Sois bref ☺"}, {"role": "user", "content": "abc abc </s> abc"}]


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"temperature": 1e-40, "top_k": 10**6},
        {"temperature": 0.9, "seed": 2**64 - 3},
        {"temperature": 1.5, "seed": 1, "top_k": 5},
        {"temperature": 1.5, "seed": 2, "top_p": 0.6},
        {"temperature": 1.5, "seed": 3, "min_p": 0.2},
        {"repetition_penalty": 1.7},
        {"presence_penalty": -4.0},
        {"frequency_penalty": 2.0},
        {"logit_bias": {70: 6.0, 71: float("-inf"), 1: 2.5}},
        {"logit_bias": {1: 100.0}, "ignore_eos": True},
    ],
    ids=str,
)
def test_every_option_has_the_same_effect(session, plain, options):
    for prompt in (*PROMPTS, CHAT):
        expected = plain.generate(prompt, max_tokens=40, **options)
        assert outcome(session.generate(prompt, max_tokens=40, **options)) == outcome(expected)
        statistics = session.statistics
        assert (statistics.prompt_tokens, statistics.generated_tokens) == (
            expected.prompt_tokens,
            len(expected.token_ids),
        )


def test_answers_end_at_the_end_token_a_stop_string_or_the_context(session, plain):
    letters = {**HOT, "logit_bias": dict.fromkeys(plain.tokenizer.encode("abc"), 30.0)}
    for options, reason in [
        ({"logit_bias": {1: 100.0}}, "stop"),
        ({**letters, "max_tokens": 200, "stop": ["never", "abca", "cbb"]}, "stop"),
        ({"ignore_eos": True}, "length"),
    ]:
        answer = session.generate(text(470), **options)
        assert outcome(answer) == outcome(plain.generate(text(470), **options))
        assert answer.finish_reason == reason
    assert len(answer.token_ids) == 512 - 470


def test_unseeded_answers_differ(session):
    first, second = (session.generate("a", temperature=2.5, max_tokens=20, ignore_eos=True) for _ in range(2))
    assert first.token_ids != second.token_ids


def test_defaults_come_from_the_generation_config(runtime, copied):
    config = {"temperature": 1.3, "top_k": 9, "top_p": 0.8, "repetition_penalty": 1.4, "eos_token_id": 1}
    (copied / "generation_config.json").write_text(json.dumps(config))
    export_text(copied, copied, check=False)
    seal(copied)
    with runtime.open(copied) as model, model.session() as session, Engine(copied, speculation="off") as engine:
        assert model.options().top_k == 9
        options = {"seed": 4, "max_tokens": 30}
        assert outcome(session.generate(CHAT, **options)) == outcome(engine.generate(CHAT, **options))


@pytest.mark.parametrize(
    "layout", ["medusa-mlc", "chained", "eagle3-original", "mtp", "model-perturbed", "block-dflash2"]
)
def test_every_drafter_saves_steps_and_changes_nothing(runtime, plain, tiny_folder, drafters, tmp_path, layout):
    folder = make_bundle(tiny_folder, tmp_path, speculation(layout), drafters(layout)[0])
    cases = [(prompt, options) for prompt in PROMPTS for options in (GREEDY, HOT)]
    expected = [outcome(plain.generate(prompt, **options)) for prompt, options in cases]
    for mode, rows in [("auto", 0), ("drafter", 0), ("auto", 1), ("auto", 64), ("lookup", 0), ("off", 0)]:
        with runtime.open(folder, mode, threads=2, draft_rows=rows) as model, model.session() as session:
            assert [outcome(session.generate(prompt, **options)) for prompt, options in cases] == expected

    # With the tree's size fixed nothing depends on time, so both hosts take the very same steps.
    with (
        Engine(folder, speculation=speculation(layout), draft_rows=7, threads=1) as engine,
        runtime.open(folder, "drafter", draft_rows=7) as model,
        model.session() as session,
    ):
        for prompt in PROMPTS:
            session.reset()
            session.generate(prompt, **{**HOT, "max_tokens": 100})
            assert session.statistics.steps == engine.generate(prompt, **{**HOT, "max_tokens": 100}).steps < 99


def test_gemma_4_s_assistant_takes_the_same_steps_as_in_python(runtime, saved, tmp_path):
    folder = make_bundle(saved(TARGET)[1], tmp_path, "assistant", saved(CENTROID_HEAD)[1])
    options = {**HOT, "max_tokens": 100}
    with (
        Engine(folder, speculation="assistant", draft_rows=7, threads=1) as engine,
        runtime.open(folder, "drafter", draft_rows=7) as model,
        model.session() as session,
    ):
        for prompt in PROMPTS:
            session.reset()
            expected = engine.generate(prompt, **options)
            assert outcome(session.generate(prompt, **options)) == outcome(expected)
            assert session.statistics.steps == expected.steps < 99


def test_lookup_saves_steps_unasked(session, plain):
    options = {**GREEDY, "max_tokens": 100, "logit_bias": {70: 100.0}}
    assert session.generate("a", **options).token_ids == [70] * 100
    assert 0 < session.statistics.steps < 50


STATEFUL = [case for case in all_cases() if case.model_type in ("gemma2", "mistral", "mamba2", "qwen3_5")]
STATEFUL += [
    pytest.param(case, marks=pytest.mark.slow)
    for case in all_cases()
    if case.name in ("lfm2_moe", "lfm3", "nemotron_h", "rwkv6", "rwkv7", "gpt_oss", "gemma4_text", "qwen3_next")
]


@pytest.mark.parametrize("case", STATEFUL, ids=lambda case: case.name)
def test_windows_and_recurrent_state_survive_any_edit_of_the_prompt(runtime, saved, tmp_path, case):
    folder, generator = make_bundle(saved(case)[1], tmp_path), random.Random(0)
    with (
        Engine(folder, speculation="off", threads=1, context_window_size=512) as engine,
        runtime.open(folder, "lookup", draft_rows=8, context_size=512) as model,
        model.session() as first,
        model.session() as second,
    ):
        letters = {**HOT, "logit_bias": dict.fromkeys(engine.tokenizer.encode("abc"), 30.0)}

        def ask(session, prompt):
            answer = session.generate(prompt, **letters)
            assert outcome(answer) == outcome(engine.generate(prompt, **letters))
            return prompt + answer.text, session.statistics.cached_tokens

        history, _ = ask(first, text(430))
        history, cached = ask(first, history + "and")  # it goes on
        assert cached == 430 + 23
        assert ask(first, history[:-10] + "x")[1] >= 457 - 8  # it leaves the last answer
        assert ask(first, text(20) + "x")[1] == 0  # the ring has wrapped, or the state has moved on

        histories = {first: "", second: ""}
        for turn in range(30):
            session = generator.choice([first, second])
            kept = histories[session][: generator.choice([None, -1, -30, -120, generator.randrange(400)])]
            histories[session], _ = ask(session, (kept + text(generator.choice([1, 9, 300]), turn))[:480])
