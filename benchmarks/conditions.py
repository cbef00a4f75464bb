"""Against llama.cpp in harder conditions: deep contexts, a busy machine, AVX2 alone, and both engines' defaults."""

import argparse
import os
import subprocess
import sys
import time
from functools import partial
from pathlib import Path
from statistics import median
from unittest.mock import patch

from benchmarks.alternating import DECODE, PREFILL, alternate, decode_speed, peer_flags, random_prompt, speeds
from benchmarks.llama_cpp import FORMATS, LlamaCpp
from gorgon import Engine
from gorgon.cli.chat import DEFAULT_MODEL
from gorgon.evaluation.prompts import read_prompts
from gorgon.runtime.scheduling.memory import Footprint

DEPTH, DEPTHS = 2048, (1, 1024, 2048, 4096, 8000)


def depth(arguments: argparse.Namespace, peer: LlamaCpp) -> None:
    for quantization in FORMATS:
        with Engine(arguments.model, quantization, "off", threads=arguments.threads) as engine:
            print(f"{quantization} at depth {DEPTH}")
            _versus_at_depth(engine, peer, peer.gguf(arguments.model, quantization), arguments.rounds)
            footprint, prompt = Footprint.of(engine.manifest), random_prompt(engine, DEPTHS[-1])
            rounds = [[decode_speed(engine, prompt[:length]) for length in DEPTHS] for _ in range(arguments.rounds)]
            for index, length in enumerate(DEPTHS[1:], 1):
                cost, size = median(row[0] / row[index] for row in rounds), footprint.sequence(length)
                print(f"  at {length}: {cost:.2f}x the time for {1 + size / footprint.weights:.2f}x the bytes")


def _versus_at_depth(engine: Engine, peer: LlamaCpp, gguf: Path, rounds: int) -> None:
    prompt = random_prompt(engine, DEPTH)
    alternate(lambda: [decode_speed(engine, prompt)], lambda: [peer.decode_at(gguf, DEPTH, DECODE)], rounds, ["decode"])


def _plain(arguments: argparse.Namespace, peer: LlamaCpp, label: str) -> None:
    for quantization in FORMATS:
        gguf = peer.gguf(arguments.model, quantization)
        with Engine(arguments.model, quantization, "off", threads=arguments.threads) as engine:
            print(f"{quantization} {label}")
            alternate(partial(speeds, engine), partial(peer.bench, gguf, PREFILL, DECODE), arguments.rounds)


def busy(arguments: argparse.Namespace, peer: LlamaCpp) -> None:
    with subprocess.Popen([sys.executable, "-c", "while True: pass"]) as process:
        try:
            _plain(arguments, peer, "beside one busy process")
        finally:
            process.kill()
    with Engine(arguments.model, threads=arguments.threads) as engine:
        speeds(engine)
        time.sleep(0.1)
        began = time.process_time()
        time.sleep(3)
        print(f"an idle engine used {(time.process_time() - began) * 1e3:.2f} ms of CPU in 3 s")


def avx2(arguments: argparse.Namespace, _: LlamaCpp) -> None:
    with patch.dict(os.environ, GORGON_ISA="avx2"):
        _plain(arguments, LlamaCpp(arguments.llama_cpp, arguments.threads, "avx2"), "with AVX2 on both sides")


def defaults(arguments: argparse.Namespace, peer: LlamaCpp) -> None:
    """Real prompts, greedy, up to 128 tokens: Gorgon as it comes against llama-server as it comes."""
    with (
        Engine(arguments.model, threads=arguments.threads) as engine,
        peer.server(peer.gguf(arguments.model, "q8")) as server,
    ):
        pairs = []
        for prompt in read_prompts(arguments.prompts, 2):
            tokens = engine.tokenizer.encode_chat(prompt.messages)
            pairs.append((engine.generate(tokens, max_tokens=128).tokens_per_second, server.decode_speed(tokens, 128)))
    ours, theirs = (median(side) for side in zip(*pairs, strict=True))
    ratio = median(mine / other for mine, other in pairs)
    print(f"defaults, {len(pairs)} prompts: Gorgon {ours:.1f}/s   llama.cpp {theirs:.1f}/s   median ratio {ratio:.2f}x")


def main() -> None:
    conditions = {condition.__name__: condition for condition in (depth, busy, avx2, defaults)}
    parser = peer_flags(__doc__)
    parser.add_argument("condition", nargs="+", choices=conditions)
    parser.add_argument("--model", default=DEFAULT_MODEL)
    parser.add_argument("--prompts", type=Path, help="two of each category are used; a few built-in ones if left out")
    arguments = parser.parse_args()
    for name in arguments.condition:
        conditions[name](arguments, LlamaCpp(arguments.llama_cpp, arguments.threads))


if __name__ == "__main__":
    main()
