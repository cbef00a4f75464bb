"""Two thousand requests of every kind at once."""

import json
import random
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support.server import user

CHAT, COMPLETIONS = "/v1/chat/completions", "/v1/completions"
FIELDS = """messages prompt n stop seed stream stream_options max_tokens temperature top_k logit_bias logprobs
    top_logprobs echo tools tool_choice response_format grammar json_schema medusa_choices heads_top_k acceptance
    chat_template_kwargs suffix token_sources""".split()
ODD_VALUES = [None, True, -1, 0, 2, 10**30, 0.5, "", "x", "</s>", [], [None], [[]], [{}], [[0]], {}, {"": []}]
ODD_VALUES += [{"type": []}, {"type": "json_schema", "json_schema": 1}, {"9" * 5000: 1}, {"chat_template": {}}]
ODD_VALUES += [[{"role": "tool", "content": [1]}], [{"function": {"name": "f", "parameters": {"$ref": "#"}}}]]


class Traffic:
    def __init__(self, server, plain):
        self.server, self.http = server, server.http
        self.prompts = [f"Prompt {number}. " * (1 + number) for number in range(8)]
        self.answers = [
            output.text for output in plain.generate_many(self.prompts, max_tokens=4, temperature=1, seed=0)
        ]

    def send(self, seed):
        rng = random.Random(seed)
        kinds = (self.whole, self.streamed, self.structured, self.mutated, self.garbled, self.overlong, self.cancelled)
        [kind] = rng.choices(kinds, weights=(3, 3, 1, 6, 2, 1, 3))
        kind(rng)
        return kind.__name__

    def valid(self, rng):
        index = rng.randrange(len(self.prompts))
        return {"prompt": self.prompts[index], "max_tokens": 4, "seed": index}, self.answers[index]

    def whole(self, rng):
        body, answer = self.valid(rng)
        assert self.http.post(COMPLETIONS, json=body).json()["choices"][0]["text"] == answer

    def streamed(self, rng):
        body, answer = self.valid(rng)
        *events, done, _ = self.http.post(COMPLETIONS, json=body | {"stream": True}).text.split("\n\n")
        assert "".join(json.loads(event[6:])["choices"][0]["text"] for event in events) == answer
        assert done == "data: [DONE]"

    def structured(self, rng):
        body = {"messages": user(), "n": 2, "json_schema": {"enum": [1, 22]}, "logprobs": True}
        assert {choice["message"]["content"] for choice in self.http.post(CHAT, json=body).json()["choices"]} <= {
            "1",
            "22",
        }

    def mutated(self, rng):
        path, body = rng.choice([(CHAT, {"messages": user()}), (COMPLETIONS, {"prompt": "Hi"})])
        body |= {"max_tokens": 2, rng.choice(FIELDS): rng.choice(ODD_VALUES)}
        if body["max_tokens"] in (None, -1, 10**30):
            body["logit_bias"] = {"1": 100}  # ends it at once
        response = self.http.post(path, json=body)
        assert response.status_code in (200, 400), (body, response.text)

    def garbled(self, rng):
        text = json.dumps(self.valid(rng)[0]).encode()
        assert self.http.post(COMPLETIONS, content=text[: rng.randrange(len(text) - 1)]).status_code == 400

    def overlong(self, rng):
        assert self.http.post(CHAT, json={"messages": user("x" * rng.randrange(512, 3000))}).status_code == 400

    def cancelled(self, rng):
        stream = rng.random() < 0.5
        body = {"prompt": rng.choice(self.prompts), "ignore_eos": True, "stream": stream, "n": rng.choice((1, 3))}
        with self.server.open_request(body) as connection:
            if stream and rng.random() < 0.7:
                assert connection.recv(200).startswith(b"HTTP/1.1 200")


def test_a_soak_of_mixed_requests(server, plain):
    traffic, kinds, memory = Traffic(server, plain), Counter(), []
    with ThreadPoolExecutor(12) as pool:
        for start in range(0, 2000, 500):
            kinds.update(pool.map(traffic.send, range(start, start + 500)))
            server.wait_until_idle()
            memory.append(server.metric("process_resident_memory_bytes"))
    assert len(kinds) == 7 and min(kinds.values()) > 50
    assert server.metric("gorgon_requests_total", status="500") == 0
    assert server.metric("gorgon_requests_total", status="499") > 100
    if not memory[0]:
        pytest.skip("this system reports no resident memory")
    assert memory[-1] - memory[0] < 12e6
