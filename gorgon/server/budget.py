"""One budget of memory for several engines."""

import ctypes
import gc
import sys
import threading
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

from gorgon.engine import Engine
from gorgon.formats.manifest import Manifest
from gorgon.runtime.backends.base import Device, Library
from gorgon.runtime.config import EngineConfig
from gorgon.runtime.scheduling.memory import Footprint, MemoryPlan, MemoryPolicy, budget_share, plan_memory


@dataclass(frozen=True)
class Claim:
    """The memory that a model may fill on a device, in bytes."""

    backend: str
    budget: int  # of all the models there
    most: int
    footprint: Footprint
    reserved: bool  # it takes the most from the start, used or not

    def touched(self, engine: Engine) -> int:
        """Returns what the engine holds now. That cannot grow while it has no requests."""
        if self.reserved:
            return self.most
        pools = engine.internals.scheduler.allocator.pools
        blocks = {role: pool.touched for role, pool in pools.items()}
        tower = self.footprint.tower if engine.internals.library.encoder_is_loaded else 0
        return self.footprint.fixed + tower + self.footprint.pool_bytes(blocks)


class Budget:
    """Each device has `max_memory`, or else what was free before the first model came."""

    def __init__(self, models: int) -> None:
        self._models = models
        self._policies: dict[str, MemoryPolicy] = {}  # by back end

    def plan(self, config: EngineConfig, device: Device, manifest: Manifest) -> tuple[MemoryPlan, Claim]:
        """Fits a model into its share of the budget. Raises if even the whole budget is too small."""
        whole = self._policies.setdefault(device.backend, device.memory_policy(config.max_memory))
        footprint = Footprint.of(manifest)
        share = budget_share(footprint, config.context_window_size, whole.available, self._models)
        plan = plan_memory(
            manifest, config.context_window_size, replace(whole, available=share, typical_sequences=None)
        )
        most = footprint.fixed + footprint.pool_bytes(plan.blocks) + (0 if plan.encoder_refusal else footprint.tower)
        reserved = device.reserves_memory or whole.typical_sequences is not None  # the latter under `ulimit -v`
        reserved |= not manifest.generates  # an encoder has no pools that could be left untouched
        return plan, Claim(device.backend, whole.available, most, footprint, reserved)


class BudgetedEngine(Engine):
    """An engine that waits, once its files are ready, until there is room for it."""

    def __init__(self, model: str, budget: Budget, await_room: Callable[[Claim], None], **options: Any) -> None:
        self._budget = budget
        self._await_room = await_room
        super().__init__(model, **options)

    @property
    def library(self) -> Library:
        return self._library

    def _plan_memory(self, config: EngineConfig, device: Device, manifest: Manifest) -> MemoryPlan:
        plan, claim = self._budget.plan(config, device, manifest)
        self._await_room(claim)
        return plan


class Turns:
    """Lets engines that each want most of the cores step in turn, since their threads spin while they wait for work."""

    def __init__(self) -> None:
        self._next = threading.Lock()  # held by the one that waits, so that the last to step cannot overtake it
        self._stepping = threading.Lock()

    def __enter__(self) -> None:
        with self._next:
            self._stepping.acquire()

    def __exit__(self, *exception: object) -> None:
        self._stepping.release()


def trim_heap() -> None:
    """Gives the system back what closed engines held on the heap, such as their tokenizers."""
    gc.collect()
    if sys.platform == "linux" and (trim := getattr(ctypes.CDLL(None), "malloc_trim", None)):  # only glibc has it
        trim(0)
