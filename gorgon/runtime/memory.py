"""Fits the context and the number of K/V pages to a memory budget."""

from dataclasses import dataclass

from gorgon.errors import GorgonError
from gorgon.host import available_memory
from gorgon.manifest import Manifest
from gorgon.runtime.library import tensor_bytes

_IDLE_BYTES = 96 * 2**20  # of pages kept for later prompts, unless a budget allows more


@dataclass(frozen=True)
class MemoryPlan:
    context: int
    pages: int
    idle_pages: int


def plan_memory(manifest: Manifest, context: int | None, budget: int | None) -> MemoryPlan:
    """A `context` of None is the model's own, or as much of it as fits."""
    limits = manifest.limits
    if context and context > limits.context:
        raise GorgonError(f"context_window_size is {context}, but the model has {limits.context}; ask for no more")
    weights, page, work = (
        sum(tensor_bytes(spec) for spec in manifest.tensors if spec.role == role)
        for role in ("weight", "pages", "arena")
    )
    # Logits and hidden states. The integer state is small, and mostly untouched.
    work += sum(tensor_bytes(spec) for spec in manifest.tensors if (spec.role, spec.dtype) == ("state", "float32"))
    available = budget or available_memory()
    spare = 1  # a draft tree may reach into the page after a sequence's last
    fitting = (available - weights - work) // max(page, 1)
    needed = -(-(context or 1) // limits.page) + spare
    if fitting < needed:
        terms = [-(-size // 10**6) for size in (weights, work, needed * page)]
        raise GorgonError(
            f"the model needs {sum(terms)} MB (weights {terms[0]} + workspace {terms[1]} + K/V {terms[2]}) and "
            f"{available // 10**6} MB are available; raise max_memory, shorten the context or use q4"
        )
    context = context or min(limits.context, (fitting - spare) * limits.page)
    pages = min(fitting, limits.sequences * (-(-context // limits.page) + spare))
    return MemoryPlan(context, pages, pages if budget else _IDLE_BYTES // max(page, 1))
