"""`gorgon serve` over HTTP: throughput against llama-server, the cost of Python and HTTP, and a chat's second turn."""

import argparse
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

from benchmarks.llama_cpp import FORMATS, LlamaCpp
from gorgon import Engine
from gorgon.cli.chat import DEFAULT_MODEL
from gorgon.evaluation.load import Load, measure_load
from gorgon.evaluation.prompts import Prompt
from gorgon.support.host import available_cores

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
# llama-server's own defaults are not neutral.
_GREEDY = {"temperature": 0, "repeat_penalty": 1.0}


def prompts() -> Iterator[Prompt]:
    """Each differs from the last in subject and task; none repeats within the default rounds."""
    for subject, task in zip(itertools.cycle(_SUBJECTS), itertools.cycle(_TASKS)):
        yield Prompt.of_text("text", task.format(subject))


@contextmanager
def gorgon_server(model: str, *flags: object) -> Iterator[str]:
    command = [sys.executable, "-m", "gorgon", "serve", model, "--port", "0", *map(str, flags)]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        try:
            for line in process.stderr or ():
                if address := re.search(r"^Serving .* at (\S+)$", line):
                    yield address[1]
                    return
                print(line, end="", file=sys.stderr)
            sys.exit("gorgon serve did not start")
        finally:
            process.terminate()


def throughput(ours: str, theirs: str, clients: int, rounds: int, max_tokens: int) -> None:
    source, pairs = prompts(), []
    for number in range(rounds):
        chosen, order = list(itertools.islice(source, 2 * clients)), (ours, theirs)[:: 1 - number % 2 * 2]
        options = _GREEDY | {"max_tokens": max_tokens}
        reports = {url: measure_load(url, chosen, Load(len(chosen), clients), options) for url in order}
        if failures := reports[ours]["failures"] or reports[theirs]["failures"]:
            sys.exit(f"requests failed: {failures}")
        pairs.append((reports[ours], reports[theirs]))
    print(f"{clients} clients, {2 * clients} requests a round, up to {max_tokens} tokens each")
    for side, name in enumerate(("Gorgon", "llama-server")):
        speeds = " ".join(f"{pair[side]['tokens_per_second']:6.1f}" for pair in pairs)
        first = median(pair[side]["first_token_seconds"]["p50"] for pair in pairs)
        print(f"  {name:12} {speeds} tokens/s   first token {first * 1000:.0f} ms")
    ratio = median(mine["tokens_per_second"] / other["tokens_per_second"] for mine, other in pairs)
    print(f"  median ratio {ratio:.2f}x", flush=True)


def overhead(url: str, engine: Engine, rounds: int, max_tokens: int) -> None:
    """The server's timers miss what its HTTP thread takes from the model's, so an engine without one runs in turn."""
    outside, slowdowns, speeds = [], [], []
    for prompt in itertools.islice(prompts(), rounds):
        speed, decoding, in_stages = _streamed(url, prompt.messages, max_tokens)
        outside.append(1 - in_stages / decoding)
        speeds.append(speed)
        slowdowns.append(1 - speed / engine.generate(prompt.messages, max_tokens=max_tokens).tokens_per_second)
    print(f"One streaming client, {median(speeds):.1f} tokens/s")
    print(f"  decode time outside the library: {median(outside):.1%}")
    print(f"  slower than Engine.generate by:  {median(slowdowns):.1%}", flush=True)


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


def turns(url: str, engine: Engine, rounds: int, length: int) -> None:
    text = " ".join((Path(__file__).parent.parent / "LICENSE").read_text().split())
    document = engine.tokenizer.decode(engine.tokenizer.encode(text)[: length - 50])

    def ask(messages: list[dict[str, str]]) -> tuple[float, dict[str, Any]]:
        began, body = time.perf_counter(), _GREEDY | {"messages": messages, "max_tokens": 32}
        response = httpx.post(f"{url}/v1/chat/completions", json=body, timeout=600, trust_env=False)
        answer = response.raise_for_status().json()
        return time.perf_counter() - began - answer["timings"]["predicted_ms"] / 1000, answer

    waits = []
    for number in range(rounds):
        chat = [{"role": "user", "content": f"Summarise text {number}: {document}"}]
        first, answer = ask(chat)
        second, later = ask([*chat, answer["choices"][0]["message"], {"role": "user", "content": "Who may use it?"}])
        waits.append((first, second))
    first, second = map(median, zip(*waits, strict=True))
    print(
        f"A chat of {answer['usage']['prompt_tokens']} tokens, {later['timings']['cache_n']} reused in its second turn"
    )
    print(f"  first token after {first * 1000:.0f} ms, then {second * 1000:.0f} ms: {first / second:.1f}x sooner")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=DEFAULT_MODEL)
    parser.add_argument("--quantization", choices=FORMATS, default="q8")
    parser.add_argument("--llama-cpp", type=Path, help="a llama.cpp source tree; fetched and built if left out")
    parser.add_argument("--no-peer", action="store_true", help="leave out the comparison with llama-server")
    parser.add_argument("--threads", type=int, default=available_cores())
    parser.add_argument("--clients", type=int, default=8)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--max-tokens", type=int, default=128)
    parser.add_argument("--chat-tokens", type=int, default=2000)
    arguments = parser.parse_args()
    model, quantization, threads, rounds = arguments.model, arguments.quantization, arguments.threads, arguments.rounds
    with gorgon_server(model, "--quantization", quantization, "--threads", threads) as url:
        if not arguments.no_peer:
            peer = LlamaCpp(arguments.llama_cpp, threads)
            with peer.server(peer.gguf(model, quantization), slots=arguments.clients) as theirs:
                throughput(url, theirs.url, arguments.clients, rounds, arguments.max_tokens)
        with Engine(model, quantization, threads=threads) as engine:
            engine.generate("Warm up", max_tokens=16)
            overhead(url, engine, 3 * rounds, arguments.max_tokens)
            turns(url, engine, rounds, arguments.chat_tokens)


if __name__ == "__main__":
    main()
