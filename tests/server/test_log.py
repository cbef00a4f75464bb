"""The server's log."""

import re
import signal
import socket
import subprocess
import sys

import httpx
import pytest

from tests.support.server import KEY, TINY_FLAGS, serving, user, wait_until


def lines_after(server, send, count):
    start = len(server.log.read_text())
    send()
    wait_until(lambda: server.log.read_text()[start:].count("\n") >= count)
    return [line.split(" ", 1)[1] for line in server.log.read_text()[start:].splitlines()]


def test_a_request_gets_a_line_with_its_figures_and_none_of_its_text(guarded):
    body = {"model": "secret", "messages": user("secret " * 20), "max_tokens": 5, "ignore_eos": True, "user": "secret"}

    def send():
        guarded.http.get("/health")
        guarded.http.get("/metrics")
        guarded.http.get("/static/js/main.js").raise_for_status()
        guarded.http.get("/static/js/absent.js")
        for stream in (False, True):
            guarded.http.post("/v1/chat/completions?key=secret", json=body | {"stream": stream})
        guarded.http.post("/v1/chat/completions", json=body | {"secret": 1})
        guarded.http.post("/v1/completions", json=body, headers={"authorization": "Bearer secret"})
        guarded.http.get("/a%0Aforged%20status=200%1B[31m")

    times = r"first_token=\d+\.\d{3}s model_wait=\d+\.\d{3}s total=\d+\.\d{3}s"
    patterns = [
        r"GET /static/js/absent.js status=404 total=\S+",
        f"POST /v1/chat/completions status=200 model=org/name prompt=160 cached=0 answer=5 {times}",
        f"POST /v1/chat/completions status=200 model=org/name prompt=160 cached=128 answer=5 {times}",
        r"POST /v1/chat/completions status=400 model=org/name model_wait=\S+ total=\S+",
        r"POST /v1/completions status=401 total=\S+",
        r"GET /a%0Aforged%20status%3D200%1B%5B31m status=404 total=\S+",
    ]
    for pattern, line in zip(patterns, lines_after(guarded, send, len(patterns)), strict=True):
        assert re.fullmatch(pattern, line)
    assert "secret" not in guarded.log.read_text() and KEY not in guarded.log.read_text()


def test_a_stderr_that_nobody_reads_holds_up_nothing(trio):
    arguments = ("serve", trio.folders["ant"], trio.folders["bee"], "--port", 0, *TINY_FLAGS)
    command = [sys.executable, "-m", "gorgon", *map(str, arguments)]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True, pipesize=4096) as process:
        try:
            url, port = re.search(r"(http://\S+:(\d+))", process.stderr.readline()).groups()
            with httpx.Client(base_url=url, timeout=60, trust_env=False) as client:
                for _ in range(100):
                    assert client.get("/" + "x" * 100).status_code == 404
                with socket.create_connection(("127.0.0.1", int(port)), timeout=60) as connection:
                    connection.sendall(b"not HTTP\r\n\r\n")  # which uvicorn logs by itself
                    assert connection.recv(100).startswith(b"HTTP/1.1 400")
                assert client.post("/v1/completions", json={"prompt": "Hi", "max_tokens": 1}).status_code == 200
            process.send_signal(signal.SIGTERM)
            assert process.wait(60) == 0
        finally:
            process.kill()


def test_what_a_slow_reader_cannot_take_is_dropped_and_counted():
    program = """if True:
        import sys
        from gorgon.server.log import unblocked_stderr
        with unblocked_stderr():
            for number in range(30_000):
                print(f"{number:099}", file=sys.stderr)
            print("written", flush=True)
            sys.stdin.read()
    """
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    with subprocess.Popen([sys.executable, "-c", program], text=True, **pipes) as process:
        assert process.stdout.readline() == "written\n"
        kept = 0
        while (line := process.stderr.readline()) == f"{kept:099}\n":
            kept += 1
    assert line == f"note: {30_000 - kept} lines were dropped while stderr was not read\n" and 10_000 < kept < 12_000


def test_a_response_that_fails_midway_is_cut_off_and_logged_once(tiny_folder):
    with serving(tiny_folder, *TINY_FLAGS, program=("tests.server.failing_midway",)) as server:
        with pytest.raises(httpx.RemoteProtocolError, match="incomplete"):
            server.http.post("/v1/completions", json={"prompt": "Hi", "max_tokens": 1})
        wait_until(lambda: "status=500" in server.log.read_text())
        assert server.http.get("/health").status_code == 200
        log = server.log.read_text()
        assert log.count("Traceback") == 1 and "MemoryError" in log
        server.log.write_text("")  # `serving` allows no traceback
