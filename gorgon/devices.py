"""Chooses between the CPU and a GPU, and loads a model there."""

import os
import sys
from dataclasses import dataclass, replace

from gorgon.errors import GorgonError
from gorgon.packaging.bundle import is_bundle
from gorgon.packaging.jit.build import check_choice
from gorgon.packaging.jit.loading import model_files
from gorgon.runtime.backends.base import Library
from gorgon.runtime.backends.cpu.library import CpuLibrary, ModelFiles
from gorgon.runtime.backends.cuda.driver import CudaError, Gpu, NoDriver, find_gpu
from gorgon.runtime.backends.cuda.library import CudaLibrary
from gorgon.runtime.scheduling.memory import Footprint, MemoryPlan, plan_memory

DEVICES = ("auto", "cpu", "cuda")
_USEFUL_CONTEXT = 4096  # unasked, a GPU with room for less is left unused


@dataclass(frozen=True)
class Loaded:
    files: ModelFiles
    memory: MemoryPlan
    library: Library
    note: str  # names the device, and why it is the CPU if that was not asked for


def chosen_device(device: str) -> str:
    """GORGON_DEVICE stands in for "auto"."""
    check_choice("device", device, DEVICES)
    if device == "auto" and (device := os.environ.get("GORGON_DEVICE") or device):
        check_choice("GORGON_DEVICE", device, DEVICES)
    return device


def load_model(
    model: str | os.PathLike[str],
    quantization: str,
    speculation: str,
    draft: str | os.PathLike[str] | None,
    device: str,
    threads: int,
    context: int | None,
    budget: int | None,
) -> Loaded:
    def files(gpu: Gpu | None = None) -> ModelFiles:
        return model_files(model, quantization, speculation, draft, gpu)

    if is_bundle(model):
        return _load_bundle(files(), device, threads, context, budget)
    if device == "cpu":
        return _on_cpu(files(), threads, context, budget)
    try:
        gpu = find_gpu()
        return _on_gpu(gpu, files(gpu), context, budget, least_context=1 if device == "cuda" else _USEFUL_CONTEXT)
    except GorgonError as error:
        if device == "cuda":
            raise
        has_driver, reason = not isinstance(error, NoDriver), str(error)
    # If the fault was the model's, it comes up again here.
    loaded = _on_cpu(files(), threads, context, budget)
    note = f"{loaded.note}, since {reason.partition(';')[0]}"
    if has_driver:  # then a GPU was likely expected
        print(f"note: leaving the GPU unused: {reason}", file=sys.stderr)
    return replace(loaded, note=note)


def _load_bundle(files: ModelFiles, device: str, threads: int, context: int | None, budget: int | None) -> Loaded:
    for_gpu, folder = files.manifest.for_gpu, files.library.parent
    if device == ("cpu" if for_gpu else "cuda"):
        kind, target = ("GPUs", "host") if for_gpu else ("CPUs", "cuda")
        raise GorgonError(
            f"the bundle {folder} is compiled for {kind}, and the device asked for is {device}; "
            f"ask for the other, or make a bundle with `gorgon compile --target {target}`"
        )
    if not for_gpu:
        loaded = _on_cpu(files, threads, context, budget)
        return replace(loaded, note=f"{loaded.note}, since the bundle is compiled for CPUs")
    try:
        gpu = find_gpu()
    except GorgonError as error:
        cause = str(error).partition(";")[0]
        raise GorgonError(f"the bundle {folder} needs a GPU, but {cause}; compile it with `--target host`") from error
    return _on_gpu(gpu, files, context, budget)


def _on_cpu(files: ModelFiles, threads: int, context: int | None, budget: int | None) -> Loaded:
    memory = plan_memory(files.manifest, context, budget)
    return Loaded(files, memory, CpuLibrary(files, threads, memory.units), "the CPU")


def _on_gpu(gpu: Gpu, files: ModelFiles, context: int | None, budget: int | None, least_context: int = 1) -> Loaded:
    memory, whole = plan_memory(files.manifest, context, budget, gpu.free_memory()), files.manifest.limits.context
    note = gpu.name if context or memory.context == whole else f"{gpu.name}, with room for {memory.context} tokens"
    if not (context or budget) and memory.context < min(least_context, whole):
        raise GorgonError(
            f"{gpu.name} has room for only {memory.context} tokens; set context_window_size to accept that"
        )
    try:
        return Loaded(files, memory, CudaLibrary(gpu, files, memory.units), note)
    except CudaError as error:
        if not error.out_of_memory:
            raise
        footprint = Footprint.of(files.manifest)
        pools = sum(count * footprint.unit[role] for role, count in memory.units.items())
        terms = [-(-size // 10**6) for size in (footprint.weights, footprint.workspace, pools)]
        raise GorgonError(
            f"{gpu.name} ran out of memory while loading {sum(terms)} MB (weights {terms[0]} + workspace {terms[1]} + "
            f"K/V and state {terms[2]}); lower max_memory, or stop what else uses the GPU"
        ) from error
