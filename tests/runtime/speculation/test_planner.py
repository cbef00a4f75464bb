"""The planner's decisions, on stated costs."""

from dataclasses import replace

import numpy as np
import pytest

from gorgon.runtime.speculation.costs import Costs
from gorgon.runtime.speculation.planner import Planner

COSTS = Costs(rows=[1, 4, 16], steps=[1.0, 1.06, 1.66], attention=1e-4, level=0.04)


def drafting_share(planner, gain, steps):
    drafted = 0
    for _ in range(steps):
        if ran := planner.worth_expanding(0, 1.0):
            planner.record_level(0, 1.0, gain)
        planner.record_step(1, ran, 1)
        drafted += ran
    return drafted / steps


def test_drafting_stops_when_useless_and_resumes_when_it_pays():
    planner = Planner(COSTS, 64, 8)
    assert drafting_share(planner, 0.6, 100) == 1
    drafting_share(planner, 0.0, 100)
    assert 0 < drafting_share(planner, 0.0, 1000) < 0.03
    drafting_share(planner, 0.6, 70)
    assert drafting_share(planner, 0.6, 100) == 1


def test_drafting_resumes_as_soon_as_a_run_of_lookup_hits_ends():
    planner = Planner(COSTS, 64, 8)
    for _ in range(100):
        planner.record_level(0, 1.0, 0.0)
        planner.record_step(8, 0, 8)
    assert not planner.worth_expanding(0, 1.0)
    planner.record_step(8, 0, 1)
    assert planner.worth_expanding(0, 1.0)


def test_a_draft_model_does_not_read_a_long_prompt_for_a_small_gain():
    planner = Planner(replace(COSTS, level=0.4), 64, 8)
    assert planner.worth_expanding(0, 1.0, backlog=30)
    assert not any(planner.worth_expanding(0, 1.0, backlog=1000) for _ in range(500))


def test_unlikely_nodes_are_not_expanded():
    planner = Planner(COSTS, 64, 8)
    assert planner.worth_expanding(1, 0.5)
    assert not planner.worth_expanding(1, 0.02)


def test_rows_get_dearer_with_context_and_with_the_rate_achieved():
    planner = Planner(COSTS, 64, 8)
    prices, floor = planner.prices(1, 1, 0)
    assert prices[[1, 10, 26]] == pytest.approx([1.0, 1.36, 2.16])
    assert planner.prices(1, 1, 4000)[1] > 2 * floor
    planner.prices(1, 1, 0)
    for _ in range(200):
        planner.record_step(4, 0, 3)
    assert planner.prices(1, 1, 0)[1] > 2 * floor


def test_cheap_rows_lower_the_price_of_nodes_and_widen_the_search():
    gpu = Costs([1, 8, 16, 32, 64, 256], [1.0, 1.03, 1.1, 1.2, 1.3, 2.2], attention=0.0, level=0.04)
    on_gpu, on_cpu = Planner(gpu, 2048, 8), Planner(COSTS, 256, 8)
    assert (on_gpu.cheap_rows, on_cpu.cheap_rows) == (32, 0)
    chances = 0.5 / np.arange(1, 64)

    def best_rows(planner):
        return 2 + np.argmax(chances.cumsum() - planner.prices(1, 1, 0)[0][2:65])

    assert best_rows(on_gpu) > 4 * best_rows(on_cpu)
