"""One client against the others, on a real server process. Only steps, counts and bytes are asserted."""

import json
import re
from contextlib import contextmanager
from pathlib import Path

import anthropic
import httpx
import pytest

from gorgon import Engine
from tests.support import tiny, watched_server
from tests.support.memory import budget_for
from tests.support.server import TINY_FLAGS, serving, user, wait_until

CHAT = "/v1/chat/completions"
COMPLETIONS = "/v1/completions"
SHORT = {"prompt": watched_server.SHORT_PROMPT, "max_tokens": 1}
ENDLESS = {"prompt": "Hi", "ignore_eos": True}
ECHO = {"echo": True, "logprobs": 20, "max_tokens": 1, "seed": 0}
RANKED = {"messages": user(), "logprobs": True, "top_logprobs": 20, "ignore_eos": True, "seed": 0}
PAGE = 64
MOST_GROWTH = 100 * 10**6
MAX_BODY = 4 << 20


@contextmanager
def watched_serving(folder, model, *flags):
    counted = folder / "steps"
    with serving(model, *TINY_FLAGS, *flags, program=(watched_server.__name__, counted)) as server:

        def steps_of_short_request():
            assert server.http.post(COMPLETIONS, json=SHORT).json()["usage"]["completion_tokens"] == 1
            return int(counted.read_text())

        server.steps_of_short_request = steps_of_short_request
        yield server


@pytest.fixture(scope="module")
def roomy(roomy_folder, tmp_path_factory):
    with watched_serving(tmp_path_factory.mktemp("watched"), roomy_folder, "--max-queue", 2, "--ignore-eos") as server:
        yield server


@pytest.fixture(scope="module")
def cramped(roomy_folder, tmp_path_factory):
    """Has just the pages for one prompt of 8,000 tokens, and little patience."""
    with Engine(roomy_folder, "f32", "lookup") as engine:
        memory = ("--context-window-size", 8064, "--max-memory", budget_for(engine, 127))
    flags = ("--prefill-mode", "chunked", "--send-timeout", 0.5, *memory)
    with watched_serving(tmp_path_factory.mktemp("watched"), roomy_folder, *flags) as server:
        yield server


@pytest.fixture
def bounded_memory(roomy, plain):
    """Fails a test in which the server's peak memory grows by too much, beside its K/V."""
    process = Path("/proc") / str(roomy.process.pid)

    def memory(field):
        size = int(re.search(rf"{field}:\s*(\d+) kB", (process / "status").read_text())[1]) * 1024
        pages = roomy.metric("gorgon_pages_used") + roomy.metric("gorgon_pages_cached")
        return size - pages * (budget_for(plain, 1) - budget_for(plain, 0))

    roomy.wait_until_idle()
    (process / "clear_refs").write_text("5")  # resets the peak
    before = memory("VmRSS")
    yield
    assert memory("VmHWM") - before < MOST_GROWTH


def chunks(response):
    return (json.loads(line.removeprefix("data: ")) for line in response.iter_lines() if line.startswith("data: {"))


@pytest.mark.parametrize("name", ["roomy", "cramped"])
@pytest.mark.parametrize(
    "heavy",
    [{"prompt": tiny.prompt(8000)}, {"n": 64}, {"prompt": [tiny.prompt(900, seed) for seed in range(64)]}],
    ids=["8,000 tokens", "n=64", "64 prompts"],
)
def test_a_short_request_starts_within_three_steps(request, name, heavy):
    server = request.getfixturevalue(name)
    steps = server.metric("gorgon_steps_total")
    with server.open_request(ENDLESS | heavy):
        wait_until(lambda: server.metric("gorgon_steps_total") > steps)
        assert server.steps_of_short_request() <= 3
        wait_until(lambda: server.metric("gorgon_requests_running"))  # the heavy one goes on
    server.wait_until_idle()


