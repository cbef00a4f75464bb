"""Against llama.cpp in harder conditions: deep contexts, and a busy machine."""

import subprocess
import sys
from collections.abc import Iterator
from functools import partial

from benchmarks.alternating import DECODE, VERSUS, alternate, decode_speed, plain_rows, random_prompt
from benchmarks.llama_cpp import FORMATS
from benchmarks.page import Table
from benchmarks.settings import Settings
from gorgon.runtime.scheduling.memory import Footprint

_PEER_DEPTH = 2048
_DEPTHS = (1024, 2048, 4096)
_MEMORY = 4 * 2**30  # with a budget, the prefix cache keeps the deepest context between rounds


def depth(settings: Settings) -> Iterator[Table]:
    model = settings.model
    versus = []
    growth = [[f"{length:,}"] for length in _DEPTHS]
    for quantization in FORMATS:
        theirs = partial(settings.peer.decode, settings.peer.gguf(model, quantization), DECODE, _PEER_DEPTH)
        with settings.engine(model, quantization, max_memory=_MEMORY) as engine:
            prompt = random_prompt(engine, _DEPTHS[-1])
            result = alternate(partial(decode_speed, engine, prompt[:_PEER_DEPTH]), theirs, settings.rounds(2))
            versus.append(result.row(f"decode at depth {_PEER_DEPTH:,}", model, quantization))
            footprint = Footprint.of(engine.manifest)
            for row, length in zip(growth, _DEPTHS, strict=True):
                cost = alternate(
                    partial(decode_speed, engine), partial(decode_speed, engine, prompt[:length]), settings.rounds(3)
                )
                row.append(f"{cost.ratio:.2f}x ({1 + footprint.sequence(length) / footprint.weights:.2f}x)")
    yield Table("depth", VERSUS, versus)
    yield Table("growth", ("depth", *FORMATS), growth)


def busy(settings: Settings) -> Iterator[Table]:
    model = settings.model
    rows = []
    for quantization in FORMATS:
        gguf = settings.peer.gguf(model, quantization)
        spinner = [sys.executable, "-c", "while True: pass"]
        with settings.engine(model, quantization) as engine, subprocess.Popen(spinner) as process:
            try:
                rows += plain_rows(settings, engine, gguf, settings.rounds(2), model, " beside a busy process")
            finally:
                process.kill()
    yield Table("busy", VERSUS, rows)
