"""`gorgon serve` over HTTP: throughput against llama-server, the cost of Python and HTTP, and a chat's second turn."""

import itertools
import re
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from statistics import median
from typing import Any

import httpx

from benchmarks.alternating import VERSUS, Versus
from benchmarks.page import FIGURES, Table
from benchmarks.settings import Settings
from gorgon import Engine
from gorgon.evaluation.load import Load, measure_load
from gorgon.evaluation.prompts import Prompt

_SUBJECTS = (
    "rivers",
    "bread",
    "railways",
    "bees",
    "chess",
    "volcanoes",
    "libraries",
    "bicycles",
    "glass",
    "tea",
    "maps",
)
_TASKS = (
    "Write a detailed essay on the history of {}.",
    "Explain to a child, step by step, five surprising things about {}.",
    "Write a long story in which {} play an important part.",
    "Write a Python program that stores and searches facts about {}, and explain it.",
    "Compare how people thought about {} a century ago and how they do today.",
)
_CLIENTS = 8
_ANSWER_TOKENS = 64
_CHAT_TOKENS = 2000
_IDLE_SECONDS = 3
# llama-server's own defaults are not neutral.
_GREEDY = {"temperature": 0, "repeat_penalty": 1.0}


def prompts() -> Iterator[Prompt]:
    """Each differs from the last in subject and task; none repeats within the default rounds."""
    for subject, task in zip(itertools.cycle(_SUBJECTS), itertools.cycle(_TASKS)):
        yield Prompt.of_text("text", task.format(subject))


@contextmanager
def gorgon_process(model: str, *flags: object) -> Iterator[tuple[str, int]]:
    """Yields the server's URL and its process id."""
    command = [sys.executable, "-m", "gorgon", "serve", model, "--port", "0", *map(str, flags)]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        try:
            for line in process.stderr or ():
                if address := re.search(r"^Serving .* at (\S+)$", line):
                    yield address[1], process.pid
                    return
                print(line, end="", file=sys.stderr)
            sys.exit("gorgon serve did not start")
        finally:
            process.terminate()


def throughput(ours: str, theirs: str, rounds: int) -> tuple[Versus, Versus]:
    """Returns the tokens per second of all clients together, and the median seconds until a first token."""
    source = prompts()
    pairs = []
    for number in range(rounds):
        chosen = list(itertools.islice(source, 2 * _CLIENTS))
        order = (theirs, ours) if number % 2 else (ours, theirs)
        options = _GREEDY | {"max_tokens": _ANSWER_TOKENS}
        reports = {url: measure_load(url, chosen, Load(len(chosen), _CLIENTS), options) for url in order}
        if failures := reports[ours]["failures"] or reports[theirs]["failures"]:
            sys.exit(f"requests failed: {failures}")
        pairs.append((reports[ours], reports[theirs]))
    speeds = Versus.of([[report["tokens_per_second"] for report in pair] for pair in pairs])
    return speeds, Versus.of([[report["first_token_seconds"]["p50"] for report in pair] for pair in pairs])


def overhead(url: str, engine: Engine, rounds: int) -> list[list[str]]:
    """The server's timers miss what its HTTP thread takes from the model's, so an engine without one runs in turn."""
    outside = []
    slowdowns = []
    for subject in _SUBJECTS[:rounds]:
        prompt = Prompt.of_text("text", f"Describe {subject} in detail.")  # which neither drafter has seen answered
        speed, decoding, in_stages = _streamed(url, prompt.messages, _ANSWER_TOKENS)
        outside.append(1 - in_stages / decoding)
        slowdowns.append(1 - speed / engine.generate(prompt.messages, max_tokens=_ANSWER_TOKENS).tokens_per_second)
    return [
        ["share of decode time spent outside the compiled library, with one client", f"{median(outside):.1%}"],
        ["speed lost against `Engine.generate`, with one client", f"{median(slowdowns):.1%}"],
    ]


def _streamed(url: str, messages: list[dict[str, Any]], max_tokens: int) -> tuple[float, float, float]:
    """Tokens per second and decode time as the client sees them, and the time that the server's stages took."""

    def stage_seconds() -> float:
        lines = re.findall(r"^gorgon_decode_seconds_total\S* (\S+)$", client.get("/metrics").text, re.MULTILINE)
        return sum(map(float, lines))

    body = _GREEDY | {"messages": messages, "max_tokens": max_tokens, "stream": True}
    with httpx.Client(base_url=url, timeout=600, trust_env=False) as client:
        before = stage_seconds()
        with client.stream("POST", "/v1/chat/completions", json=body) as response:
            pieces = [(time.perf_counter(), piece) for piece in response.raise_for_status().iter_raw()]
        tokens = int(re.findall(rb'"predicted_n":(\d+)', b"".join(piece for _, piece in pieces))[0])
        decoding = pieces[-1][0] - pieces[0][0]
        return (tokens - 1) / decoding, decoding, stage_seconds() - before


def turns(url: str, engine: Engine, rounds: int) -> list[list[str]]:
    text = " ".join((Path(__file__).parent.parent / "LICENSE").read_text().split())
    document = engine.tokenizer.decode(engine.tokenizer.encode(text)[: _CHAT_TOKENS - 50])

    def ask(messages: list[dict[str, str]]) -> tuple[float, dict[str, Any]]:
        began, body = time.perf_counter(), _GREEDY | {"messages": messages, "max_tokens": 32}
        response = httpx.post(f"{url}/v1/chat/completions", json=body, timeout=600, trust_env=False)
        answer = response.raise_for_status().json()
        return time.perf_counter() - began - answer["timings"]["predicted_ms"] / 1000, answer

    waits = []
    for number in range(rounds):
        chat = [{"role": "user", "content": f"Summarise text {number}: {document}"}]
        first, answer = ask(chat)
        second, _ = ask([*chat, answer["choices"][0]["message"], {"role": "user", "content": "Who may use it?"}])
        waits.append((first, second))
    first, second = map(median, zip(*waits, strict=True))
    return [
        [f"time to first token of a {answer['usage']['prompt_tokens']:,}-token chat", f"{first * 1e3:,.0f} ms"],
        ["the same for its next turn, with the prefix cache", f"{second * 1e3:,.0f} ms"],
    ]


def idle_time() -> list[str]:
    """Times this process, whose engine has just answered."""
    time.sleep(0.1)
    began = time.process_time()
    time.sleep(_IDLE_SECONDS)
    return ["CPU time of an idle engine", f"{(time.process_time() - began) * 1e3:.2f} ms in {_IDLE_SECONDS} s"]


def tables(settings: Settings) -> Iterator[Table]:
    model = settings.model
    gguf = settings.peer.gguf(model, "q8")
    with gorgon_process(model, "--quantization", "q8", "--threads", settings.threads) as (url, _):
        with settings.peer.server(gguf, slots=_CLIENTS) as theirs:
            speeds, waits = throughput(url, theirs.url, settings.rounds(2))
        yield Table("server", VERSUS, [speeds.row(f"server with {_CLIENTS} clients", model, "q8")])
        wait = f"{waits.ours * 1e3:,.0f} ms, against {waits.theirs * 1e3:,.0f} ms for `llama-server`"
        rows = [[f"time to first token with {_CLIENTS} clients", wait]]
        with settings.engine(model, "q8", "auto") as engine:
            rows += [*overhead(url, engine, settings.rounds(5)), idle_time(), *turns(url, engine, settings.rounds(1))]
    yield Table("serving", FIGURES, rows)
