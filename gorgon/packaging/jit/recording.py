"""Records a load, so that it can be listed, and done again without its sources."""

import os
from dataclasses import replace
from pathlib import Path
from typing import Any

from gorgon.cache import Cache, JitPolicy
from gorgon.checkpoints.adapters import base_of, is_adapter
from gorgon.checkpoints.derived import digest_of
from gorgon.checkpoints.sources import Source, find_source
from gorgon.compiler.request import SOURCE_PACKAGES
from gorgon.errors import GorgonError
from gorgon.formats.bundle import ModelFiles
from gorgon.formats.manifest import Manifest
from gorgon.packaging.jit.build import ModelBuild
from gorgon.packaging.jit.loads import FOUND_ROLE, Load, load_path, read_load
from gorgon.packaging.jit.stale import CONVERTER_PACKAGES, drop_stale_loads
from gorgon.runtime.config import NO_DRAFT, EngineConfig
from gorgon.support.sources import source_digest

# The kinds of entries that a record lists by their role, or that are about other things than one model.
_NOT_DERIVED = ("library-", "weights-", "learned-", "note-")


def source_names(config: EngineConfig) -> dict[str, str | os.PathLike[str]]:
    """Returns the names of the sources that the settings call for, by role."""
    names = {"model": config.model, "adapter": config.adapter, "draft": config.draft != NO_DRAFT and config.draft}
    if (model := find_source(config.model)) and is_adapter(place := Path(model.place)):
        try:
            names["base"] = base_of(place)
        except GorgonError:  # its folder has gone
            names["base"] = f"the base of {place}"
    return {role: name for role, name in names.items() if name}


def recipes_digest(manifest: Manifest) -> str:
    """A vision tower is no part of it, so a model whose source has gone keeps its text when Gorgon learns the tower."""
    return digest_of(repr(tuple(recipe for recipe in manifest.recipes if recipe.file != "vision")))


def record_load(
    config: EngineConfig, plan: ModelBuild, files: ModelFiles, cache: Cache, asked: set[Path]
) -> Load | None:
    """`asked` holds all the entries that the load has asked for. Returns the record, if the cache keeps one."""
    sources = _sources(config, plan)
    if sources is None or cache.policy not in (JitPolicy.ON, JitPolicy.REDO):
        return None
    model = plan.checkpoints["target"]
    settings = {
        "quantization": config.quantization,
        "speculation": config.speculation,
        "draft": sources["draft"].name if "draft" in sources else config.draft and NO_DRAFT,
        "adapter": sources["adapter"].name if "adapter" in sources else None,
        "kv_cache": config.kv_cache,
        "device": plan.request.target.backend,
    }
    target = repr(plan.request.target)
    earlier = read_load(load_path(cache, sources["model"].name, settings, target))

    def relative(path: Path) -> str:
        return path.relative_to(cache.folder).as_posix()

    sources = {role: _with_spellings(source, earlier, role) for role, source in sources.items()}
    derived = {entry.name for entry in asked if not entry.name.startswith(_NOT_DERIVED)}
    converter = source_digest(*CONVERTER_PACKAGES)
    vision = None
    if earlier and (earlier.sources, earlier.converter) == (sources, converter):
        derived.update(earlier.derived)  # a first load asks for more than later ones
        vision = earlier.vision
    fields: dict[str, Any] = {
        "sources": sources,
        "derived": sorted(derived),
        "library": relative(files.library.parent),
        "weights": [relative(path) for path in files.weights],
        "text": relative(files.text),
        "learned": files.learned and relative(files.learned),
        "sees_images": files.manifest.sees_images,
        "vision": vision,
    }
    if earlier and replace(earlier, **fields) == earlier:
        return earlier
    load = Load(
        title=files.name,
        drafter_name=plan.drafter_name,
        settings=settings,
        default_quantization=None if model.stored_as else model.default_quantization,
        target=target,
        request=plan.request.to_json(),
        recipes=recipes_digest(files.manifest),
        fingerprint=model.fingerprint(),
        converter=converter,
        compiler=source_digest(*SOURCE_PACKAGES),
        **fields,
    )
    load.write(cache)
    drop_stale_loads(cache, load, earlier)
    return load


def record_vision(load: Load, weights: Path, cache: Cache) -> None:
    """Adds a tower's weights to the record, unless a later load or a removal has taken that away."""
    vision = weights.relative_to(cache.folder).as_posix()
    if load.vision != vision and read_load(load.path(cache)) == load:
        with_vision = replace(load, vision=vision)
        with_vision.write(cache)
        drop_stale_loads(cache, with_vision, load)


def _sources(config: EngineConfig, plan: ModelBuild) -> dict[str, Source] | None:
    """Returns None if one of them has gone during the load."""
    names = source_names(config)
    drafter = plan.drafter
    if drafter and "draft" not in names and drafter.checkpoint is not plan.checkpoints["target"]:
        names[FOUND_ROLE] = drafter.checkpoint.name if drafter.from_catalogue else drafter.checkpoint.folder
    sources = {role: source for role, name in names.items() if (source := find_source(name))}
    return sources if len(sources) == len(names) else None


def _with_spellings(source: Source, earlier: Load | None, role: str) -> Source:
    """Adds the names by which the source went before, such as a link to its folder."""
    known = earlier.sources.get(role) if earlier else None
    if known is None or known.name != source.name:
        return source
    if source.commit is None and known.files != source.files:  # a link has been pointed at another file
        return source
    return replace(source, spellings=sorted({*source.spellings, *known.spellings}))
