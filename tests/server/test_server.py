"""The HTTP side: routes, limits, keys, hang-ups and the end of the process."""

import json
import signal
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import anthropic
import httpx
import openai
import pytest

from tests.support.server import KEY, PAGE, TINY_FLAGS, serving, user, wait_until
from tests.support.tiny import LONG_CONTEXT

pytestmark = pytest.mark.filterwarnings("ignore:deprecated")  # the client says so of /v1/completions

COMPLETIONS = "/v1/completions"
SHORT = {"prompt": "Hi", "max_tokens": 2}
LONG = {"prompt": "Hi", "ignore_eos": True}  # runs until the context is full


def test_models_health_and_unknown_routes(guarded):
    assert [model.id for model in guarded.client.models.list()] == ["org/name"]
    assert guarded.client.models.retrieve("org/name").max_model_len == LONG_CONTEXT
    assert guarded.client.completions.create(model="any", **SHORT).model == "org/name"
    with pytest.raises(openai.NotFoundError, match="org/name"):
        guarded.client.models.retrieve("other")
    assert guarded.http.get("/health").json() == {"status": "ok"}
    for method, path, status in (("POST", "/v1/moderations", 404), ("GET", COMPLETIONS, 405), ("GET", "/docs", 404)):
        response = guarded.http.request(method, path)
        assert response.status_code == status and path in response.json()["error"]["message"]


def test_the_list_of_models_gives_the_defaults_and_suits_anthropics_client(server, guarded):
    [entry] = guarded.http.get("/v1/models").json()["data"]
    assert entry["loaded"] is True and entry["defaults"]["top_k"] == 1 and entry["defaults"]["temperature"] == 1
    with anthropic.Anthropic(base_url=server.url, api_key="none", _strict_response_validation=True) as client:
        [model] = client.models.list()
        assert client.models.retrieve(model.id) == model
    assert (model.type, model.display_name, model.created_at.timestamp()) == ("model", model.id, model.created)


def test_sampling_flags_are_defaults(guarded):
    def texts(**fields):
        body = {"prompt": "Hi", "max_tokens": 12, "n": 2, "seed": 0, **fields}
        return {choice["text"] for choice in guarded.http.post(COMPLETIONS, json=body).json()["choices"]}

    assert (len(texts()), len(texts(top_k=0))) == (1, 2)


def test_the_key_guards_all_but_health_and_the_page(guarded):
    for key in ("", "Bearer wrong", KEY, "Bearer \xe9"):
        headers = {"authorization": key.encode("latin-1")}
        for method, path in (("POST", COMPLETIONS), ("POST", "/chat/completions"), ("GET", "/v1/models")):
            response = guarded.http.request(method, path, headers=headers, json=SHORT)
            assert (response.status_code, response.json()["error"]["code"]) == (401, "invalid_api_key")
        statuses = [guarded.http.get(path, headers=headers).status_code for path in ("/metrics", "/health", "/")]
        assert statuses == [401, 200, 200]


def test_other_sites_are_kept_out_unless_allowed(server, guarded):
    def post(target, **headers):
        response = target.http.post(COMPLETIONS, json=SHORT, headers=headers)
        return response.status_code, response.headers.get("access-control-allow-origin")

    assert post(server, origin=server.url) == (200, None)
    assert post(server, origin=PAGE) == post(server, origin="null") == (403, None)
    assert post(server, origin="http://app.example", host="app.example") == (403, None)
    assert post(guarded, origin=PAGE) == (200, PAGE)
    assert post(guarded, origin="https://other.example")[1] is None
    asks = {"origin": PAGE, "access-control-request-method": "POST", "access-control-request-headers": "authorization"}
    assert [target.http.options(COMPLETIONS, headers=asks).status_code for target in (guarded, server)] == [200, 405]


