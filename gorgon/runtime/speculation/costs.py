"""Measures what rows and drafting cost on this device."""

import time
from dataclasses import dataclass
from statistics import median

import numpy as np

from gorgon.runtime.backends.base import Library

_ROWS = {"cpu": (1, 2, 4, 8, 16, 32), "cuda": (1, 2, 4, 8, 16, 32, 64, 128, 256)}
_DEEP_ROWS, _DEEP_POSITION = 16, 1024
_ROUNDS, _SECONDS = 9, 2.5
_STEADY_SPREAD = 1.15  # of a typical time over the best


@dataclass(frozen=True)
class Costs:
    """In units of a one-row step. Ratios hold up better than times when the machine's load changes."""

    rows: list[int]
    steps: list[float]  # of that many rows
    attention: float  # what each row adds per token of context
    level: float  # one pass of the drafter
    steady: bool = True  # nothing else seemed to be running


def measure_costs(library: Library, context: int) -> Costs:
    """Runs in slot 0 and page 0, so the library must be idle and its pages unused."""
    rows = [count for count in _ROWS[library.device] if count <= min(context - 2, library.manifest.limits.rows)] or [1]
    deep = min(_DEEP_POSITION, context - _DEEP_ROWS - 2)
    cases = [("verify", count, 0) for count in rows]
    if deep > 0 and _DEEP_ROWS in rows:
        cases += [("verify", 1, deep), ("verify", _DEEP_ROWS, deep)]
    if library.manifest.drafter:
        cases.append(("expand_0", 1, 1))
    # Varied tokens, since in a mixture of experts each row may wake other experts.
    length = max(max(deep, 0) + min(rows[-1], _DEEP_ROWS), rows[-1]) + 1
    library.state.tokens[0, :length] = np.arange(1, length + 1) * 7919 % library.state.token_limit[0]
    times: dict[tuple[str, int, int], list[float]] = {case: [] for case in cases}
    deadline = time.perf_counter() + _SECONDS
    for round_ in range(_ROUNDS):
        for case in cases:
            times[case].append(_time_stage(library, *case))
        if round_ and time.perf_counter() > deadline:
            break
    cost = {case: min(seconds) / min(times["verify", 1, 0]) for case, seconds in times.items()}
    steady = median(median(seconds) / min(seconds) for seconds in times.values()) < _STEADY_SPREAD
    steps = [max(cost["verify", fewer, 0] for fewer in rows if fewer <= count) for count in rows]
    attention = 0.0
    if ("verify", _DEEP_ROWS, deep) in cost and deep > 0:
        near, far = (cost["verify", _DEEP_ROWS, start] - cost["verify", 1, start] for start in (0, deep))
        attention = max(far - near, 0) / (_DEEP_ROWS - 1) / deep
    return Costs(rows, steps, attention, cost.get(("expand_0", 1, 1), 0.0), steady)


def _time_stage(library: Library, entry: str, rows: int, start: int) -> float:
    library.state.batch_slot[0] = 0
    library.state.batch_start[0] = start
    library.state.batch_chain[0] = rows
    library.state.batch_outputs[0] = rows
    library.state.batch_budget[0] = 1
    library.state.batch_draft_start[0] = start
    library.state.length_limit[0] = start + rows + 2
    library.state.node_floor[0], library.state.proposals[0] = 2.0, 4
    if entry == "verify":
        library.state.batch_draft_start[0] = -1
    laid_out = time.perf_counter()
    _run(library, "plant")
    if entry == "verify":
        _run(library, "choose")
    # On a GPU, the round trips to the host are a fixed part of every step.
    began = laid_out if (entry, library.device) == ("verify", "cuda") else time.perf_counter()
    _run(library, entry)
    return time.perf_counter() - began


def _run(library: Library, entry: str) -> None:
    if wait := library.call(entry, 1):
        wait()
