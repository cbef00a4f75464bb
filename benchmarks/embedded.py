"""`gorgon-chat` against the Python engine on one bundle, in alternation: tokens, speed, first token and size."""

import re
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from statistics import median

import gorgon
from benchmarks.page import FIGURES, Table
from benchmarks.settings import Settings

MAX_TOKENS = 96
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


def build_runtime(folder: Path) -> Path:
    source, build = Path(gorgon.__file__).parent / "runtime" / "native", folder / "build"
    for step in (
        ["-S", source, "-B", build],
        ["--build", build, "--parallel"],
        ["--install", build, "--prefix", folder, "--strip"],
    ):
        subprocess.run(["cmake", *step], check=True, stdout=subprocess.DEVNULL)
    return folder


def run_native(command: list[str]) -> tuple[Run, float]:
    """Also returns the seconds from the start of the process to its first token."""
    began = time.perf_counter()
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, bufsize=0, env={}) as process:
        first = process.stdout.read(1) if process.stdout else b""
        seconds = time.perf_counter() - began
        rest, notes = process.communicate()
    if process.returncode or not (speed := re.match(rb"([\d.]+) tokens/s", notes)):
        sys.exit(notes.decode())
    return Run(list(map(int, (first + rest).split())), float(speed[1])), seconds


def run_python(bundle: Path, prompt: str, threads: int) -> Run:
    """A fresh engine, so that it too starts without having learnt anything from earlier answers."""
    with gorgon.Engine(bundle, threads=threads) as engine:
        output = engine.generate([{"role": "user", "content": prompt}], max_tokens=MAX_TOKENS, temperature=0)
    return Run(output.token_ids, output.tokens_per_second)


def compare(prefix: Path, bundle: Path, settings: Settings) -> Table:
    program = prefix / "bin" / "gorgon-chat"
    flags = ["--token-ids", "--max-tokens", str(MAX_TOKENS), "--threads", str(settings.threads)]
    ratios = []
    first_tokens = []
    for prompt in PROMPTS * settings.rounds(2):
        python = run_python(bundle, prompt, settings.threads)
        native, seconds = run_native([str(program), str(bundle), "-p", prompt, *flags])
        if native.token_ids != python.token_ids:
            sys.exit(f"the tokens differ for {prompt!r}")
        first_tokens.append(seconds)
        ratios.append(native.tokens_per_second / python.tokens_per_second)
    rows = [
        ["speed over the Python engine's", f"{median(ratios):.2f}x ({min(ratios):.2f}x to {max(ratios):.2f}x)"],
        ["from the start of the process to the first token", f"{median(first_tokens):.2f} s"],
    ]
    for path in (*prefix.glob("lib/libgorgon.[sd]*"), program):
        rows.append([f"`{path.name}`, stripped", f"{path.stat().st_size / 1000:.0f} kB"])
    return Table("embedded", FIGURES, rows)


def tables(settings: Settings) -> Iterator[Table]:
    with tempfile.TemporaryDirectory() as scratch:
        bundle = Path(scratch) / "bundle"
        subprocess.run([sys.executable, "-m", "gorgon", "compile", settings.model, "-o", bundle], check=True)
        yield compare(build_runtime(Path(scratch)), bundle, settings)
