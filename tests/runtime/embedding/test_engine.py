"""`embed` and `rerank`: batches, threads, fairness, cancellation and bad input."""

import asyncio
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import numpy as np
import pytest

from gorgon import AsyncEngine
from gorgon.errors import GorgonError, PromptTooLong, QueueFull
from tests.support.embedders import BERT, CONTEXT, QUERY, TEXTS, load, pooling, with_modules, write_json
from tests.support.server import user, wait_until

MANY = [f"text {number} " + "ab" * (number % 37) for number in range(120)]


@contextmanager
def held(engine):
    """Yields the lengths of each pass's texts, and a semaphore without which no pass ends."""
    library = engine._library
    passes = []
    permits = threading.Semaphore(0)
    encode = library.encode

    def watched(batch):
        passes.append(batch.lengths)
        permits.acquire()
        return encode(batch)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(library, "encode", watched)
        try:
            yield passes, permits
        finally:
            permits.release(1000)


def test_a_result_depends_on_neither_its_batch_nor_the_threads(embedder, reranker):
    together = embedder.embed(MANY)
    with ThreadPoolExecutor(4) as pool:
        apart = list(pool.map(lambda text: embedder.embed([text])[0], MANY))
    assert np.array_equal(together, apart)
    assert np.array_equal(together[::-1], embedder.embed(reversed(MANY)))
    assert reranker.rerank(QUERY, TEXTS[:5]).tolist() == [reranker.rerank(QUERY, [text])[0] for text in TEXTS[:5]]


def test_passes_hold_many_texts_and_no_padding(embedder):
    with held(embedder) as (passes, permits):
        permits.release(1000)
        embedder.embed(MANY)
    assert [length for lengths in passes for length in lengths] == [len(embedder.tokenizer.encode(t)) for t in MANY]
    assert len(passes) < len(MANY) / 5


def test_texts_keep_their_order_across_the_tokenizers_batches(embedder):
    padded = [text + " " * 5000 for text in MANY]
    assert np.array_equal(embedder.embed(padded), embedder.embed(MANY))


def test_fewer_dimensions_are_normalised_again(embedder):
    whole = embedder.embed(TEXTS)[:, :5]
    assert np.allclose(embedder.embed(TEXTS, dimensions=5), whole / np.linalg.norm(whole, axis=1, keepdims=True))


def test_token_ids_and_empty_lists(embedder, reranker):
    ids = embedder.tokenizer.encode(TEXTS[0])
    assert np.array_equal(embedder.embed([ids, TEXTS[2], np.array(ids)]), embedder.embed([TEXTS[i] for i in (0, 2, 0)]))
    assert embedder.embed([]).shape == (0, 42)
    assert reranker.rerank(QUERY, []).shape == (0,)


def test_the_longest_text_fits_and_a_huge_one_is_cut_to_it(embedder):
    longest = "a " * (CONTEXT - 2)
    with pytest.raises(PromptTooLong, match=f"text 1 has {CONTEXT + 1} tokens and the model takes {CONTEXT}"):
        embedder.embed([longest, longest + "a"])
    assert np.array_equal(embedder.embed([longest]), embedder.embed([" " * 100_000 + "a " * 10**6], truncate=True))


