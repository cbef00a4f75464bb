"""Several models in one server process: their names, their loads, and the memory that they share."""

import json
import os
import shutil
import signal
import socket
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import openai
import pytest

from gorgon.formats.manifest import Manifest
from gorgon.runtime.scheduling.memory import Footprint, budget_share
from tests.release.support import RELEASES, runnable_variants, x86_64_linux
from tests.support import tiny
from tests.support.server import TINY_FLAGS, serving, wait_until
from tests.support.several import GREEDY, NAMES, loaded

COMPLETIONS = "/v1/completions"
ENDLESS = {"prompt": "Hi", "ignore_eos": True, "n": 2}
AWAITING = "gorgon_requests_awaiting_model"


def ask(server, model):
    return server.http.post(COMPLETIONS, json=GREEDY | {"model": model})


def text(server, model):
    response = ask(server, model)
    assert response.status_code == 200, response.text
    assert response.json()["model"] == model
    return response.json()["choices"][0]["text"]


def loads(server, model):
    return server.metric("gorgon_model_loads_total", model=model)


def occupy(server, model):
    """Returns the connection of a request that runs until that is closed."""
    connection = server.open_request(ENDLESS | {"model": model})
    wait_until(lambda: server.metric("gorgon_requests_running"))
    return connection


@pytest.fixture
def pool():
    with ThreadPoolExecutor(8) as threads:
        yield threads


@pytest.fixture(scope="module")
def tight(trio):
    with trio.serving(*trio.room_for_one(), "--max-queue", 3) as server:
        yield server


def test_models_load_on_demand_and_once_and_stay_while_there_is_room(trio, pool):
    with trio.serving("--top-k", 5, "--threads", os.cpu_count()) as server:
        entries = server.http.get("/v1/models").json()["data"]
        assert [(entry["id"], entry["loaded"], "defaults" in entry) for entry in entries] == [
            ("ant", False, False),
            ("bee", False, False),
        ]
        names = ["ant", "bee"] * 4
        assert list(pool.map(lambda name: text(server, name), names)) == [trio.answers[name] for name in names]
        assert loaded(server) == ["ant", "bee"] and loads(server, "ant") == loads(server, "bee") == 1
        entry = server.client.models.retrieve("bee")
        assert (entry.max_model_len, entry.defaults["top_k"]) == (tiny.LONG_CONTEXT, 5)
        with occupy(server, "ant"):  # both want every core, so they step in turn
            assert text(server, "bee") == trio.answers["bee"]


def test_only_the_operators_names_are_served(tight, trio):
    for name in ("cat", str(trio.folders["cat"]), str(trio.folders["ant"]), "ANT", "x" * 5000):
        with pytest.raises(openai.NotFoundError, match="ask for 'ant' or 'bee'") as refusal:
            tight.client.chat.completions.create(model=name, messages=[{"role": "user", "content": "Hi"}])
        assert refusal.value.code == "model_not_found" and len(refusal.value.message) < 400
    for odd in (1, ["ant"], {}):
        assert ask(tight, odd).json()["error"]["param"] == "model"
    for body in (GREEDY, GREEDY | {"model": None}, GREEDY | {"model": ""}):
        assert tight.http.post(COMPLETIONS, json=body).json()["model"] == "ant"


def test_the_least_recently_used_is_unloaded(trio):
    context = 2048
    share = budget_share(trio.footprint, context, budget=10**12, models=10**12)
    budget = share + trio.footprint.fixed * 3 // 2 + trio.footprint.sequence(64)  # one at work, and one idle
    with trio.serving("--max-memory", budget, "--context-window-size", context, names=NAMES) as server:
        for name in ("ant", "bee", "ant", "cat"):
            assert text(server, name) == trio.answers[name]
        assert loaded(server) == ["ant", "cat"] and loads(server, "ant") == 1
        assert text(server, "bee") == trio.answers["bee"]
        assert loaded(server) == ["bee", "cat"]


def test_a_model_in_use_stays_and_a_waiting_request_is_not_overtaken(tight, trio, pool):
    with occupy(tight, "ant"):
        before = loads(tight, "ant")
        logged = len(tight.log.read_text())
        waiting = pool.submit(text, tight, "bee")
        wait_until(lambda: "Waiting to load bee" in tight.log.read_text()[logged:])
        later = pool.submit(text, tight, "ant")
        wait_until(lambda: tight.metric(AWAITING) == 2)
        steps = tight.metric("gorgon_steps_total")
        wait_until(lambda: tight.metric("gorgon_steps_total") > steps + 20)
        assert loaded(tight) == ["ant"] and not waiting.done() and not later.done()
    assert (waiting.result(), later.result()) == (trio.answers["bee"], trio.answers["ant"])
    assert loads(tight, "ant") == before + 1


def test_clients_that_hang_up_while_they_wait_cost_no_model_its_place(tight, trio):
    with occupy(tight, "ant"):
        before = (loads(tight, "ant"), loads(tight, "bee"))
        hang_ups = tight.metric("gorgon_requests_total", status="499")
        waiting = [tight.open_request(GREEDY | {"model": "bee"}) for _ in range(3)]
        wait_until(lambda: tight.metric(AWAITING) == 3)
        assert ask(tight, "bee").status_code == 429
        for connection in waiting:
            connection.close()
        wait_until(lambda: tight.metric("gorgon_requests_total", status="499") == hang_ups + 3)
        assert text(tight, "ant") == trio.answers["ant"]
    tight.wait_until_idle()
    assert (loads(tight, "ant"), loads(tight, "bee")) == before and loaded(tight) == ["ant"]
    assert text(tight, "bee") == trio.answers["bee"]


