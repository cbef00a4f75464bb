"""How the scheduler shares rows, slots and pages, on the model of memory that checks every page and state."""

import random

import pytest

from gorgon.runtime.scheduling.allocator import Allocator
from gorgon.runtime.scheduling.block_pool import BlockPool
from gorgon.runtime.scheduling.scheduler import PATIENCE, Scheduler
from gorgon.runtime.scheduling.sequence import Sequence
from tests.runtime.scheduling.test_scheduler import KINDS, PAGE, ROWS, SLOTS, Host

ENDLESS = 10**6
every_model = pytest.mark.parametrize("kind", KINDS)
both_modes = pytest.mark.parametrize("mode", ["hybrid", "chunked"])


class Traffic(Host):
    def __init__(self, *arguments, seed=0, **sizes):
        super().__init__(*arguments, **sizes)
        self.random = random.Random(seed)
        self.limits = {}  # of the sequences that have not ended

    def text(self, length):
        return [self.random.randrange(1000) for _ in range(length)]

    def ask(self, prompts, answer=1, **fields):
        sequences = [Sequence(list(prompt), **fields) for prompt in prompts]
        self.limits |= {sequence: len(sequence.tokens) + answer for sequence in sequences}
        return self.scheduler.add(*sequences), sequences

    def run(self, steps=1):
        for _ in range(steps):
            had_work = self.scheduler.has_work
            batch = self.step(self.random)
            assert bool(batch) == had_work  # or the loop would spin
            for sequence in batch:
                if len(sequence.tokens) >= self.limits[sequence]:
                    self.scheduler.remove(sequence)
                    del self.limits[sequence]

    def steps_of_short_request(self):
        _, [short] = self.ask([self.text(3)])
        steps = 0
        while short in self.limits:
            self.run()
            steps += 1
        return steps


# The prompts, the length of their answers, and the sizes of the pools.
HEAVY = {
    "a long prompt": ([range(300)], 1, {"pages": 200}),
    "a prompt that fills the pages": ([range(300)], 1, {"pages": 76}),
    "more choices than slots": ([range(9)] * 8, 100, {"pages": 400, "windows": 40, "states": 30}),
    "choices that fill the pages and states": ([range(9)] * 8, 60, {"pages": 20, "states": 2}),
    "many one-token choices": ([[1]] * 200, 1, {"states": 2}),
    "many long prompts": ([range(start, start + 40) for start in range(8)], 5, {"pages": 30}),
}


@every_model
@both_modes
@pytest.mark.parametrize("name", HEAVY)
def test_a_short_request_starts_within_two_steps_whenever_it_comes(kind, mode, name):
    """The step under way at its arrival makes three."""
    prompts, answer, sizes = HEAVY[name]
    for delay in range(0, 30, 3):
        traffic = Traffic(kind, mode, **sizes)
        traffic.ask(prompts, answer)
        traffic.run(delay)
        assert traffic.steps_of_short_request() <= 2


@every_model
@both_modes
@pytest.mark.parametrize("shares_prefix", [True, False])
def test_a_flood_of_short_requests_starves_nobody(kind, mode, shares_prefix):
    for seed in range(2):
        generator = random.Random(seed)
        sizes = {"pages": generator.randrange(22, 60), "windows": generator.randrange(7, 30), "states": 1 + 2 * seed}
        traffic = Traffic(kind, mode, seed=seed, **sizes)
        heavy = []
        for _ in range(3):
            prompts = [traffic.text(generator.randrange(20, 70))] * generator.choice([1, 1, 7])
            heavy += traffic.ask(prompts, generator.randrange(1, 10), shares_prefix=shares_prefix)[1]
        for _ in range(100 * PATIENCE):
            while len(traffic.scheduler.waiting - set(heavy)) < 2 * SLOTS:
                traffic.ask([traffic.text(generator.randrange(1, ROWS))], generator.choice([1, 1, 1, 6]))
            traffic.run()
            if traffic.limits.keys().isdisjoint(heavy):
                break
        assert traffic.limits.keys().isdisjoint(heavy)


@every_model
@both_modes
def test_requests_that_pause_at_random_all_end_and_lose_no_block(kind, mode):
    for seed in range(6):
        traffic = Traffic(kind, mode, seed=seed, states=1 + seed)
        generator = traffic.random
        stem = traffic.text(30)
        groups = []
        for _ in range(200):
            if generator.random() < 0.1:
                prompts = [stem[: generator.randrange(1, 30)]] * generator.randrange(1, 8)
                groups.append(traffic.ask(prompts, generator.randrange(1, 20))[0])
            for group in groups:
                group.paused ^= generator.random() < 0.1
            traffic.run()
        for group in groups:
            group.paused = False
        traffic.run(3000)
        assert not traffic.limits
        assert not any(pool.used for pool in vars(traffic.allocator).values() if isinstance(pool, BlockPool))


@every_model
def test_a_paused_request_keeps_its_place_only_until_another_needs_it(kind):
    traffic = Traffic(kind, pages=30, windows=30, states=SLOTS)
    group, choices = traffic.ask([range(5)] * SLOTS, ENDLESS)
    traffic.run(4)
    group.paused = True
    lengths = [len(choice.tokens) for choice in choices]
    traffic.run(3)
    assert len(group.running) == SLOTS
    _, [other] = traffic.ask([traffic.text(110)])
    traffic.run(20)
    assert other not in traffic.limits
    assert [len(choice.tokens) for choice in choices] == lengths


def test_two_requests_share_the_slots_evenly_and_then_keep_them():
    traffic = Traffic("attention", pages=400)
    first, _ = traffic.ask([[1]] * 8, ENDLESS)
    traffic.run(3)
    assert len(first.running) == SLOTS
    second, _ = traffic.ask([[2]] * 8, ENDLESS)
    traffic.run(3)
    assert (len(first.running), len(second.running)) == (3, 2)
    running = list(traffic.scheduler.running)
    traffic.run(PATIENCE + 5)
    assert traffic.scheduler.running == running


@every_model
def test_the_choices_of_one_request_read_their_prompt_once(kind):
    traffic = Traffic(kind, pages=90, windows=40, states=12)
    traffic.ask([range(42)] * 8)
    traffic.run(20)
    assert not traffic.limits
    assert traffic.rows == 42 + 7 * 2


def test_a_quarter_of_the_rows_goes_to_the_oldest_prompt_and_the_rest_to_the_shortest():
    scheduler = Scheduler(Allocator(PAGE, BlockPool(900, 4)), 8, 100)
    for length in (900, 500, 60, 30):
        scheduler.add(Sequence([length] * length))
    assert [(len(sequence.tokens), rows) for sequence, rows in scheduler.next_batch()] == [
        (900, 25),
        (30, 30),
        (60, 45),
    ]


def test_a_chat_whose_history_is_cached_counts_as_short():
    traffic = Traffic("attention", pages=600)
    history = traffic.text(400)
    traffic.ask([history])
    traffic.run(40)
    traffic.ask([traffic.text(200)])
    _, [turn] = traffic.ask([[*history, 1, 2]])
    traffic.run()
    assert turn not in traffic.limits
