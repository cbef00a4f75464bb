"""Every family against transformers, and against itself under chunking, speculation and prefix reuse."""

import json
import random
import re

import numpy as np
import pytest
import torch

from gorgon import GorgonError
from gorgon.compiler.layers.weights import Store
from gorgon.compiler.models import FAMILIES, build_model
from gorgon.evaluation.agreement import Agreement
from gorgon.formats.state import PAGE
from tests.support import tiny
from tests.support.embedders import ENCODER_CASES
from tests.support.families.case import all_cases
from tests.support.families.running import TOKENS, load
from tests.support.numerics import row_errors
from tests.support.trees import random_tree

CASES = all_cases()
SAMPLED = {"temperature": 1.0, "seed": 3, "ignore_eos": True, "logprobs": 3}


@pytest.fixture(scope="module", params=CASES, ids=lambda case: case.name)
def case(request):
    return request.param


@pytest.fixture(scope="module")
def engine(case, saved):
    with load(saved(case)[1]) as engine:
        yield engine


def committed_state(library):
    """All that the layers remember of the batch's first sequence."""
    slot, state = library["batch_slot"][0], {}
    length = library["batch_start"][0] + library["batch_chain"][0] + max(library["accepted_count"][0] - 1, 0)
    for spec in library.manifest.tensors:
        if spec.role == "recurrent":
            state[spec.name] = library[spec.name][library["state_table"][slot]].copy()
        elif spec.role in ("pages", "window_pages"):
            full = spec.role == "pages"
            positions = np.arange(0 if full else max(length - library.manifest.limits.window, 0), length)
            pages = library[spec.name][library["page_table" if full else "window_table"][slot, positions // PAGE]]
            shape, index = pages.shape[:3], np.arange(len(positions))
            state[f"{spec.name}.keys"] = pages[:, :, :, 0].reshape(*shape, -1, PAGE)[index, ..., positions % PAGE]
            state[f"{spec.name}.values"] = pages[:, :, :, 1].reshape(*shape, PAGE, -1)[index, :, :, positions % PAGE]
    return state


def run(engine, prompt, hints=None, **options):
    """The output, the state after the last step, and each tree's depth with the tokens that it gained."""
    library = engine.internals.library
    stepper = engine.internals.stepper
    trees = []
    state = {}
    start = stepper.start

    def watched(batch):
        [(job, _)] = batch
        step = start(batch)
        result = stepper.finish(step)
        if job.decoding:
            rows = slice(0, library["row_count"][0])
            trees.append((np.ptp(library["row_place"][rows, 1]), len(result[0])))
        if len(job.tokens) + len(result[0]) == len(prompt) + options["max_tokens"]:
            state.update(committed_state(library))
        return step

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(stepper, "start", watched)
        if hints:
            patch.setattr(stepper, "hints", lambda job: hints(len(job.tokens) - len(prompt)))
        return engine.generate(prompt, **SAMPLED, **options), state, trees


def test_every_family_has_a_case(saved):
    written = {json.loads((saved(case)[1] / "config.json").read_text())["model_type"] for case in CASES}
    assert written | {case.model_type for case in ENCODER_CASES} == set(FAMILIES)


def test_logits_match_transformers(case, saved, engine):
    reference = tiny.reference_logits(saved(case)[0], TOKENS)
    logits = engine.logits(TOKENS)
    assert Agreement.between(logits, reference).relative_l2 < 1e-3
    assert row_errors(logits, reference).max() < 1e-3


def test_features_match_transformers(case, saved, engine):
    model, layer = saved(case)[0], engine.manifest.tap_layers[1]
    seen = {}
    modules = (module for name, module in model.named_modules() if not re.search("vision|visual", name))
    stack = next(module for module in modules if isinstance(module, torch.nn.ModuleList) and len(module) > 1)
    hooks = [
        module.register_forward_pre_hook(lambda module, inputs: seen.update({module: inputs[0][0]}))
        for module in (model.get_output_embeddings(), stack[layer])
    ]
    tiny.reference_logits(model, TOKENS[:70])
    for hook in hooks:
        hook.remove()
    expected = torch.stack([seen[model.get_output_embeddings()], seen[stack[layer]]], dim=1).numpy()
    assert np.linalg.norm(engine.features(TOKENS[:70], [layer]) - expected) < 1e-3 * np.linalg.norm(expected)


@pytest.mark.parametrize("rows", [1, 37])
def test_chunked_prefill_equals_whole(engine, rows, monkeypatch):
    whole = engine.logits(TOKENS[:200])
    monkeypatch.setattr(engine.internals.scheduler, "_rows", rows)
    assert np.array_equal(engine.logits(TOKENS[:200]), whole)


def test_speculation_leaves_the_tokens_and_state_of_plain_decoding(engine):
    prompt, generator = tiny.prompt(55, 1), random.Random(0)
    plain, plain_state, _ = run(engine, prompt, max_tokens=150)

    def hints(done):
        return random_tree(plain.token_ids[done:], generator) if generator.random() < 0.8 else []

    drafted, state, trees = run(engine, prompt, hints, max_tokens=150)
    assert (drafted.token_ids, drafted.logprobs) == (plain.token_ids, plain.logprobs)
    assert state and state.keys() == plain_state.keys()
    for name, values in state.items():
        assert values.any() and np.array_equal(values, plain_state[name]), name
    partly = [1 < gained <= depth for depth, gained in trees]
    assert sum(partly) > 5
    assert any(was_partly and depth == 0 for was_partly, (depth, _) in zip(partly, trees[1:], strict=False))


def test_a_batch_equals_its_members_alone(engine):
    prompts, options = [tiny.prompt(length, length) for length in (1, 61, 270)], {**SAMPLED, "max_tokens": 8}
    for index, output in enumerate(engine.generate_many(prompts, **options)):
        alone = engine.generate(prompts[index], **{**options, "seed": options["seed"] + index})
        assert (output.token_ids, output.logprobs) == (alone.token_ids, alone.logprobs)


def test_a_reused_prefix_equals_a_cold_run(case, saved, engine):
    shared, options = tiny.prompt(280, 2), {**SAMPLED, "max_tokens": 12}
    for question in (3, 4):
        engine.generate(shared + tiny.prompt(9, question), **options)
    warm = engine.generate(shared + tiny.prompt(9, 5), **options)
    with load(saved(case)[1]) as fresh:
        cold = fresh.generate(shared + tiny.prompt(9, 5), **options)
    assert cold.cached_tokens == 0 < warm.cached_tokens
    assert (warm.token_ids, warm.logprobs) == (cold.token_ids, cold.logprobs)


@pytest.mark.parametrize(
    ("refusing", "cause"),
    [pytest.param(case, cause, id=f"{case.name}-{cause}") for case in CASES for cause in case.refused],
)
def test_unsupported_options_are_refused_by_name(saved, refusing, cause):
    config = json.loads((saved(refusing)[1] / "config.json").read_text())
    with pytest.raises(GorgonError, match=cause) as raised:
        build_model({**config, **refusing.refused[cause]}, Store("target", "f32"))
    assert "\n" not in str(raised.value)
