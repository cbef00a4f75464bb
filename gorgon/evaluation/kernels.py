"""Where the time of a prefill and of a step goes, kernel by kernel."""

import queue
import random
import re
from collections import defaultdict
from typing import TypeAlias

from gorgon.engine import Engine
from gorgon.formats.weights import WEIGHT_FORMATS
from gorgon.runtime.backends.base import KernelTime
from gorgon.runtime.results import Delta

Figures: TypeAlias = dict[str, dict[str, float]]  # by kernel, the slowest first

_TOKENS = 48
_LEAST_SHARE = 0.005  # of a phase's time, below which a kernel is not listed
_MATMUL = re.compile(r"matmul_(?P<format>\w+?)_(?P<outputs>\d+)x(?P<inputs>\d+)")
_TEXT = "A bicycle's gears help on a hill because"


def profile_kernels(plain: Engine, drafting: Engine, depth: int = 512) -> dict[str, Figures]:
    """Returns the kernels' times in a prefill, a plain step and a speculative step.

    Neither engine may have other work.
    """
    depth = max(min(depth, plain.context_window_size - _TOKENS), 1)
    prefill, step = _time(plain, random.choices(range(min(plain.tokenizer.size, plain.manifest.vocabulary)), k=depth))
    _, speculative = _time(drafting, drafting.tokenizer.encode(_TEXT)[:depth])
    return {
        f"prefill of {depth} tokens": prefill,
        f"plain step at depth {depth}": step,
        "speculative step": speculative,
    }


def _time(engine: Engine, prompt: list[int]) -> tuple[Figures, Figures]:
    """Returns the kernels' times in the prefill, and in an average step after it."""
    library = engine.internals.library
    deltas: list[Delta] = []
    phases: queue.SimpleQueue[list[KernelTime] | Exception] = queue.SimpleQueue()

    def sink(event: Delta | Exception) -> None:  # the loop calls it between steps
        if isinstance(event, Exception):
            phases.put(event)
            return
        deltas.append(event)
        if len(deltas) == 1:
            phases.put(library.time_kernels(True))
        if event.finish_reason:
            phases.put(library.time_kernels(False))

    def next_phase() -> list[KernelTime]:
        if isinstance(times := phases.get(), Exception):
            raise times
        return times

    request = engine.prepare(prompt, sink, {"max_tokens": _TOKENS, "ignore_eos": True})
    library.time_kernels(True)
    engine.submit(request)
    prefill = next_phase()
    steps = next_phase()
    return _figures(prefill, 1), _figures(steps, len(deltas) - 1)


def _figures(times: list[KernelTime], steps: int) -> Figures:
    by_name = defaultdict(list)
    for time in times:
        by_name[time.name.decode()].append((time.calls, time.rows, time.seconds))
    figures = {}
    for name, parts in by_name.items():
        calls, rows, seconds = (sum(column) / steps for column in zip(*parts, strict=True))
        figures[name] = {"calls": calls, "seconds": seconds}
        if matmul := _MATMUL.match(name):
            weights = int(matmul["outputs"]) * int(matmul["inputs"])
            weight_bytes = weights * WEIGHT_FORMATS[matmul["format"]].bytes_per_weight
            figures[name] |= {"weight_bytes": calls * weight_bytes, "multiply_adds": rows * weights}
    return dict(sorted(figures.items(), key=lambda item: -item[1]["seconds"]))


def render_profile(profile: dict[str, Figures]) -> str:
    tables = []
    for phase, figures in profile.items():
        total = sum(kernel["seconds"] for kernel in figures.values())
        lines = [f"{f'Kernels: {phase}, {total * 1e3:.2f} ms':48}  calls        ms  share   GB/s  G mul-add/s"]
        for name, kernel in figures.items():
            if (seconds := kernel["seconds"]) <= _LEAST_SHARE * total:
                break
            rates = [kernel[work] / seconds / 1e9 for work in ("weight_bytes", "multiply_adds") if work in kernel]
            line = f"{name:48}  {kernel['calls']:5.0f}  {seconds * 1e3:8.3f}  {seconds / total:5.1%}"
            lines.append(line + "  {:5.1f}  {:11.1f}".format(*rates) if rates else line)
        tables.append("\n".join(lines))
    return "\n\n".join(tables)
