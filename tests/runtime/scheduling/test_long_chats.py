"""An agent's long chat and a side request share the prefix cache, with no `max_memory` given."""

from dataclasses import replace

import pytest

from gorgon import Engine
from gorgon.runtime.backends.cpu import device
from gorgon.runtime.scheduling.memory import Footprint, MemoryPolicy, plan_memory
from tests.support import tiny
from tests.support.families.case import SIZES, Case
from tests.support.families.cases_recurrent import BACKBONE

PAGE = 64
LONGEST = 131072
NARROW = {
    **SIZES,
    "num_hidden_layers": 2,
    "num_attention_heads": 1,
    "num_key_value_heads": 1,
    "head_dim": 16,
    "max_position_embeddings": LONGEST,
}
CASES = {
    "attention": Case("llama", {**NARROW, "num_hidden_layers": 1}),
    "window": Case("qwen3", {**NARROW, "use_sliding_window": True, "max_window_layers": 1, "sliding_window": 512}),
    "recurrent": Case("mamba", {**BACKBONE, "num_hidden_layers": 1}),
}


@pytest.fixture(params=CASES)
def engine(request, saved, monkeypatch):
    """A real model's blocks are so large that the cache's usual bytes hold only a few. So it is here."""
    monkeypatch.setattr(device, "_PREFIX_CACHE_BYTES", 0)
    with Engine(saved(CASES[request.param])[1], "f32", "off", threads=1) as engine:
        yield engine


def turn(engine, tokens):
    """Returns how much of the prompt was cached, and adds an answer and the next question to it."""
    output = engine.generate(tokens, max_tokens=70, ignore_eos=True)
    tokens += output.token_ids + tiny.prompt(100, seed=len(tokens))
    return output.cached_tokens


def test_a_long_chat_and_a_side_request_both_stay_cached(engine):
    side = tiny.prompt(3000, seed=1)
    chat = tiny.prompt(20_000, seed=2)
    assert turn(engine, side) == turn(engine, chat) == 0
    assert turn(engine, side) > 3000 - PAGE
    assert turn(engine, chat) > 20_000 - PAGE
    assert turn(engine, tiny.prompt(3000, seed=3)) == 0
    assert turn(engine, chat) > 20_170 - PAGE


def test_short_prompts_keep_no_more_than_one_of_them_cached(engine):
    for seed in range(8):
        turn(engine, tiny.prompt(1000, seed))
    allocator = engine.internals.scheduler.allocator
    assert allocator.states.cached <= 4 if allocator.states else engine.statistics().pages_cached <= 2 * 18


def test_a_small_machine_gives_the_side_request_a_quarter_at_most(engine):
    footprint = Footprint.of(engine.manifest)
    room = footprint.sequence(6000, states=3)
    plan = plan_memory(engine.manifest, None, MemoryPolicy(footprint.fixed + room, 0))
    assert plan.context >= 6000
    assert footprint.pool_bytes(plan.side_blocks) <= room // 4 and footprint.pool_bytes(plan.blocks) <= room


@pytest.mark.parametrize("engine", ["window"], indirect=True)
def test_a_context_that_is_cut_to_fit_leaves_room_to_resume_from(engine):
    manifest = engine.manifest
    footprint = Footprint.of(manifest)
    policy = MemoryPolicy(footprint.fixed + footprint.sequence(60_000), 0)
    plan = plan_memory(manifest, None, policy)
    assert (
        50_000 < plan.context < 60_000 and plan.blocks["window_pages"] >= 3 * footprint.blocks(LONGEST)["window_pages"]
    )
    whole = replace(policy, available=footprint.fixed + footprint.sequence(LONGEST))
    assert plan_memory(manifest, None, whole).context == LONGEST
