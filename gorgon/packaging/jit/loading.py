"""From a model's name to its files and their measured costs: a bundle as it is, anything else through the JIT."""

import json
import os
from dataclasses import asdict, replace
from pathlib import Path

from gorgon.compiler.backends.cpu.platforms import CUDA
from gorgon.errors import GorgonError
from gorgon.formats.manifest import WEIGHT_FILES, Manifest
from gorgon.formats.records import from_known_fields
from gorgon.packaging.bundle import is_bundle, open_bundle, weight_origins
from gorgon.packaging.jit.build import Plan, check_tools
from gorgon.packaging.jit.cache import Cache, JitPolicy, file_sha256
from gorgon.runtime.backends.base import Library
from gorgon.runtime.backends.cpu.library import ModelFiles
from gorgon.runtime.backends.cuda.driver import Gpu
from gorgon.runtime.backends.cuda.library import CudaLibrary
from gorgon.runtime.speculation.costs import Costs, measure_costs
from gorgon.support.files import expand_home, read_json
from gorgon.support.host import cpu_features
from gorgon.support.progress import stage

_MEASURING_ATTEMPTS = 3


def model_files(
    model: str | os.PathLike[str],
    quantization: str,
    speculation: str,
    draft: str | os.PathLike[str] | None,
    gpu: Gpu | None = None,
) -> ModelFiles:
    if is_bundle(model):
        return _bundle_files(expand_home(model), quantization, speculation, draft)
    cache = Cache()
    check_tools(model, cache, gpu.driver_major if gpu else None)
    plan = Plan.make(model, quantization, speculation, draft, "portable" if gpu else None)
    if gpu:
        plan = replace(plan, request=plan.request.for_gpu((gpu.best_variant(CUDA.isas) or "",), gpu.driver_major))
    folder = plan.library(cache)
    manifest = Manifest.read(folder)
    weights = tuple(plan.weights(cache, manifest, origin) for origin in weight_origins(manifest))
    return ModelFiles(plan.name, manifest, folder / manifest.library_file, weights, plan.text(cache))


def _bundle_files(folder: Path, quantization: str, speculation: str, draft: object) -> ModelFiles:
    manifest = open_bundle(folder)
    drafter = manifest.drafter.speculation if manifest.drafter else "lookup"
    fits = quantization in ("auto", manifest.quantization) and speculation in ("auto", "off", "lookup", drafter)
    if draft is not None or not fits:
        raise GorgonError(
            f"the bundle {folder} is fixed at {manifest.quantization} with {drafter} speculation; "
            "leave out quantization, speculation and draft, or run `gorgon compile` with them"
        )
    weights = tuple(folder / WEIGHT_FILES[origin] for origin in weight_origins(manifest))
    return ModelFiles(manifest.model, manifest, folder / manifest.library_file, weights, folder)


def device_costs(files: ModelFiles, library: Library, threads: int, context: int) -> Costs:
    """Measured once per library, variant and thread count or GPU, or on every load where the cache cannot be used.

    A measurement that other work disturbed serves only its own load, unless the machine is never quiet.
    """
    cache, measured = Cache(), False

    def build(folder: Path) -> None:
        nonlocal measured
        with stage("Measuring this device"):
            (folder / "costs.json").write_text(json.dumps(asdict(measure_costs(library, context))))
        measured = True

    runs_on = library.gpu.name if isinstance(library, CudaLibrary) else f"{threads} threads"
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
