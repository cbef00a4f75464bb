"""Seeded workloads against a model of what each page and each recurrent state holds."""

import random

import pytest

from gorgon.runtime.scheduling.allocator import Allocator
from gorgon.runtime.scheduling.block_pool import BlockPool
from gorgon.runtime.scheduling.scheduler import Scheduler
from gorgon.runtime.scheduling.sequence import Sequence

PAGE, ROWS, SLOTS, WINDOW = 4, 10, 5, 7
KINDS = ["attention", "window", "recurrent", "window and recurrent"]


class Host:
    """Runs steps on memory that holds, in place of numbers, the text that each cell or state was computed from."""

    def __init__(self, kind, mode="hybrid", pages=24, windows=12, states=6, most_rows=ROWS):
        self.allocator = Allocator(
            PAGE,
            BlockPool(pages, pages // 3),
            BlockPool(windows, windows // 2) if "window" in kind else None,
            WINDOW,
            BlockPool(states, states) if "recurrent" in kind else None,
        )
        self.scheduler = Scheduler(self.allocator, SLOTS, most_rows, mode, chunk_rows=ROWS)
        self.most_rows = most_rows
        self.cells, self.window_cells, self.states, self.rows = {}, {}, {}, 0

    def step(self, generator):
        batch = self.scheduler.next_batch()
        assert sum(rows for _, rows in batch) <= self.most_rows
        assert len({sequence.slot for sequence, _ in batch}) == len(batch)
        for source, target in self.allocator.copies:
            self.states[target] = self.states[source]
        self.allocator.copies.clear()
        steps = [(sequence, rows, self._run(sequence, rows, generator)) for sequence, rows in batch]
        for step in steps:
            self.scheduler.advance(*step)
        return [sequence for sequence, _ in batch]

    def content(self, sequence):
        return sequence.tokens

    def _run(self, sequence, rows, generator):
        assert rows > 0
        self.rows += rows
        count = int(rows == sequence.pending)
        if sequence.decoding:
            count = min(generator.randint(1, 3), (sequence.horizon or 10**9) - len(sequence.tokens))
            assert count > 0
        sampled = [generator.randrange(2) for _ in range(count)]
        tokens = self.content(sequence) + sampled
        start, end = sequence.computed, sequence.computed + rows + max(count - 1, 0)
        tables = [(self.cells, dict(enumerate(sequence.pages)), 0)]
        if self.allocator.window_pages:
            assert len(sequence.window_pages) <= -(-(WINDOW + self.most_rows) // PAGE) + 2
            pages = dict(enumerate(sequence.window_pages, sequence.window_start))
            tables.append((self.window_cells, pages, max(start - WINDOW + 1, 0)))
        for cells, pages, first in tables:
            for position in range(first, end + PAGE - 2 if sequence.decoding else end):
                cell, text = (pages[position // PAGE], position % PAGE), tokens[: position + 1]
                if position >= start:
                    cells[cell] = text if position < end else "a rejected draft"
                assert position >= end or cells[cell] == text
        if self.allocator.states:
            assert start == 0 or self.states[sequence.state] == tokens[:start]
            self.states[sequence.state] = tokens[:end]
        return sampled

    def answer(self, *prompts, length=1):
        sequences, generator = [Sequence(list(prompt)) for prompt in prompts], random.Random(0)
        for sequence in sequences:
            self.scheduler.add(sequence)
        while self.scheduler.running or self.scheduler.waiting:
            for sequence in self.step(generator):
                if len(sequence.tokens) >= len(prompts[sequences.index(sequence)]) + length:
                    self.scheduler.remove(sequence)
        return sequences


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("mode", ["hybrid", "chunked"])
def test_no_page_is_lost_or_wrongly_shared_and_nobody_starves(kind, mode):
    for seed in range(12):
        generator, host, limits, reused = random.Random(seed), Host(kind, mode, states=2 + seed), {}, 0
        stem = [generator.randrange(2) for _ in range(30)]
        for step in range(4000):
            if step < 300 and generator.random() < 0.2:
                sequence = Sequence([*stem[: generator.randrange(30)], generator.randrange(2)])
                limits[sequence] = len(sequence.tokens) + generator.randrange(1, 40)
                host.scheduler.add(sequence)
            reused += sum(sequence.reused for sequence in host.step(generator))
            for sequence in [s for s in limits if len(s.tokens) >= limits[s] or generator.random() < 0.002]:
                host.scheduler.remove(sequence)
                del limits[sequence]
        assert not limits
        assert reused or seed < 4
        for pool in filter(None, (host.allocator.pages, host.allocator.window_pages, host.allocator.states)):
            assert sorted(pool.allocate() for _ in range(pool.available)) == list(range(pool.size))


@pytest.mark.parametrize("kind", KINDS)
def test_the_next_turn_reads_less_than_a_page_again(kind):
    host = Host(kind, pages=90)
    [first] = host.answer(range(41), length=30)
    [second] = host.answer([*first.tokens, 7, 7, 7])
    assert second.reused == first.computed // PAGE * PAGE


@pytest.mark.parametrize("kind", KINDS)
def test_questions_share_their_system_prompt(kind):
    host, system = Host(kind, pages=90, windows=40), list(range(40))
    reused = [host.answer(system + [question] * 11)[0].reused for question in range(100, 103)]
    assert reused[0] == 0 < reused[1] <= reused[2] == len(system)


@pytest.mark.parametrize("kind", KINDS)
def test_choices_that_arrive_together_read_their_prompt_once(kind):
    host = Host(kind, pages=90, windows=40, states=12)
    host.answer(*[range(42)] * 4)
    assert host.rows == 42 + 3 * 2


def test_the_least_recently_used_block_goes_first():
    pool = BlockPool(3, 3)
    for key in (b"a", b"b", b"c"):
        block = pool.allocate()
        pool.cache(block, key)
        pool.release([block])
    pool.release([pool.share(b"a")])
    pool.allocate()
    assert [key in pool for key in (b"a", b"b", b"c")] == [True, False, True]


def test_rows_that_need_logits_have_a_limit_of_their_own():
    scheduler = Scheduler(Allocator(PAGE, BlockPool(200, 4)), 8, 100, outputs=12)
    decoding, prompt = Sequence([1]), Sequence([2] * 40)
    scheduler.add(decoding)
    scheduler.next_batch()
    scheduler.advance(decoding, 1, [1])
    for sequence in (prompt, *(Sequence([3] * 20, shares_prefix=False, chunk_limit=7) for _ in range(3))):
        scheduler.add(sequence)
    assert [rows for _, rows in scheduler.next_batch()] == [1, 40, 7, 3]
