"""Thousands of requests of every kind at once, in all three protocols."""

import json
import random
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

import httpx
import pytest
from prometheus_client.parser import text_string_to_metric_families

from gorgon import Engine
from tests.support.server import user, wait_until

CHAT = "/v1/chat/completions"
COMPLETIONS = "/v1/completions"
CONTEXT = 512
CLIENTS = 12
PROMPTS = [f"Prompt {number}. " * (1 + number) for number in range(8)]
FIELDS = """messages prompt n stop seed stream stream_options max_tokens temperature top_k logit_bias logprobs
    top_logprobs echo tools tool_choice response_format grammar json_schema medusa_choices heads_top_k acceptance
    chat_template_kwargs suffix token_sources model input instructions previous_response_id include text reasoning
    truncation metadata max_output_tokens system thinking stop_sequences output_config""".split()
ODD_VALUES = [None, True, -1, 0, 2, 10**30, 0.5, "", "x", "</s>", [], [None], [[]], [{}], [[0]], {}, {"": []}]
ODD_VALUES += [{"type": []}, {"type": "json_schema", "json_schema": 1}, {"9" * 5000: 1}, {"chat_template": {}}]
ODD_VALUES += [[{"role": "tool", "content": [1]}], [{"function": {"name": "f", "parameters": {"$ref": "#"}}}]]
ODD_VALUES += [[{"type": "function_call_output"}], [{"role": "user", "content": [{"type": "tool_result"}]}]]
NUMBERS = {"enum": [1, 22]}


@dataclass(frozen=True)
class Api:
    path: str
    prompt_field: str
    limit_field: str
    text: object  # of a whole response
    piece: object  # of a stream's event
    last_event: str
    structured: dict

    def body(self, model, prompt, limit=4):
        asked = prompt if self.prompt_field != "messages" else user(prompt)
        body = {"model": model, self.prompt_field: asked, self.limit_field: limit, "temperature": 0}
        return body | ({"store": False} if self.prompt_field == "input" else {})  # a stored response is no leak


APIS = [
    Api(
        COMPLETIONS,
        "prompt",
        "max_tokens",
        lambda body: body["choices"][0]["text"],
        lambda event: event["choices"][0]["text"],
        "data: [DONE]",
        {"n": 2, "json_schema": NUMBERS, "logprobs": 1},
    ),
    Api(
        CHAT,
        "messages",
        "max_tokens",
        lambda body: body["choices"][0]["message"]["content"],
        lambda event: event["choices"][0]["delta"].get("content"),
        "data: [DONE]",
        {"n": 2, "json_schema": NUMBERS, "logprobs": True},
    ),
    Api(
        "/v1/responses",
        "input",
        "max_output_tokens",
        lambda body: "".join(part["text"] for item in body["output"] for part in item["content"]),
        lambda event: event["type"] == "response.output_text.delta" and event["delta"],
        "event: response.",
        {"text": {"format": {"type": "json_schema", "schema": NUMBERS}}},
    ),
    Api(
        "/v1/messages",
        "messages",
        "max_tokens",
        lambda body: "".join(block["text"] for block in body["content"]),
        lambda event: event["type"] == "content_block_delta" and event["delta"]["text"],
        "event: message_stop",
        {"output_config": {"format": {"type": "json_schema", "schema": NUMBERS}}},
    ),
]