def test_the_waiting_choices_of_one_request_do_not_fill_the_queue(roomy):
    with roomy.open_request(ENDLESS | {"prompt": tiny.prompt(8000, 1), "n": 64}):
        wait_until(lambda: roomy.metric("gorgon_requests_waiting") == 63)
        assert roomy.http.post(COMPLETIONS, json=SHORT).status_code == 200
    roomy.wait_until_idle()


@pytest.mark.usefixtures("bounded_memory")
def test_a_scored_echo_for_64_choices_is_streamed_in_small_chunks(roomy):
    body = ECHO | {"prompt": tiny.prompt(2000)}
    [whole] = roomy.http.post(COMPLETIONS, json=body).json()["choices"]
    texts = [""] * 64
    first = {name: [] for name in whole["logprobs"]}
    with roomy.http.stream("POST", COMPLETIONS, json=body | {"n": 64, "stream": True}) as response:
        for chunk in chunks(response):
            [part] = chunk["choices"]
            assert len(part["logprobs"]["tokens"]) < 100
            texts[part["index"]] += part["text"]
            for name, values in part["logprobs"].items() if part["index"] == 0 else ():
                first[name] += values
    assert (texts[0], first) == (whole["text"], whole["logprobs"])
    assert {text[:1000] for text in texts} == {whole["text"][:1000]}


@pytest.mark.usefixtures("bounded_memory")
@pytest.mark.parametrize(
    ("path", "body"),
    [
        (COMPLETIONS, ECHO | {"prompt": tiny.prompt(2000), "n": 64}),
        (COMPLETIONS, ECHO | {"prompt": [tiny.prompt(200, seed) for seed in range(64)]}),
        (CHAT, RANKED | {"n": 64, "max_tokens": 200}),
    ],
    ids=["echo", "64 prompts", "chat"],
)
def test_a_long_response_is_sent_as_it_is_encoded(roomy, path, body):
    response = roomy.http.post(path, json=body)
    assert response.headers["transfer-encoding"] == "chunked"
    choices = response.json()["choices"]
    assert [choice["index"] for choice in choices] == list(range(64))
    alone = body | {"n": 1} if "n" in body else body | {"prompt": body["prompt"][0]}
    assert choices[:1] == roomy.http.post(path, json=alone).json()["choices"]


def test_a_short_response_declares_its_length(roomy):
    response = roomy.http.post(COMPLETIONS, json=SHORT)
    assert int(response.headers["content-length"]) == len(response.content)


def test_a_stream_that_is_not_read_pauses_and_goes_on_with_the_same_tokens(roomy):
    body = RANKED | {"max_tokens": 1500}
    roomy.wait_until_idle()
    # A connection that has carried much has a receive buffer of megabytes, so this takes a new one.
    with httpx.stream("POST", roomy.url + CHAT, json=body | {"stream": True}, timeout=120, trust_env=False) as unread:
        [whole] = roomy.http.post(CHAT, json=body).json()["choices"]  # its steps would have ended the stream too
        wait_until(lambda: roomy.metric("gorgon_requests_running") == 1)
        assert roomy.metric("gorgon_pages_used") * PAGE < 1200
        with roomy.open_request(ENDLESS | {"n": 64}):
            wait_until(lambda: roomy.metric("gorgon_requests_waiting") == 1)
            steps = roomy.metric("gorgon_steps_total")
            wait_until(lambda: roomy.metric("gorgon_steps_total") > steps + 2)
            assert roomy.metric("gorgon_requests_running") == 64
        parts = [chunk["choices"][0] for chunk in chunks(unread)]
    streamed = [entry for part in parts if part["logprobs"] for entry in part["logprobs"]["content"]]
    assert streamed == whole["logprobs"]["content"]


@pytest.mark.parametrize("fields", [{"stream": True}, {"max_tokens": 1000}], ids=["stream", "whole"])
def test_a_client_that_never_reads_is_dropped(cramped, fields):
    dropped = cramped.metric("gorgon_requests_total", status="499")
    with cramped.open_request(RANKED | fields, CHAT):
        wait_until(lambda: cramped.metric("gorgon_requests_total", status="499") == dropped + 1)
        cramped.wait_until_idle()
    assert cramped.steps_of_short_request() == 1


