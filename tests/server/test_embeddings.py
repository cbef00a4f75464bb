"""/v1/embeddings and /v1/rerank, in a server that has a chat model too."""

import base64

import numpy as np
import openai
import pytest

from gorgon.protocol.embeddings import MAX_INPUTS
from gorgon.runtime.embedding.encoder_loop import CPU_ROWS
from tests.support.embedders import CONTEXT, QUERY, TEXTS
from tests.support.server import user, wait_until

EMBEDDINGS = "/v1/embeddings"
RERANK = "/v1/rerank"
DOCUMENTS = TEXTS[:5]


def test_each_models_task_is_known_before_its_load_and_picks_the_default(searching):
    entries = searching.http.get("/v1/models").json()["data"]
    assert {entry["id"]: entry["tasks"] for entry in entries} == {"e": ["embed"], "r": ["rerank"], "g": ["generate"]}
    bodies = {
        EMBEDDINGS: {"input": "a"},
        RERANK: {"query": "a", "documents": ["b"]},
        "/v1/chat/completions": {"messages": user(), "max_tokens": 1},
    }
    assert [searching.http.post(path, json=body).json()["model"] for path, body in bodies.items()] == ["e", "r", "g"]
    assert searching.client.models.retrieve("e").max_model_len == CONTEXT


def test_openais_client_gets_the_engines_embeddings(searching, embedder):
    def create(input, **fields):
        response = searching.client.embeddings.create(model="e", input=input, **fields)
        assert [item.index for item in response.data] == list(range(len(response.data)))
        return [item.embedding for item in response.data], response.usage

    expected = embedder.embed(TEXTS)
    ids = [embedder.tokenizer.encode(text) for text in TEXTS]
    counted = searching.metric("gorgon_prompt_tokens_total")
    vectors, usage = create(TEXTS, user="someone")
    assert np.array_equal(vectors, expected)
    assert usage.prompt_tokens == usage.total_tokens == sum(map(len, ids))
    wait_until(lambda: searching.metric("gorgon_prompt_tokens_total") >= counted + usage.prompt_tokens)
    assert np.array_equal(create(ids, encoding_format="float")[0], expected)
    assert create(TEXTS[0])[0] == create(ids[0])[0] == expected[:1].tolist()
    [encoded], _ = create(TEXTS[0], encoding_format="base64", dimensions=7)
    assert base64.b64decode(encoded) == embedder.embed(TEXTS[:1], dimensions=7).tobytes()
    options = {"prompt_name": "query", "truncate": True}
    assert np.array_equal(create("a " * 200, extra_body=options)[0], embedder.embed(["a " * 200], **options))


def test_documents_come_back_best_first(searching, reranker):
    def results(**fields):
        return searching.http.post(RERANK, json={"model": "r", "query": QUERY, **fields}).json()["results"]

    scores = reranker.rerank(QUERY, DOCUMENTS).tolist()
    ranked = [{"index": scores.index(score), "relevance_score": score} for score in sorted(scores, reverse=True)]
    assert results(documents=DOCUMENTS) == results(documents=DOCUMENTS, top_n=99) == ranked
    best = results(documents=[{"text": text} for text in DOCUMENTS], top_n=2, return_documents=True)
    assert best == [result | {"document": {"text": DOCUMENTS[result["index"]]}} for result in ranked[:2]]
    assert results(documents=[]) == []


@pytest.mark.parametrize(
    ("path", "body", "message"),
    [
        (EMBEDDINGS, {}, "input is missing"),
        (EMBEDDINGS, {"input": []}, "input is malformed or empty"),
        (EMBEDDINGS, {"input": ["a", 1]}, "input is malformed"),
        (EMBEDDINGS, {"input": [[]]}, "text 0 is empty"),
        (EMBEDDINGS, {"input": [-1]}, "a token id of text 0 is -1"),
        (EMBEDDINGS, {"input": ["a"] * (MAX_INPUTS + 1)}, "send at most 2,048"),
        (EMBEDDINGS, {"input": ["a"] * 1000, "prompt": " " * 9000}, "prompt is too long to go with 1,000 texts"),
        (RERANK, {"query": " " * 9000, "documents": ["a"] * 1000}, "query is too long"),
        (EMBEDDINGS, {"input": "a", "dimensions": 43}, "from 1 to 42"),
        (EMBEDDINGS, {"input": "a", "encoding_format": "int8"}, "encoding_format is 'int8'"),
        (EMBEDDINGS, {"input": "a", "stream": True}, "stream is not supported"),
        (EMBEDDINGS, {"input": "a", "model": "g"}, "g is a language model, which gives no embeddings"),
        (RERANK, {"query": "a", "documents": [{"image": "b"}]}, "documents[0] is malformed"),
        (RERANK, {"query": "a", "documents": ["b"], "top_n": 0}, "top_n is 0"),
        (RERANK, {"query": "a", "documents": ["b"], "model": "e"}, "choose a reranker"),
        ("/v1/chat/completions", {"messages": user(), "model": "e"}, "e is an embedding model, which writes no text"),
        ("/v1/completions", {"prompt": "a", "model": "r"}, "r is a reranker, which writes no text"),
        ("/v1/responses", {"input": "a", "model": "e"}, "writes no text"),
        ("/v1/messages", {"messages": user(), "max_tokens": 1, "model": "e"}, "writes no text"),
    ],
)
def test_a_mistake_is_named(searching, path, body, message):
    response = searching.http.post(path, json=body)
    assert response.status_code == 400
    assert message in response.json()["error"]["message"]


def test_a_long_text_is_refused_as_openai_does(searching):
    with pytest.raises(openai.BadRequestError, match="text 1 has 102 tokens") as refusal:
        searching.client.embeddings.create(model="e", input=["a", "a " * 100])
    assert refusal.value.code == "context_length_exceeded"


def test_hanging_up_cancels_the_texts_that_wait(searching):
    def hang_ups():
        return searching.metric("gorgon_requests_total", route=EMBEDDINGS, status="499")

    searching.client.embeddings.create(model="e", input="loaded")
    passes = searching.metric("gorgon_steps_total")
    with searching.open_request({"input": [[5] * CONTEXT] * MAX_INPUTS}, EMBEDDINGS):
        wait_until(lambda: searching.metric("gorgon_steps_total") > passes)
    wait_until(hang_ups)
    searching.wait_until_idle()
    assert searching.metric("gorgon_steps_total") - passes < CONTEXT * MAX_INPUTS / CPU_ROWS