@pytest.mark.parametrize(
    ("body", "status", "named"),
    [
        (b"", 400, "not valid JSON"),
        (b"[1]", 400, "JSON object"),
        (b'{"prompt": "\xff"}', 400, "not valid JSON"),
        (b'{"prompt": "\\ud800"}', 400, "not valid JSON"),
        (b'{"prompt": "Hi", "temperature": NaN}', 400, "not valid JSON"),
        (b'{"prompt": "Hi", "temperature": 1e999}', 400, "temperature"),
        (b'{"prompt": "Hi", "top_p": 1' + b"0" * 400 + b"}", 400, "top_p"),
        (b'{"prompt": ' + b"[" * 64 + b"]" * 64 + b"}", 400, "nested more than 64"),
        (b"[" * 1900, 400, "nested more than 64"),
        (b" " * 2001, 413, "2000 bytes"),
        ([b" " * 1500] * 2, 413, "2000 bytes"),  # chunked, with no declared length
    ],
    ids=lambda value: str(value)[:30],
)
def test_bad_bodies(guarded, body, status, named):
    response = guarded.http.post(COMPLETIONS, content=body if isinstance(body, bytes) else iter(body))
    assert response.status_code == status and named in response.json()["error"]["message"]
    assert guarded.http.post(COMPLETIONS, json=SHORT).status_code == 200


def test_a_declared_size_is_refused_before_the_body_comes(server):
    with socket.create_connection(("127.0.0.1", server.port), timeout=60) as connection:
        connection.sendall(b"POST /v1/completions HTTP/1.1\r\nHost: x\r\nContent-Length: 99999999\r\n\r\n")
        assert connection.recv(100).startswith(b"HTTP/1.1 413")


@pytest.mark.parametrize("stream", [True, False])
def test_a_hang_up_frees_the_slot_and_the_pages(guarded, stream):
    hang_ups, steps = guarded.metric("gorgon_requests_total", status="499"), guarded.metric("gorgon_steps_total")
    written = guarded.metric("gorgon_completion_tokens_total")
    with guarded.open_request(LONG | {"stream": stream, "n": 2}):
        wait_until(lambda: guarded.metric("gorgon_steps_total") > steps + 2)
        assert guarded.metric("gorgon_requests_running") == 2 and guarded.metric("gorgon_pages_used") > 0
    wait_until(lambda: guarded.metric("gorgon_requests_total", status="499") == hang_ups + 1)
    steps = guarded.metric("gorgon_steps_total")
    guarded.wait_until_idle()
    assert guarded.metric("gorgon_steps_total") <= steps + 2
    assert guarded.metric("gorgon_completion_tokens_total") > written


def test_a_full_queue_answers_429(guarded):
    def send(choices, running, waiting):
        connections.enter_context(guarded.open_request(LONG | {"n": choices}))
        wait_until(lambda: guarded.metric("gorgon_requests_running") == running)
        wait_until(lambda: guarded.metric("gorgon_requests_waiting") == waiting)

    with ExitStack() as connections:
        send(2, running=2, waiting=0)  # too narrow to be displaced, so it never takes a place in the queue
        send(64, running=64, waiting=2)  # both places of the queue, if its choices did not count as one
        send(64, running=64, waiting=66)
        with pytest.raises(openai.RateLimitError) as refusal:
            guarded.client.completions.create(model="m", stream=True, **SHORT)
        assert refusal.value.response.headers["retry-after"] == "1"
    guarded.wait_until_idle()
    assert guarded.http.post(COMPLETIONS, json=SHORT).status_code == 200


def test_metrics_count_a_request(server):
    names = ["prompt_tokens_total", "completion_tokens_total", "time_to_first_token_seconds_count"]
    names += ["time_per_output_token_seconds_count", "request_duration_seconds_count", "accepted_tokens_total"]
    before = [server.metric(f"gorgon_{name}") for name in names]
    body = {"messages": user(), "max_tokens": 30, "logit_bias": {"70": 100}, "token_sources": True}
    response = server.http.post("/v1/chat/completions", json=body).json()
    drafted = sum(token["source"] == "lookup" for token in response["choices"][0]["token_sources"])
    gained = [server.metric(f"gorgon_{name}") - earlier for name, earlier in zip(names, before, strict=True)]
    assert gained == [response["usage"]["prompt_tokens"], 30, 1, 1, 1, drafted] and drafted > 10