class Traffic:
    def __init__(self, server, engines):
        """`engines` give each model's right answers, by its name."""
        self.server = server
        self.names = list(engines)
        self.answers = {
            (name, is_chat, prompt): engine.generate(user(prompt) if is_chat else prompt, max_tokens=4).text
            for name, engine in engines.items()
            for is_chat in (False, True)
            for prompt in PROMPTS
        }
        self.sent = Counter()

    def round(self, seeds):
        """Sends a request for each seed, and waits until the server is at rest."""
        with httpx.Client(base_url=self.server.url, timeout=300, trust_env=False) as self.http:
            with ThreadPoolExecutor(CLIENTS) as pool:
                self.sent.update(pool.map(self.send, seeds))
            self.server.wait_until_idle()
            self.whole(random.Random(0), APIS[0], self.names[0])  # so that each round leaves the same model loaded
        self.server.wait_until_idle()

    def send(self, seed):
        rng = random.Random(seed)
        weights = {self.whole: 3, self.streamed: 3, self.structured: 1, self.counted: 1, self.mutated: 6}
        weights |= {self.garbled: 2, self.overlong: 1, self.misnamed: 1, self.cancelled: 3}
        [kind] = rng.choices(list(weights), list(weights.values()))
        api = rng.choice(APIS)
        kind(rng, api, rng.choice(self.names))
        return kind.__name__, api.path

    def valid(self, rng, api, model):
        prompt = rng.choice(PROMPTS)
        return api.body(model, prompt), self.answers[model, api.path != COMPLETIONS, prompt]

    def whole(self, rng, api, model):
        body, answer = self.valid(rng, api, model)
        assert api.text(self.http.post(api.path, json=body).raise_for_status().json()) == answer

    def streamed(self, rng, api, model):
        body, answer = self.valid(rng, api, model)
        *events, last, _ = self.http.post(api.path, json=body | {"stream": True}).text.split("\n\n")
        assert "".join(api.piece(json.loads(event.partition("data: ")[2])) or "" for event in events) == answer
        assert last.startswith(api.last_event) and not last.startswith("event: response.failed")

    def structured(self, rng, api, model):
        body = api.body(model, "Hi", limit=20) | api.structured
        assert api.text(self.http.post(api.path, json=body).raise_for_status().json()).strip() in ("1", "22")

    def counted(self, rng, api, model):
        chat = {"model": model, "messages": user()}
        bodies = {"/v1/messages/count_tokens": chat, "/v1/responses/input_tokens": {"model": model, "input": "Hi"}}
        path, body = rng.choice(list(bodies.items()))
        assert self.http.post(path, json=body).json()["input_tokens"] == len("<user: Hi><assistant: ")

    def mutated(self, rng, api, model):
        body = api.body(model, "Hi", limit=2) | {rng.choice(FIELDS): rng.choice(ODD_VALUES)}
        response = self.http.post(api.path, json=body)
        assert response.status_code in (200, 400, 404), (body, response.text)

    def garbled(self, rng, api, model):
        text = json.dumps(self.valid(rng, api, model)[0]).encode()
        assert self.http.post(api.path, content=text[: rng.randrange(len(text) - 1)]).status_code == 400

    def overlong(self, rng, api, model):
        assert self.http.post(api.path, json=api.body(model, "x" * rng.randrange(CONTEXT, 3000))).status_code == 400

    def misnamed(self, rng, api, model):
        response = self.http.post(api.path, json=api.body("gpt-4o", "Hi"))
        if len(self.names) == 1:
            assert response.status_code == 200
            return
        error = response.json()["error"]
        assert response.status_code == 404 and all(name in error["message"] for name in self.names)
        assert error["type"] == "not_found_error" if api.path == "/v1/messages" else error["code"] == "model_not_found"

    def cancelled(self, rng, api, model):
        stream = rng.random() < 0.5
        body = api.body(model, rng.choice(PROMPTS), limit=CONTEXT // 2) | {"stream": stream}
        if api.path in (CHAT, COMPLETIONS):
            body |= {"ignore_eos": True, "n": rng.choice((1, 3))}
        with self.server.open_request(body, api.path) as connection:
            if stream and rng.random() < 0.7:
                assert connection.recv(200).startswith(b"HTTP/1.1 200")


def soak(server, engines, rounds, requests):
    """The first round warms the process up. What it holds after that must not grow."""
    process = Path(f"/proc/{server.process.pid}")
    if not process.exists():
        pytest.skip("this system has no /proc in which to count threads and descriptors")

    def held():
        return len(list((process / "task").iterdir())), len(list((process / "fd").iterdir()))

    def statuses():
        families = text_string_to_metric_families(server.http.get("/metrics").text)
        [samples] = [family.samples for family in families if family.name == "gorgon_requests"]
        return sum((Counter({sample.labels["status"]: sample.value}) for sample in samples), Counter())

    before = statuses()
    traffic = Traffic(server, engines)
    traffic.round(range(requests))
    memory = server.metric("process_resident_memory_bytes")
    threads, descriptors = held()
    for number in range(1, rounds):
        traffic.round(range(number * requests, (number + 1) * requests))

    assert len(traffic.sent) == 9 * len(APIS)
    answered = statuses() - before
    assert answered.keys() <= {"200", "400", "404", "499"} and answered["499"] > rounds * requests // 20
    threads += 2  # asyncio adds its workers as it needs them
    wait_until(lambda: held()[0] <= threads and held()[1] <= descriptors)
    assert server.metric("process_resident_memory_bytes") - memory < 12e6


def test_one_model(server, plain):
    soak(server, {"any": plain}, rounds=3, requests=500)


@pytest.mark.parametrize(("rounds", "requests"), [(3, 200), pytest.param(10, 800, marks=pytest.mark.slow)])
def test_two_models_that_take_each_others_place(trio, rounds, requests):
    flags = (*trio.room_for_one(CONTEXT), "--context-window-size", CONTEXT)
    with (
        Engine(trio.folders["ant"], "f32", "lookup", threads=1) as ant,
        Engine(trio.folders["bee"], "f32", "lookup", threads=1) as bee,
        trio.serving(*flags) as server,
    ):
        soak(server, {"ant": ant, "bee": bee}, rounds, requests)
        assert server.metric("gorgon_model_loads_total") > rounds * requests // 50
