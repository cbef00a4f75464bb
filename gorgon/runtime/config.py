"""An engine's settings, checked and with their defaults filled in."""

import math
import os
from dataclasses import dataclass
from typing import Any, Literal, Self, TypeAlias, get_args

from gorgon.errors import GorgonError
from gorgon.formats.backends import BACKENDS
from gorgon.formats.kv import KV_CACHES
from gorgon.runtime.ranges import MAX_DRAFT_ROWS, MAX_THREADS
from gorgon.runtime.scheduling.scheduler import PrefillMode
from gorgon.support.checks import check_choice, check_number

# What a request may gain from earlier ones: their K/V and what the drafter has learnt from them, their K/V, or nothing.
Sharing: TypeAlias = Literal["all", "prefixes", "none"]

NO_DRAFT = "none"  # as `draft`: only the drafters without weights run. No path equals this text.

# The settings that are None or a count from 1, with the largest that each may be.
COUNTS = {
    "draft_rows": MAX_DRAFT_ROWS,
    "threads": MAX_THREADS,
    "context_window_size": math.inf,
    "max_memory": math.inf,
    "max_queue": math.inf,
}


@dataclass(frozen=True, kw_only=True)
class EngineConfig:
    """The arguments of `Engine`, which docs/usage.md describes."""

    model: str | os.PathLike[str]
    quantization: str = "auto"
    speculation: str = "auto"
    draft: str | os.PathLike[str] | None = None
    draft_rows: int | None = None
    prefill_mode: PrefillMode = "hybrid"
    device: str = "auto"  # or a back end's name
    threads: int | None = None
    context_window_size: int | None = None
    max_memory: int | None = None
    max_queue: int | None = None
    trace: str | os.PathLike[str] | None = None
    sharing: Sharing = "all"
    learned_file: str | os.PathLike[str] | None = None
    adapter: str | os.PathLike[str] | None = None
    kv_cache: str = "auto"

    @classmethod
    def resolve(cls, **given: Any) -> Self:
        """Takes every setting as the user gave it, and checks those that do not depend on the model."""
        check_choice("prefill_mode", given["prefill_mode"], get_args(PrefillMode))
        check_choice("sharing", given["sharing"], get_args(Sharing))
        check_choice("kv_cache", given["kv_cache"], KV_CACHES)
        given["device"] = chosen_device(given["device"])
        for name, highest in COUNTS.items():
            if given[name] is not None:
                given[name] = check_number(name, given[name], int, 1, highest)
        return cls(**given)


def check_draft(speculation: str, draft: str | os.PathLike[str] | None) -> None:
    """Refuses a `draft` that contradicts `speculation`."""
    weightless = speculation in ("off", "lookup")
    if weightless and draft not in (None, NO_DRAFT):
        raise GorgonError(f"speculation={speculation!r} uses no draft; leave out one of the two")
    if draft == NO_DRAFT and not weightless and speculation != "auto":
        raise GorgonError(
            f"speculation={speculation!r} needs a drafter, which draft={NO_DRAFT!r} turns off; "
            f"leave out one of the two, or give a folder of that name as ./{NO_DRAFT}"
        )


def chosen_device(device: str) -> str:
    """Returns the device that was asked for. GORGON_DEVICE stands in for "auto"."""
    choices = ("auto", *sorted(BACKENDS))
    check_choice("device", device, choices)
    if device == "auto":
        device = os.environ.get("GORGON_DEVICE") or "auto"
        check_choice("GORGON_DEVICE", device, choices)
    return device