def test_a_client_that_stops_reading_keeps_its_model_only_until_another_is_wanted(trio):
    body = ENDLESS | {"model": "ant", "stream": True, "logprobs": 20, "n": 8}
    with trio.serving(*trio.room_for_one(), program=("tests.server.impatient",)) as server, server.open_request(body):
        server.wait_until_paused()
        assert server.metric("gorgon_requests_total") == 0
        assert text(server, "bee") == trio.answers["bee"]
        assert server.metric("gorgon_requests_total", status="499") == 1
        assert "ERROR" not in server.log.read_text()


def test_clients_that_neither_read_nor_write_do_not_spoil_the_end(trio):
    body = ENDLESS | {"stream": True, "logprobs": 20, "n": 8}
    with trio.serving("--drain-seconds", 0) as server, server.open_request(body):
        with socket.create_connection(("127.0.0.1", server.port)) as unfinished:
            unfinished.sendall(b"POST /v1/completions HTTP/1.1\r\nHost: x\r\nContent-Length: 9\r\n\r\n{")
            server.wait_until_paused()
            server.process.send_signal(signal.SIGTERM)
            assert server.process.wait(60) == 0
        assert "ERROR" not in server.log.read_text()


def test_unloading_gives_the_memory_back_and_the_counters_stay(tight):
    def counters():
        names = ("steps", "drafted_tokens", "accepted_tokens", "decode_seconds", "prompt_tokens")
        return [tight.metric(f"gorgon_{name}_total") for name in names]

    def weights():
        return {line for line in Path(f"/proc/{tight.process.pid}/maps").read_text().split() if ".safetensors" in line}

    prompts = [tiny.prompt(500, seed) for seed in range(12)]
    tight.http.post(COMPLETIONS, json={"model": "ant", "prompt": prompts, "max_tokens": 20}).raise_for_status()
    memory, totals, mapped = tight.metric("process_resident_memory_bytes"), counters(), weights()
    assert tight.metric("gorgon_pages_cached") > 80
    text(tight, "bee")
    assert tight.metric("process_resident_memory_bytes") < memory - 25e6
    assert len(mapped) == len(weights()) == 1 and mapped != weights()
    assert all(now >= earlier for now, earlier in zip(counters(), totals, strict=True)) and totals[0] > 20
    assert tight.metric("gorgon_pages_cached") == 0
    assert tight.client.models.retrieve("ant").max_model_len == tight.client.models.retrieve("bee").max_model_len


def test_a_failed_load_unloads_nothing_and_is_tried_again(trio, tmp_path):
    folder = shutil.copytree(trio.folders["bee"], tmp_path / "bee")
    with serving(trio.folders["ant"], folder, *TINY_FLAGS, *trio.room_for_one()) as server:
        text(server, "ant")
        os.truncate(folder / "model.safetensors", 1000)
        refusal = ask(server, "bee")
        assert (refusal.status_code, refusal.json()["error"]["code"]) == (503, "model_not_loaded")
        assert "cannot load bee" in refusal.text and "model.safetensors" in refusal.text
        assert loaded(server) == ["ant"] and server.http.get("/health").status_code == 200
        shutil.copy(trio.folders["bee"] / "model.safetensors", folder)
        assert text(server, "bee") == trio.answers["bee"]


def test_a_slow_load_holds_up_neither_the_others_nor_the_end(trio, tmp_path, pool):
    os.mkfifo(tmp_path / "never")  # which nobody reads, so opening it never ends
    traces = ("--model-option", f"bee:trace={tmp_path / 'never'}", "--model-option", f"ant:trace={tmp_path / 'ant'}")
    with trio.serving(*traces, "--drain-seconds", 0.2) as server:
        stuck = pool.submit(ask, server, "bee")
        wait_until(lambda: server.metric(AWAITING) == 1)
        assert text(server, "ant") == trio.answers["ant"] and server.http.get("/health").status_code == 200
        server.process.send_signal(signal.SIGTERM)
        assert (stuck.result().status_code, server.process.wait(60)) == (503, 0)
    assert any(event["name"] == "request" for event in json.loads((tmp_path / "ant").read_text()))


def test_one_checkpoint_under_two_names_with_options_of_their_own(trio):
    flags = ("--model-name", "org/a:Q4", "--model-name", "b", "--model-option", "org/a:Q4:context-window-size=128")
    with trio.serving(*flags, names=("ant", "ant")) as server:
        assert text(server, "org/a:Q4") == text(server, "b") == trio.answers["ant"]
        assert [model.max_model_len for model in server.client.models.list()] == [128, tiny.LONG_CONTEXT]


@x86_64_linux
def test_on_an_emulated_gpu_an_idle_model_counts_with_all_that_it_has_reserved(monkeypatch):
    if "avx2" not in runnable_variants():
        pytest.skip("the emulated GPU needs AVX2")
    bundle = RELEASES[0] / "bundles" / "cuda_emulated"
    monkeypatch.setenv("LD_LIBRARY_PATH", str(RELEASES[0] / "driver"))
    footprint = Footprint.of(Manifest.read(bundle))
    budget = 3 * (footprint.fixed + footprint.sequence(512)) - 1  # two shares fit, and three do not
    flags = [flag for name in NAMES for flag in ("--model-name", name)]
    flags += ["--device", "cuda", "--context-window-size", 512, "--max-memory", budget]
    with serving(bundle, bundle, bundle, *flags) as server:
        assert len({text(server, name) for name in (*NAMES, "ant")}) == 1
        assert loaded(server) == ["ant", "cat"] and loads(server, "ant") == 2
