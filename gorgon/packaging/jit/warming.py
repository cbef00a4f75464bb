"""Has the learned drafter warmed once for each model, for a first load, a bundle or an app."""

import logging
import math
import os
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

from gorgon.cache import Cache
from gorgon.compiler.backends import find_target
from gorgon.errors import GorgonError
from gorgon.formats.backends import CPU
from gorgon.formats.bundle import ModelFiles
from gorgon.formats.embedder import stored_tasks
from gorgon.formats.learned import LEARNED_FILE, LEARNED_VERSION
from gorgon.formats.manifest import Manifest
from gorgon.formats.state import LEARNING
from gorgon.packaging.jit.build import ModelBuild
from gorgon.runtime.backends import find_device
from gorgon.runtime.backends.base import Device
from gorgon.runtime.config import EngineConfig
from gorgon.runtime.speculation.warming import warm
from gorgon.support.progress import stage

_logger = logging.getLogger(__name__)
_VARIABLE = "GORGON_WARM_SECONDS"
_LOAD_SECONDS = 8.0  # the step that is under way then still has to end
_APP_SECONDS = 60.0  # which one developer spends for all of the app's users


def warmed_for_load(
    plan: ModelBuild, files: ModelFiles, device: Device, config: EngineConfig, cache: Cache
) -> Path | None:
    def run(path: Path, seconds: float) -> None:
        warm(files, device, path, seconds, config.threads, config.max_memory)

    learns = config.speculation == "auto" and "generate" in stored_tasks(files.text)
    return _cached(plan, _LOAD_SECONDS, cache, run) if learns else None


def warmed_for_app(plan: ModelBuild, cache: Cache) -> Path | None:
    """The app's own library may be for another machine, so this runs one for the host, on the same weights."""

    def run(path: Path, seconds: float) -> None:
        host = replace(plan, request=replace(plan.request, target=find_target("host"))).with_drafter(None)
        folder = host.library(cache)
        manifest = Manifest.read(folder)
        weights = (host.weights(cache, manifest, "target"),)
        files = ModelFiles(host.name, manifest, folder / manifest.library_file, weights, host.text(cache))
        warm(files, find_device(CPU).probe(), path, seconds)

    return _cached(plan, _APP_SECONDS, cache, run)


def warm_bundle(files: ModelFiles) -> None:
    """Adds the file to a bundle that is being written, if this machine can run it."""
    learns = LEARNING in files.manifest.capabilities and "generate" in stored_tasks(files.text)
    if learns and (seconds := _seconds(_LOAD_SECONDS)):
        try:
            device = find_device(files.manifest.backend).probe()
            with stage(f"Warming the drafter of {files.name}"):
                warm(files, device, files.text / LEARNED_FILE, seconds)
        except GorgonError as error:
            _logger.info("the bundle's learned drafter starts cold: %s", error)


def _cached(plan: ModelBuild, usual_seconds: float, cache: Cache, run: Callable[[Path, float], None]) -> Path | None:
    """A cold drafter only costs some speed, so a failure is no reason to stop."""
    seconds = _seconds(usual_seconds)
    if not seconds:
        return None

    def build(folder: Path) -> None:
        with stage(f"Warming the drafter of {plan.name}"):
            run(folder / LEARNED_FILE, seconds)

    key = {"weights": plan.checkpoints["target"].fingerprint(), "version": LEARNED_VERSION, "seconds": seconds}
    try:
        return cache.obtain("learned", key, plan.name, build) / LEARNED_FILE
    except GorgonError as error:
        _logger.info("the learned drafter starts cold: %s", error)
        return None


def _seconds(usual: float) -> float:
    given = os.environ.get(_VARIABLE) or usual
    try:
        if 0 <= float(given) < math.inf:
            return float(given)
    except ValueError:
        pass
    raise GorgonError(f"{_VARIABLE} is {given!r}; set it to a number of seconds, or to 0 for no warming")
