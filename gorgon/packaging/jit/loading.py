"""Gives the engine the files of a model that is not a bundle, through the JIT cache."""

from dataclasses import replace
from pathlib import Path

from gorgon.cache import Cache, watching
from gorgon.compiler.backends import find_backend
from gorgon.formats.bundle import ModelFiles, weight_origins
from gorgon.formats.manifest import Manifest
from gorgon.packaging.jit.build import ModelBuild, NoRoomForDrafter, check_tools
from gorgon.packaging.jit.choice import DrafterChoice
from gorgon.packaging.jit.recording import record_load, record_vision
from gorgon.packaging.jit.sourceless import converted_files
from gorgon.packaging.jit.vision import vision_weights
from gorgon.packaging.jit.warming import warmed_for_load
from gorgon.runtime.backends.base import Device
from gorgon.runtime.config import EngineConfig
from gorgon.runtime.loading import USEFUL_CONTEXT
from gorgon.runtime.scheduling.memory import Footprint, megabytes
from gorgon.runtime.tensors import tensor_bytes


def model_files(config: EngineConfig, device: Device) -> ModelFiles:
    """Compiles the model for the device and converts its weights, as far as the cache lacks them."""
    cache = Cache()
    target = device.target(find_backend(device.backend).variants)
    if converted := converted_files(config, target, cache):
        return converted
    check_tools(config.model, cache, target)

    def prepare(plan: ModelBuild) -> tuple[ModelBuild, ModelFiles]:
        folder = plan.library(cache)
        manifest = replace(Manifest.read(folder), drafter_name=plan.drafter_name)
        if plan.drafter and plan.drafter.optional:
            _check_room(plan.drafter, manifest, config, device)
        weights = tuple(plan.weights(cache, manifest, origin) for origin in weight_origins(manifest))
        return plan, ModelFiles(plan.name, manifest, folder / manifest.library_file, weights, plan.text(cache))

    with watching() as asked:
        best = ModelBuild.make(
            config.model,
            config.quantization,
            config.speculation,
            config.draft,
            target,
            cache=cache,
            adapter=config.adapter,
            kv_cache=config.kv_cache,
        )
        plan, files = best.attempt(prepare)
        files = replace(files, learned=warmed_for_load(plan, files, device, config, cache))
    load = record_load(config, plan, files, cache, asked)
    if not files.manifest.sees_images:
        return files
    model = plan.checkpoints["target"]

    def vision() -> Path:
        weights = vision_weights(model, files.manifest, cache)
        if load:
            record_vision(load, weights, cache)
        return weights

    return replace(files, vision=vision)


def _check_room(drafter: DrafterChoice, manifest: Manifest, config: EngineConfig, device: Device) -> None:
    """Refuses a drafter that takes memory which the model needs."""
    available = device.memory_policy(config.max_memory).available
    own = {recipe.name for recipe in manifest.recipes if recipe.file == "target"}
    if sum(tensor_bytes(spec) for spec in manifest.tensors if spec.name in own) > available:
        return  # the model cannot load anyway, so compiling it again would only delay the error
    # Heads are too small for their loss to lengthen the context much, but a published drafter may not be.
    context = config.context_window_size or (USEFUL_CONTEXT if drafter.from_catalogue else 1)
    context = min(context, manifest.limits.context)
    footprint = Footprint.of(manifest)
    needed = footprint.weights + footprint.workspace + footprint.sequence(context)
    if needed > available:
        raise NoRoomForDrafter(
            f"with it the model needs {megabytes(needed)} MB of memory, which is more than it may have"
        )
