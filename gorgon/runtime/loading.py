"""Chooses a device for a model, and loads the model there."""

import logging
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import TypeAlias

from gorgon.errors import GorgonError
from gorgon.formats.backends import BACKENDS, CPU
from gorgon.formats.bundle import ModelFiles, is_bundle, open_bundle
from gorgon.formats.manifest import Manifest
from gorgon.runtime.backends import find_device
from gorgon.runtime.backends.base import Device, DeviceAbsent, Library
from gorgon.runtime.config import NO_DRAFT, EngineConfig, check_draft
from gorgon.runtime.scheduling.memory import MemoryPlan
from gorgon.support.files import expand_home

# Compiles and converts a model that is not a bundle. The runtime itself has no compiler.
Jit: TypeAlias = Callable[[EngineConfig, Device], ModelFiles]
# Decides how much of the device's memory the model takes, just before it is loaded.
Planner: TypeAlias = Callable[[EngineConfig, Device, Manifest], MemoryPlan]

_logger = logging.getLogger(__name__)
USEFUL_CONTEXT = 4096  # tokens; "auto" passes over a device that has room for fewer


@dataclass(frozen=True)
class LoadedModel:
    files: ModelFiles
    device: Device
    memory: MemoryPlan
    library: Library
    note: str  # names the device, and says why it is the CPU if the machine has another


def load_model(config: EngineConfig, jit: Jit, planner: Planner) -> LoadedModel:
    if is_bundle(config.model):
        return _load_bundle(config, planner)
    if config.device == "auto":
        return _load_on_best_device(config, jit, planner)
    device = find_device(config.device).probe()
    return _load(config, device, jit(config, device), planner)


def _load_on_best_device(config: EngineConfig, jit: Jit, planner: Planner) -> LoadedModel:
    """Tries the back ends in the registry's order, with the CPU as the last resort."""
    unused = []  # devices that the machine has, and that the user therefore expected to be used
    for device_class in _accelerators():
        try:
            device = device_class.probe()
            loaded = _load(config, device, jit(config, device), planner, least_context=USEFUL_CONTEXT)
            break
        except GorgonError as error:
            if not isinstance(error, DeviceAbsent):
                unused.append((device_class.kind, error))
    else:
        # If the fault was the model's, it comes up again here, before any device is blamed for it.
        loaded = load_model(replace(config, device=CPU), jit, planner)
        if unused:
            reasons = " and ".join(_cause(error) for _, error in unused)
            loaded = replace(loaded, note=f"{loaded.note}, since {reasons}")
    for kind, reason in unused:
        _logger.warning("leaving the %s unused: %s", kind, reason)
    return loaded


def _accelerators() -> list[type[Device]]:
    return [find_device(backend) for backend in BACKENDS if backend != CPU]


def _load_bundle(config: EngineConfig, planner: Planner) -> LoadedModel:
    """A bundle runs only on the back end that it was compiled for."""
    folder = expand_home(config.model)
    files = open_bundle(folder)
    _check_settings_fit(config, files)
    backend = files.manifest.backend
    device_class = find_device(backend)
    if config.device not in ("auto", backend):
        raise GorgonError(
            f"the bundle {folder} is compiled for {device_class.kind}s, and the device asked for is {config.device}; "
            "ask for the other, or make a bundle with "
            f"`gorgon compile --target {find_device(config.device).compile_target}`"
        )
    try:
        device = device_class.probe()
    except GorgonError as error:
        raise GorgonError(
            f"the bundle {folder} needs a {device_class.kind}, but {_cause(error)}; "
            f"compile it with `--target {find_device(CPU).compile_target}`"
        ) from error
    loaded = _load(config, device, files, planner)
    if backend == CPU and config.device == "auto" and any(other.is_installed() for other in _accelerators()):
        return replace(loaded, note=f"{loaded.note}, since the bundle is compiled for CPUs")
    return loaded


def _check_settings_fit(config: EngineConfig, bundle: ModelFiles) -> None:
    manifest = bundle.manifest
    speculation = manifest.drafter.speculation if manifest.drafter else "lookup"
    has_quantization = config.quantization in ("auto", manifest.quantization)
    has_speculation = config.speculation in ("auto", "off", "lookup", speculation)
    if config.draft not in (None, NO_DRAFT) or not (has_quantization and has_speculation):
        raise GorgonError(
            f"the bundle {bundle.library.parent} is fixed at {manifest.quantization} with {speculation} speculation; "
            "leave out quantization, speculation and draft, or run `gorgon compile` with them"
        )
    if config.kv_cache not in ("auto", manifest.kv_format):
        raise GorgonError(
            f"the bundle {bundle.library.parent} keeps K/V as {manifest.kv_format}; "
            "leave out kv_cache, or run `gorgon compile` with it"
        )
    if config.adapter is not None:
        raise GorgonError(
            f"the bundle {bundle.library.parent} has converted weights, into which no adapter can be merged; "
            "give its checkpoint, or run `gorgon compile` with --adapter"
        )
    check_draft(config.speculation, config.draft)


def _load(
    config: EngineConfig, device: Device, files: ModelFiles, planner: Planner, least_context: int = 1
) -> LoadedModel:
    """`least_context` applies only if the user has chosen neither the context nor the memory."""
    memory = planner(config, device, files.manifest)
    if memory.shortened and memory.context < least_context and not config.max_memory:
        raise GorgonError(
            f"{device.name} has room for only {memory.context} tokens; set context_window_size to accept that"
        )
    library = device.load(files, memory, config.threads)
    library.encoder_refusal = memory.encoder_refusal
    if not files.manifest.generates:
        try:
            library.load_encoder()
        except BaseException:
            library.close()
            raise
    return LoadedModel(files, device, memory, library, device.describe(memory))


def _cause(error: GorgonError) -> str:
    """Returns the message without its cure."""
    return str(error).partition(";")[0]
