"""Runs a model whose source has gone, from the entries that an earlier load of it left in the JIT cache."""

import logging
import os
from dataclasses import replace
from functools import partial
from pathlib import Path

from gorgon.cache import Cache, JitPolicy
from gorgon.checkpoints.sources import Source, find_source, is_gone, own_path, spellings_of
from gorgon.compiler.request import LibraryRequest
from gorgon.errors import GorgonError
from gorgon.formats.backends import Target
from gorgon.formats.bundle import ModelFiles
from gorgon.formats.manifest import Manifest
from gorgon.packaging.jit.build import check_settings, obtain_library
from gorgon.packaging.jit.loads import FOUND_ROLE, WEIGHT_ROLES, Load, entry_of, read_loads
from gorgon.packaging.jit.recording import recipes_digest, source_names
from gorgon.runtime.config import NO_DRAFT, EngineConfig, check_draft

_logger = logging.getLogger(__name__)


def converted_files(config: EngineConfig, target: Target, cache: Cache) -> ModelFiles | None:
    """Returns None if the usual load should go ahead: the sources are there, or have to be fetched."""
    names = source_names(config)
    gone = [name for name in names.values() if is_gone(name)]
    if not gone or cache.policy not in (JitPolicy.ON, JitPolicy.READONLY):
        return None
    check_settings(config.quantization, config.speculation, config.kv_cache)
    check_draft(config.speculation, config.draft)
    loads = loads_of(config, cache)
    fitting = [load for load in loads if _has_the_weights(load, config, target) and _has_the_drafter(load, config)]
    for load in sorted(fitting, key=lambda load: _distance(load, config, target)):
        if load.has_its_weights(cache) and (files := _files(load, config, target, cache)):
            _logger.info("Running from converted weights, since %s is no longer on disk", gone[0])
            return files
    _explain_miss([load for load in loads if load.has_its_weights(cache)], gone)
    return None


def loads_of(config: EngineConfig, cache: Cache) -> list[Load]:
    """Returns the loads of the named model. A link or a folder that is gone may have led to several in turn."""
    loads = [load for load in read_loads(cache) if _is_named(load.sources["model"], config.model)]
    for role, name in (("model", config.model), ("adapter", config.adapter)):
        sources = [load.sources[role] for load in loads if name and _is_named(load.sources.get(role), name)]
        names = sorted({source.name for source in sources})
        if name and len(names) > 1 and len({source.version for source in sources}) > 1:
            own = own_path(name)
            if own not in names:
                raise GorgonError(f"{name} is gone, and has stood for several models; give one of {', '.join(names)}")
            loads = [load for load in loads if role not in load.sources or load.sources[role].name == own]
    return loads


def _is_named(source: Source | None, name: str | os.PathLike[str] | None) -> bool:
    if source is None or not name:
        return source is None and not name
    found = find_source(name)
    return found.name == source.name if found else not spellings_of(name).isdisjoint(source.spellings)


def _is_unchanged(source: Source | None) -> bool:
    found = find_source(source.name) if source else None
    if source is None or found is None:
        return True
    return (found.version, found.text_version) == (source.version, source.text_version)


def _changed_sources(load: Load) -> list[Source]:
    """Returns the sources of the weights that are still there, and are no longer what was converted."""
    sources = [load.sources[role] for role in WEIGHT_ROLES if role in load.sources]
    own = [source for source in sources if source.commit is None]
    # What was merged with a deleted file cannot follow a branch to its next commit, so it stays at its own.
    is_last_copy = any(is_gone(source.name) for source in own)
    return [source for source in (own if is_last_copy else sources) if not _is_unchanged(source)]


def _has_the_weights(load: Load, config: EngineConfig, target: Target) -> bool:
    def resolved(quantization: str) -> str | None:
        return load.default_quantization if quantization == "auto" else quantization

    return (
        load.settings["device"] == target.backend
        and resolved(config.quantization) == resolved(load.settings["quantization"])
        and _is_named(load.sources.get("adapter"), config.adapter)
        and not _changed_sources(load)
    )


