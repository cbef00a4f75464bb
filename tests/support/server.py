"""`gorgon serve` as a real process on a free loopback port, and the fixtures that start it."""

import json
import re
import socket
import subprocess
import sys
import tempfile
import time
from contextlib import contextmanager
from pathlib import Path

import httpx
import openai
import pytest
from prometheus_client.parser import text_string_to_metric_families

KEY = "a-test-key"
PAGE = "https://app.example"
TINY_FLAGS = ("--quantization", "f32", "--speculation", "lookup", "--draft-rows", 4, "--threads", 1)


def wait_until(condition, seconds=120):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, "waited in vain"
        time.sleep(0.01)
    return result


def user(text="Hi"):
    return [{"role": "user", "content": text}]


class Server:
    def __init__(self, process, log, key):
        self.process, self.log, self._key = process, log, key

        def address():
            assert process.poll() is None, log.read_text()
            return re.search(r"at (http://127\.0\.0\.1:(\d+))\n", log.read_text())

        found = wait_until(address, 900)
        self.url, self.port = found[1], int(found[2])
        headers = {"authorization": f"Bearer {key}"} if key else {}
        self.http = httpx.Client(base_url=self.url, headers=headers, timeout=120, trust_env=False)
        self.client = openai.OpenAI(base_url=f"{self.url}/v1", api_key=key or "none", max_retries=0, timeout=300)

    def metric(self, name, **labels):
        families = text_string_to_metric_families(self.http.get("/metrics").text)
        samples = [sample for family in families for sample in family.samples if sample.name == name]
        return sum(sample.value for sample in samples if labels.items() <= sample.labels.items())

    def wait_until_idle(self):
        names = (
            "gorgon_requests_running",
            "gorgon_requests_waiting",
            "gorgon_requests_awaiting_model",
            "gorgon_pages_used",
        )
        wait_until(lambda: not any(map(self.metric, names)))

    def wait_until_paused(self):
        def has_paused():
            steps = self.metric("gorgon_steps_total")
            time.sleep(1)
            return 0 < steps == self.metric("gorgon_steps_total")

        wait_until(has_paused)

    def open_request(self, body, path="/v1/completions"):
        """Sends a request on a connection of its own, which the caller reads or closes."""
        data = json.dumps(body).encode()
        connection = socket.create_connection(("127.0.0.1", self.port), timeout=120)
        head = f"POST {path} HTTP/1.1", "Host: x", f"Authorization: Bearer {self._key}", f"Content-Length: {len(data)}"
        connection.sendall("\r\n".join(head).encode() + b"\r\n\r\n" + data)
        return connection


@contextmanager
def serving(model, *flags, key=None, program=("gorgon",)):
    """`program` is the module that takes the command, with any arguments of its own."""
    command = [
        sys.executable,
        "-m",
        *program,
        "serve",
        model,
        "--port",
        0,
        *flags,
        *(["--api-key", key] if key else []),
    ]
    with tempfile.TemporaryDirectory() as folder:
        log = Path(folder) / "log"
        with log.open("w") as output, subprocess.Popen(list(map(str, command)), stderr=output) as process:
            try:
                server = Server(process, log, key)
                with server.http, server.client:
                    yield server
                assert "Traceback" not in log.read_text(), log.read_text()
            finally:
                process.kill()


@pytest.fixture(scope="session")
def server(tiny_folder, plain):
    """The tiny model with lookup drafts, whose answers `plain` must equal."""
    with serving(tiny_folder, *TINY_FLAGS) as running:
        yield running


@pytest.fixture(scope="session")
def letters(plain):
    """A logit bias that keeps the tiny model's answers printable, and away from their end."""
    return {str(plain.tokenizer.encode(letter)[0]): 50 for letter in "abcdefghijklmnop"}


@pytest.fixture(scope="session")
def guarded(roomy_folder):
    flags = ("--max-queue", 2, "--max-body", 2000, "--allow-origin", PAGE, "--model-name", "org/name", "--top-k", 1)
    with serving(roomy_folder, *TINY_FLAGS, *flags, key=KEY) as running:
        yield running
