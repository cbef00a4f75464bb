"""Gives the engine the files of a model that is not a bundle, and a library's measured costs, through the JIT cache."""

import json
from dataclasses import asdict
from pathlib import Path

from gorgon.compiler.backends import find_backend
from gorgon.errors import GorgonError
from gorgon.formats.bundle import ModelFiles, weight_origins
from gorgon.formats.manifest import Manifest
from gorgon.formats.records import from_known_fields
from gorgon.packaging.jit.build import ModelBuild, check_tools
from gorgon.packaging.jit.cache import Cache, JitPolicy
from gorgon.runtime.backends.base import Device, Library
from gorgon.runtime.config import EngineConfig
from gorgon.runtime.speculation.costs import Costs, measure_costs
from gorgon.support.files import file_sha256, read_json
from gorgon.support.host import cpu_features
from gorgon.support.progress import stage

_MEASURING_ATTEMPTS = 3


def model_files(config: EngineConfig, device: Device) -> ModelFiles:
    """Compiles the model for the device and converts its weights, as far as the cache lacks them."""
    cache = Cache()
    target = device.target(find_backend(device.backend).variants)
    check_tools(config.model, cache, target)
    plan = ModelBuild.make(config.model, config.quantization, config.speculation, config.draft, target)
    folder = plan.library(cache)
    manifest = Manifest.read(folder)
    weights = tuple(plan.weights(cache, manifest, origin) for origin in weight_origins(manifest))
    return ModelFiles(plan.name, manifest, folder / manifest.library_file, weights, plan.text(cache))


def device_costs(files: ModelFiles, library: Library, runs_on: str, context: int) -> Costs:
    """Measured once per library, variant and thread count or GPU, or on every load where the cache cannot be used.

    A measurement that other work disturbed serves only its own load, unless the machine is never quiet.
    """
    cache, measured = Cache(), False

    def build(folder: Path) -> None:
        nonlocal measured
        with stage("Measuring this device"):
            (folder / "costs.json").write_text(json.dumps(asdict(measure_costs(library, context))))
        measured = True

    device = {"isa": library.isa, "on": runs_on, "cpu": sorted(cpu_features()), "context": min(context, 2048)}
    key, label = {"library": file_sha256(files.library), **device}, f"{files.name} ({runs_on})"
    try:
        for attempt in range(_MEASURING_ATTEMPTS):
            folder = cache.obtain("costs", {**key, "attempt": attempt}, label, build)
            costs = from_known_fields(Costs, read_json(folder / "costs.json"))
            if costs.steady or measured or cache.policy is JitPolicy.READONLY:
                break
    except GorgonError:
        return measure_costs(library, context)
    return costs
