"""The store's bounds, against the memory that Python really holds."""

import gc
import random
import tracemalloc

import pytest

from gorgon.protocol.responses.store import NotStored, ResponseStore, StoredResponse, Turn


def add(store, name, size=100, previous=None):
    before = store.get(previous).turn if previous else None
    return store.add(name, StoredResponse(b"{}", Turn(before, {f"in-{name}": bytes(size)}, {f"out-{name}": b"{}"})))


def stored(store, names):
    return [name for name in names if store.item(f"out-{name}")]


@pytest.fixture
def held_bytes():
    def measure():
        gc.collect()  # which also empties Python's lists of freed objects
        return tracemalloc.get_traced_memory()[0]

    tracemalloc.start()
    yield measure
    tracemalloc.stop()


def test_the_least_recently_used_response_goes_first():
    store = ResponseStore(max_responses=3)
    for name in "abc":
        add(store, name)
    store.get("a")
    store.item("in-b")
    add(store, "d")
    assert stored(store, "abcd") == ["a", "b", "d"]
    with pytest.raises(NotStored, match="evicted"):
        store.get("c")


def test_a_chain_takes_linear_memory_and_outlives_its_first_responses(held_bytes):
    turns = 5000
    store = ResponseStore(max_responses=10)
    add(store, "0", 1000)
    for number in range(1, turns):
        add(store, str(number), 1000, previous=str(number - 1))
    assert len(store.get(str(turns - 1)).turn.conversation()) == 2 * turns
    assert held_bytes() <= store.size < 3000 * turns
    for number in range(turns - 10, turns):
        store.delete(str(number))
    assert store.size == 0 and held_bytes() < 200 * turns


@pytest.mark.parametrize("largest", [1, 50_000])
def test_branching_chains_stay_within_the_bytes(held_bytes, largest):
    limit = 1 << 20
    store = ResponseStore(max_bytes=limit)
    chance = random.Random(0)
    for number in range(3000):
        recent = stored(store, [str(number - chance.randint(1, 20))])
        add(store, str(number), chance.randint(0, largest), recent[0] if recent and number % 9 else None)
        if recent and number % 7 == 0:
            store.delete(recent[0])
        assert store.size <= limit
    with_store = held_bytes()
    del store  # the difference leaves out what other threads of the test run have allocated
    assert limit / 4 < with_store - held_bytes() <= limit


def test_a_conversation_that_is_too_large_evicts_nothing():
    store = ResponseStore(max_bytes=20_000)
    assert add(store, "a") and add(store, "b", 10_000)
    assert not add(store, "c", 10_000, previous="b")
    assert stored(store, "abc") == ["a", "b"]