def test_sigterm_finishes_requests_and_ends_those_that_outlast_the_drain(roomy_folder, tmp_path):
    trace = tmp_path / "trace.json"
    with serving(roomy_folder, *TINY_FLAGS, "--trace", trace) as draining, ThreadPoolExecutor() as pool:
        waiting = pool.submit(draining.http.post, COMPLETIONS, json=LONG | {"max_tokens": 800})
        wait_until(lambda: draining.metric("gorgon_requests_running") or waiting.done())
        with draining.client.completions.create(model="m", prompt="", stream=True, extra_body=LONG) as endless:
            next(endless)
            draining.process.send_signal(signal.SIGTERM)
            wait_until(lambda: refuses(draining))
            assert waiting.result().json()["usage"]["completion_tokens"] == 800
            assert draining.process.poll() is None
        assert draining.process.wait(60) == 0
    assert json.loads(trace.read_text())

    with serving(roomy_folder, *TINY_FLAGS, "--drain-seconds", 0.2) as draining, ThreadPoolExecutor() as pool:
        waiting = pool.submit(draining.http.post, COMPLETIONS, json=LONG)
        endless = draining.client.completions.create(model="m", prompt="", stream=True, extra_body=LONG)
        wait_until(lambda: draining.metric("gorgon_requests_running") == 2)
        draining.process.send_signal(signal.SIGTERM)
        with pytest.raises(openai.APIError, match="the server stopped"):
            list(endless)
        assert (waiting.result().status_code, draining.process.wait(60)) == (503, 0)


def refuses(server):
    try:
        httpx.get(f"{server.url}/health", trust_env=False)
    except httpx.TransportError:
        return True
    return False


def gorgon(*arguments):
    command = [sys.executable, "-m", "gorgon", *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, timeout=300, check=False)


def test_a_port_in_use_is_reported_before_the_model_loads(server, tmp_path):
    result = gorgon("serve", tmp_path / "no-model", "--port", server.port)
    assert result.returncode == 1 and result.stderr.startswith(f"error: cannot listen on 127.0.0.1 port {server.port}")


@pytest.mark.parametrize("load", [("--concurrency", 2), ("--rate", 50)])
def test_bench_reports_what_the_server_counted(server, tmp_path, letters, load):
    prompts, figures = tmp_path / "prompts.txt", tmp_path / "figures.json"
    prompts.write_text(f"One\nTwo\n{'long' * 200}\n")
    before = server.metric("gorgon_completion_tokens_total")
    flags = ("--requests", 6, "--max-tokens", 10, "--logit-bias", json.dumps(letters), "--json", figures)
    result = gorgon("bench", server.url, "--prompts", prompts, *load, *flags)
    assert "4 of 6 requests answered" in result.stdout and "2 failed with status 400" in result.stdout, result.stderr
    report = json.loads(figures.read_text())
    assert report["completion_tokens"] == 40 == server.metric("gorgon_completion_tokens_total") - before - 4
    first, whole = report["first_token_seconds"], report["request_seconds"]
    assert 0 < first["p50"] <= first["p99"] < whole["p99"] <= report["seconds"]
    assert report["seconds_per_token"]["mean"] == pytest.approx((whole["mean"] - first["mean"]) / 9)


def test_bench_says_why_it_cannot_run(guarded):
    assert "status 401" in gorgon("bench", guarded.url).stderr
    assert "--threads is for a model" in gorgon("bench", guarded.url, "--threads", 1).stderr
    result = gorgon("bench", f"{guarded.url}/v1/", "--api-key", KEY, "--requests", 1, "--max-tokens", 2)
    assert "1 of 1 requests answered" in result.stdout
