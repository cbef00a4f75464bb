"""Seeded workloads against a model of what each page holds."""

import random

import pytest

from gorgon.runtime.pages import PagePool
from gorgon.runtime.scheduler import Scheduler, Sequence

PAGE, PAGES, ROWS = 4, 24, 10


@pytest.mark.parametrize("mode", ["hybrid", "chunked"])
@pytest.mark.parametrize("seed", range(25))
def test_no_page_is_lost_or_wrongly_shared_and_nobody_starves(mode, seed):
    generator, pool = random.Random(seed), PagePool(PAGES, PAGE, idle_limit=8)
    scheduler, cells, limits, reused = Scheduler(pool, 5, ROWS, mode), {}, {}, 0
    stem = [generator.randrange(2) for _ in range(30)]
    for step in range(4000):
        if step < 300 and generator.random() < 0.2:
            sequence = Sequence([*stem[: generator.randrange(30)], generator.randrange(2)])
            limits[sequence] = len(sequence.tokens) + generator.randrange(1, 40)
            scheduler.add(sequence)
        batch = scheduler.next_batch()
        assert sum(rows for _, rows in batch) <= ROWS
        assert len({sequence.slot for sequence, _ in batch}) == len(batch)
        for sequence, rows in batch:
            start, reused = sequence.computed, reused + sequence.reused
            sampled = [generator.randrange(2) for _ in range(generator.randint(1, 3) if sequence.decoding else 1)]
            scheduler.advance(sequence, rows, sampled if rows == sequence.pending else [])
            for position in range(sequence.computed):
                cell, text = (sequence.pages[position // PAGE], position % PAGE), sequence.tokens[: position + 1]
                if position >= start:
                    cells[cell] = text
                assert cells[cell] == text
        for sequence in [s for s in limits if len(s.tokens) >= limits[s] or generator.random() < 0.002]:
            scheduler.remove(sequence)
            del limits[sequence]
    assert not limits
    assert reused
    assert sorted(pool.take() for _ in range(pool.available)) == list(range(PAGES))