def _has_the_drafter(load: Load, config: EngineConfig) -> bool:
    """As with a bundle, any drafter or none will do unless one is asked for, since the answers are the same."""
    if config.draft in (None, NO_DRAFT):
        return True
    drafter = load.sources.get("draft") or load.sources.get(FOUND_ROLE)
    return _is_named(drafter, config.draft) and _is_unchanged(drafter)


def _distance(load: Load, config: EngineConfig, target: Target) -> tuple[bool, ...]:
    """Puts first the loads with the right drafter, and among those the ones that need no compiling."""
    wants_drafter = config.speculation not in ("off", "lookup") and config.draft != NO_DRAFT
    return (
        wants_drafter and not load.drafter_name,
        wants_drafter and ("draft" in load.sources) != bool(config.draft),
        not _has_the_library(load, config, target),
        load.settings["speculation"] != config.speculation,
        bool(load.drafter_name) != wants_drafter,
    )


def _has_the_library(load: Load, config: EngineConfig, target: Target) -> bool:
    return load.target == repr(target) and load.settings["kv_cache"] == config.kv_cache


def _files(load: Load, config: EngineConfig, target: Target, cache: Cache) -> ModelFiles | None:
    if not (_has_the_library(load, config, target) and cache.is_sound(load.library)):
        recompiled = _recompiled(load, config, target, cache)
        if recompiled is None:
            return None
        load = recompiled
    folder = cache.folder / load.library
    try:
        manifest = replace(Manifest.read(folder), drafter_name=load.drafter_name)
    except GorgonError:  # a later release made it
        return None
    if config.speculation not in ("auto", "off", "lookup", manifest.drafter and manifest.drafter.speculation):
        return None
    weights = tuple(cache.folder / path for path in load.weights)
    learned = cache.folder / load.learned if load.learned and cache.is_sound(entry_of(load.learned)) else None
    vision = partial(_vision_weights, load, cache) if manifest.sees_images else None
    text = cache.folder / load.text
    return ModelFiles(load.title, manifest, folder / manifest.library_file, weights, text, learned, vision)


def _vision_weights(load: Load, cache: Cache) -> Path:
    if load.vision and cache.is_sound(entry_of(load.vision)):
        return cache.folder / load.vision
    raise GorgonError(
        f"the source of {load.model} is gone, and its weights for images are not converted; "
        "put it back, or download it again after `gorgon models rm`"
    )


def _recompiled(load: Load, config: EngineConfig, target: Target, cache: Cache) -> Load | None:
    """A library needs only the config, so another K/V format or instruction set can do with the same weights."""
    try:
        request = replace(LibraryRequest.from_json(load.request), kv_cache=config.kv_cache, target=target)
    except (TypeError, LookupError):  # another release wrote it
        return None
    folder = obtain_library(load.title, request, cache)
    if recipes_digest(Manifest.read(folder)) != load.recipes:
        return None
    settings = {**load.settings, "kv_cache": config.kv_cache}
    load = replace(load, settings=settings, target=repr(target), request=request.to_json(), library=folder.name)
    if cache.policy is JitPolicy.ON:
        load.write(cache)
    return load


def _explain_miss(loads: list[Load], gone: list[str | os.PathLike[str]]) -> None:
    """Refuses settings that need a file which the user has deleted, and announces a second download."""
    for name in gone:
        source = next((source for load in loads for source in load.named_sources() if _is_named(source, name)), None)
        if source is None:
            continue
        if kept := " or ".join(dict.fromkeys(_describe(load) for load in loads if not _changed_sources(load))):
            refusal = f"these settings need it; put it back, or ask for what is converted: {kept}"
            reason = f"converted is: {kept}"
        else:
            reason = f"{_changed_sources(loads[0])[0].name} has changed since it was converted"
            refusal = f"{reason}; put it back"
        if source.commit is None:
            raise GorgonError(f"{source.name} is gone, and {refusal}")
        _logger.warning("these settings need %s to be downloaded again; %s", source.name, reason)


def _describe(load: Load) -> str:
    settings = load.settings
    shown = [f"{name}={settings[name]}" for name in ("quantization", "device", "adapter", "draft") if settings[name]]
    return f"({', '.join(shown)})"
