"""`gorgon-chat` against the Python engine on one bundle, in alternation: tokens, speed, first token and size."""

import argparse
import re
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path
from statistics import median

import gorgon
from gorgon.cli.chat import DEFAULT_MODEL

PROMPTS = (
    "Explain in a few sentences how a rainbow forms.",
    "Write a Python function that merges two sorted lists, and explain it.",
    "Write a short story about a lighthouse keeper.",
    "A train covers 180 km in 2.5 hours. How far does it go in 4 hours? Show your steps.",
)


@dataclass(frozen=True)
class Run:
    token_ids: list[int]
    tokens_per_second: float
    tokens_per_step: float


def build_runtime(folder: Path) -> Path:
    source, build = Path(gorgon.__file__).parent / "runtime" / "native", folder / "build"
    for step in (["-S", source, "-B", build], ["--build", build], ["--install", build, "--prefix", folder, "--strip"]):
        subprocess.run(["cmake", *step], check=True, stdout=subprocess.DEVNULL)
    return folder


def run_native(command: list[str]) -> tuple[Run, float]:
    """Also returns the seconds from the start of the process to its first token."""
    began = time.perf_counter()
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, bufsize=0, env={}) as process:
        first = process.stdout.read(1) if process.stdout else b""
        seconds = time.perf_counter() - began
        rest, notes = process.communicate()
    if process.returncode or not (speed := re.match(rb"([\d.]+) tokens/s, ([\d.]+)", notes)):
        sys.exit(notes.decode())
    return Run(list(map(int, (first + rest).split())), float(speed[1]), float(speed[2])), seconds


def run_python(bundle: Path, prompt: str, max_tokens: int, threads: int | None) -> Run:
    """A fresh engine, so that it too starts without having learnt anything from earlier answers."""
    with gorgon.Engine(bundle, threads=threads) as engine:
        output = engine.generate([{"role": "user", "content": prompt}], max_tokens=max_tokens, temperature=0)
    return Run(output.token_ids, output.tokens_per_second, output.tokens_per_step)


def compare(prefix: Path, bundle: Path, arguments: argparse.Namespace) -> None:
    flags = ["--token-ids", "--max-tokens", str(arguments.max_tokens)]
    flags += ["--threads", str(arguments.threads)] if arguments.threads else []
    ratios, first_tokens = [], []
    for prompt in PROMPTS:
        pairs = []
        for _ in range(arguments.rounds):
            python = run_python(bundle, prompt, arguments.max_tokens, arguments.threads)
            native, seconds = run_native([str(prefix / "bin" / "gorgon-chat"), str(bundle), "-p", prompt, *flags])
            if native.token_ids != python.token_ids:
                sys.exit(f"the tokens differ for {prompt!r}")
            pairs.append((native, python))
            first_tokens.append(seconds)
            ratios.append(native.tokens_per_second / python.tokens_per_second)
        for name, runs in zip(("C", "Python"), zip(*pairs, strict=True), strict=True):
            speed, gain = median(run.tokens_per_second for run in runs), median(run.tokens_per_step for run in runs)
            print(f"{name:6} {speed:7.1f} tokens/s {gain:5.2f} tokens/step  {prompt[:50]}", flush=True)
    print(f"same tokens; decoding, C over Python: {median(ratios):.3f} ({min(ratios):.3f} to {max(ratios):.3f})")
    print(f"first token after the process starts: {median(first_tokens):.3f} s (at most {max(first_tokens):.3f})")
    for path in (*prefix.glob("lib/libgorgon.[sd]*"), prefix / "bin" / "gorgon-chat"):
        print(f"{path.name}: {path.stat().st_size / 1000:.0f} kB stripped")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("bundle", nargs="?", type=Path, help=f"by default, {DEFAULT_MODEL} is compiled")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--max-tokens", type=int, default=200)
    parser.add_argument("--threads", type=int)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        bundle = arguments.bundle or Path(scratch) / "bundle"
        if not arguments.bundle:
            subprocess.run([sys.executable, "-m", "gorgon", "compile", DEFAULT_MODEL, "-o", bundle], check=True)
        compare(build_runtime(Path(scratch)), bundle, arguments)


if __name__ == "__main__":
    main()