def test_streams_that_wait_for_their_prompt_are_kept_alive(roomy):
    def event_names(path, body):
        lines = roomy.http.post(path, json=body | {"stream": True}).text.splitlines()
        return [line.removeprefix("event: ") for line in lines if line.startswith("event: ")]

    names = event_names("/v1/messages", {"messages": user("a" * 4000), "max_tokens": 1})
    assert (names[0], names[-1]) == ("ping", "message_stop")
    assert (
        event_names("/v1/responses", {"input": "b" * 4000, "max_output_tokens": 16}).count("response.in_progress") > 1
    )
    with (
        anthropic.Anthropic(base_url=roomy.url, api_key="none") as client,
        client.messages.stream(model="m", messages=user("c" * 4000), max_tokens=1) as stream,
    ):
        assert stream.get_final_message().usage.output_tokens == 1
    with roomy.client.responses.stream(model="m", input="d" * 4000, max_output_tokens=16) as stream:
        numbers = [event.sequence_number for event in stream]
    assert numbers == list(range(len(numbers)))


def past_call(arguments):
    return {"role": "assistant", "tool_calls": [{"function": {"name": "f", "arguments": arguments}}]}


REFUSED = {
    "empty lists": (CHAT, lambda: {"messages": user(), "metadata": [[]] * (MAX_BODY // 4)}, 413, "65536 values"),
    "numbers": (CHAT, lambda: {"messages": [1.5] * (MAX_BODY // 5)}, 413, "65536 values"),
    "tiny messages": (CHAT, lambda: {"messages": user("") * (MAX_BODY // 32)}, 413, "65536 values"),
    "fewer messages": (CHAT, lambda: {"messages": user("") * 21000}, 400, "the context holds"),
    "invalid messages": (CHAT, lambda: {"messages": [{}] * 65000}, 400, "messages[0].role is missing"),
    "unknown fields": (CHAT, lambda: dict.fromkeys(range(65000), 1), 400, "65000 fields"),
    "token ids": (COMPLETIONS, lambda: {"prompt": [[9] * 32768] * 63}, 400, "the context holds"),
    "brackets in text": (COMPLETIONS, lambda: {"prompt": '\\"[{\\' * 200000}, 400, "the context holds"),
    "special tokens": (CHAT, lambda: {"messages": user("<s>" * (MAX_BODY // 4))}, 400, "special tokens"),
    "arguments": (CHAT, lambda: {"messages": [past_call("[" + "[]," * 10**6 + "1]")]}, 400, "arguments"),
    "scores": (COMPLETIONS, lambda: ECHO | {"prompt": [[9] * 8000] * 64}, 400, "5,000,000 log-probabilities"),
}


@pytest.mark.usefixtures("bounded_memory")
@pytest.mark.parametrize("name", REFUSED)
def test_a_request_that_cannot_be_bounded_is_refused(roomy, name):
    path, body, status, named = REFUSED[name]
    response = roomy.http.post(path, content=json.dumps(body(), separators=(",", ":")))
    assert response.status_code == status and named in response.json()["error"]["message"]
    assert roomy.steps_of_short_request() == 1


def test_an_answer_ends_when_it_has_too_many_logprobs(roomy):
    response = roomy.http.post("/v1/responses", json={"input": "Hi", "top_logprobs": 20})
    assert response.status_code == 400 and "40,000 log-probabilities" in response.json()["error"]["message"]
    roomy.wait_until_idle()


def test_the_text_of_special_tokens_counts_at_its_own_length(roomy):
    body = {"messages": user("<s>" * 2000)}
    assert roomy.http.post("/v1/messages/count_tokens", json=body).json()["input_tokens"] > 6000
