"""Fits the context and the pools of K/V pages and recurrent states to a memory budget."""

from bisect import bisect_right
from dataclasses import dataclass

from gorgon.errors import GorgonError
from gorgon.formats.manifest import POOLED, Limits, Manifest, Role
from gorgon.runtime.backends.cpu.library import tensor_bytes
from gorgon.runtime.scheduling.allocator import Allocator
from gorgon.runtime.scheduling.block_pool import Pool
from gorgon.support.host import available_memory

_IDLE_BYTES = 96 * 2**20  # of each pool, kept for later prompts, unless a budget allows more
_FEWEST_IDLE = 4
_SMALLEST_UNIT = 2**14  # even an empty page costs an entry in the prefix cache
_TYPICAL_TOKENS = 2048  # spare memory is split between the pools as sequences of this length need it
_CHECKPOINTS = 4  # recurrent states that the prefix cache wants per sequence
_GPU_SEQUENCES = 64  # of typical length, for which a GPU's pools have room unless a budget allows more
_GPU_RESERVE = 512 * 2**20  # for machine code, graphs, threads' stacks and the driver's rounding


@dataclass(frozen=True)
class MemoryPlan:
    context: int
    units: dict[Role, int]
    idle_units: dict[Role, int]

    def allocator(self, limits: Limits) -> Allocator:
        pools = {role: Pool(count, self.idle_units[role]) for role, count in self.units.items()}
        windows = pools.get("window_pages")
        return Allocator(limits.page, pools["pages"], windows, limits.window, pools.get("recurrent"))


@dataclass(frozen=True)
class Footprint:
    """A library's memory in bytes."""

    limits: Limits
    weights: int
    workspace: int
    unit: dict[Role, int]  # always has "pages", since they index the prefix cache

    @classmethod
    def of(cls, manifest: Manifest) -> "Footprint":
        def total(role: Role, dtype: str | None = None) -> int:
            return sum(tensor_bytes(t) for t in manifest.tensors if t.role == role and dtype in (None, t.dtype))

        unit = {role: total(role) for role in POOLED if total(role) or role == "pages"}
        # Float state is logits and hidden states. The integer state is small, and mostly untouched.
        return cls(manifest.limits, total("weight"), total("arena") + total("state", "float32"), unit)

    def units(self, tokens: int, states: int = 1) -> dict[Role, int]:
        """What one sequence of that length holds at most. A draft tree may reach into the page after its last."""
        limits = self.limits
        pages = -(-tokens // limits.page) + 1
        window = min(pages, -(-(limits.window + limits.rows) // limits.page) + 2)
        counts: dict[Role, int] = {"pages": pages, "window_pages": window, "recurrent": states}
        return {role: counts[role] for role in self.unit}

    def sequence(self, tokens: int, states: int = 1) -> int:
        return sum(count * self.unit[role] for role, count in self.units(tokens, states).items())


def plan_memory(manifest: Manifest, context: int | None, budget: int | None, gpu_free: int | None = None) -> MemoryPlan:
    """A `context` of None is the model's own, or as much of it as fits."""
    limits, footprint = manifest.limits, Footprint.of(manifest)
    if context and context > limits.context:
        raise GorgonError(f"context_window_size is {context}, but the model has {limits.context}; ask for no more")
    available = (budget or available_memory()) if gpu_free is None else _gpu_allowance(gpu_free, budget)
    room = available - footprint.weights - footprint.workspace
    if (needed := footprint.sequence(context or 1)) > room:
        terms = [-(-size // 10**6) for size in (footprint.weights, footprint.workspace, needed)]
        state = "K/V and state" if "recurrent" in footprint.unit else "K/V"
        kind, cure = "" if gpu_free is None else "of GPU memory ", "free some"
        if gpu_free is None or available == budget:
            cure = "raise max_memory"
        raise GorgonError(
            f"the model needs {sum(terms)} MB (weights {terms[0]} + workspace {terms[1]} + {state} {terms[2]}) and "
            f"{available // 10**6} MB {kind}are available; {cure}, shorten the context or use q4"
        )
    context = context or bisect_right(range(1, limits.context + 1), room, key=footprint.sequence)
    spare, typical = room - footprint.sequence(context), min(context, _TYPICAL_TOKENS)
    shares, most = footprint.units(typical, 1 + _CHECKPOINTS), footprint.units(context, 1 + _CHECKPOINTS)
    shares_bytes = footprint.sequence(typical, 1 + _CHECKPOINTS)
    if gpu_free is not None and not budget:  # a GPU's pools take their memory at once, used or not
        spare = min(spare // 2, _GPU_SEQUENCES * footprint.sequence(typical, 2))
    units, idle = {}, {}
    for role, least in footprint.units(context).items():
        units[role] = limits.sequences * most[role]
        if footprint.unit[role]:
            units[role] = min(units[role], least + spare * shares[role] // shares_bytes)
        idle[role] = max((budget or gpu_free or _IDLE_BYTES) // max(footprint.unit[role], _SMALLEST_UNIT), _FEWEST_IDLE)
    return MemoryPlan(context, units, idle)


def _gpu_allowance(free: int, budget: int | None) -> int:
    usable = max(free - _GPU_RESERVE - free // 50, 0)
    return min(budget or usable, usable)