def test_the_context_may_exceed_the_trained_length_and_be_cut_from_the_left(saved, tmp_path):
    folder = with_modules(saved(BERT)[1], tmp_path / "model", pooling(), transformer={"max_seq_length": 5})
    write_json(folder / "tokenizer_config.json", {"truncation_side": "left", "do_lower_case": False})
    with load(folder) as short, load(folder, context_window_size=7) as longer:
        assert np.array_equal(short.embed(["a b c d e"], truncate=True), longer.embed(["c d e"]))
        assert not np.array_equal(longer.embed(["a b c d e"]), longer.embed(["c d e"]))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda e, r, g: e.generate("Hi"), "embedder is an embedding model, which writes no text"),
        (lambda e, r, g: e.logits([1]), "writes no text"),
        (lambda e, r, g: e.features([1]), "is an encoder"),
        (lambda e, r, g: e.chat.completions.create(messages=user()), "writes no text"),
        (lambda e, r, g: r.stream(user()), "is a reranker, which writes no text"),
        (lambda e, r, g: r.embed(["a"]), "is a reranker, which gives no embeddings"),
        (lambda e, r, g: g.embed(["a"]), "is a language model, which gives no embeddings"),
        (lambda e, r, g: e.rerank("a", ["b"]), "choose a reranker"),
        (lambda e, r, g: e.embed("one text"), "texts is a str; give a list"),
        (lambda e, r, g: e.embed(["a", None]), "text 1 is a NoneType"),
        (lambda e, r, g: e.embed([np.array(1)]), "text 0 is a ndarray"),
        (lambda e, r, g: e.embed([[]]), "text 0 is empty"),
        (lambda e, r, g: e.embed([[267]]), "a token id of text 0 is 267"),
        (lambda e, r, g: e.embed([[1]], prompt_name="query"), "no prompt can go before"),
        (lambda e, r, g: e.embed(["\ud800"]), "lone surrogate"),
        (lambda e, r, g: e.embed(["a " * 10**6]), "2,000,000 characters has over"),
        (lambda e, r, g: e.embed(["a"], dimensions=43), "dimensions is 43; give an integer from 1 to 42"),
        (lambda e, r, g: e.embed(["a"], prompt_name="passage"), "give one of query, document"),
        (lambda e, r, g: e.embed(["a"], prompt_name="query", prompt="x"), "compete"),
        (lambda e, r, g: e.embed(["a"], truncate="no"), "truncate is 'no'"),
        (lambda e, r, g: e.embed(["a", "b"], token_budget=5), "over 5 tokens in all"),
        (lambda e, r, g: e.embed(["a"], max_tokens=5), "there is no option 'max_tokens'"),
        (lambda e, r, g: r.rerank("a", ["b"], dimensions=1), "there is no option 'dimensions'"),
        (lambda e, r, g: r.rerank("a", ["b", "c " * CONTEXT]), "document 1 with the query has 94 tokens"),
        (lambda e, r, g: r.rerank(["a"], ["b"]), "the query is a list"),
        (lambda e, r, g: r.rerank("a", [1]), "document 0 is a int"),
    ],
)
def test_a_mistake_is_named(call, message, embedder, reranker, plain):
    with pytest.raises(GorgonError, match=message):
        call(embedder, reranker, plain)


def test_a_short_request_joins_the_next_pass_of_a_long_one(embedder):
    with ThreadPoolExecutor(2) as pool, held(embedder) as (passes, permits):
        long = pool.submit(embedder.embed, ["a " * 50] * 100)
        wait_until(lambda: passes)
        waiting = embedder.statistics().waiting
        short = pool.submit(embedder.embed, ["a"])
        wait_until(lambda: embedder.statistics().waiting > waiting)
        permits.release(2)
        short.result(60)
        assert 3 in passes[1]
        assert not long.done()


def test_a_full_queue_refuses_and_closing_ends_the_rest(embedder_folder):
    with ThreadPoolExecutor(2) as pool, load(embedder_folder, max_queue=1) as engine, held(engine) as (passes, permits):
        running = pool.submit(engine.embed, MANY)
        wait_until(lambda: passes)
        with pytest.raises(QueueFull):
            engine.embed(["a"])
        pool.submit(engine.close)
        wait_until(lambda: engine.closed)
        permits.release()
        with pytest.raises(GorgonError, match="closed before the request finished"):
            running.result(60)
    with pytest.raises(GorgonError, match="the engine is closed"):
        engine.embed(["a"])


def test_the_async_engine_agrees_and_a_cancelled_task_takes_no_more_passes(embedder_folder, embedder):
    async def main():
        async with await AsyncEngine.open(embedder_folder, "f32", threads=1) as engine:
            with held(engine.engine) as (passes, permits):
                task = asyncio.create_task(engine.embed(MANY))
                await asyncio.to_thread(wait_until, lambda: passes)
                task.cancel()
                await asyncio.wait([task])
                permits.release(2)
                result = await engine.embed(TEXTS, prompt_name="query")
                assert len(passes) == 2
                return result

    assert np.array_equal(asyncio.run(main()), embedder.embed(["query: " + text for text in TEXTS]))
