"""Removes models, or only their downloads, and spares whatever is not theirs alone."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from gorgon.cache import Cache
from gorgon.errors import GorgonError
from gorgon.packaging.jit.loads import Load, entries_in_use, read_loads
from gorgon.packaging.models.inventory import Inventory, Model, is_source, uses
from gorgon.packaging.models.parts import Download, Part, Trained


@dataclass(frozen=True)
class Outcome:
    part: Part
    kept_because: str | None = None  # None if it was removed


def remove_models(inventory: Inventory, models: Sequence[Model], trained: bool) -> list[Outcome]:
    """Removes all that is the models' alone, but their heads and calibrations only if `trained` is set."""
    outcomes = []
    for part in _parts(models):
        if isinstance(part, Trained) and not trained:
            outcomes.append(Outcome(part, "it took long to make; add --heads to remove it"))
        elif _is_only_a_base(part, models):
            outcomes.append(Outcome(part, f"it is the adapter's base; `gorgon models rm {part.owner}` removes it"))
        else:
            outcomes += remove_unused(inventory, [part], models)
    try:
        for load in (load for model in models for load in model.loads):
            load.path(inventory.cache).unlink(missing_ok=True)
    except OSError as error:
        raise GorgonError(f"cannot remove {error.filename}: {error.strerror}; check its permissions") from error
    return outcomes


def remove_sources(inventory: Inventory, models: Sequence[Model]) -> list[Outcome]:
    """Removes the downloads of models that are converted, and so run without them."""
    for model in models:
        if not model.is_converted(inventory.cache):
            raise GorgonError(
                f"{model.name} is not converted, so it needs its source; run `gorgon models pull {model.name}` first"
            )
    downloads = [part for part in _parts(models) if isinstance(part, Download)]
    named = [source for model in models for load in model.loads for source in load.named_sources()]
    drafters = [
        part
        for part in downloads
        if not any(is_source(part, source) for source in named)
        and any(uses(load, part) for model in models for load in model.loads)
    ]
    outcomes = remove_unused(inventory, [part for part in downloads if part not in drafters], models)
    # A model that still has its sources looks for its drafter on each load, and would fetch it again.
    return outcomes + remove_unused(inventory, drafters)


def clear_cache(cache: Cache) -> tuple[int, list[str]]:
    """Removes every entry that the sources can give again. Returns the bytes freed, and the models that stay."""
    kept = [load for load in read_loads(cache) if not load.has_its_sources() and load.has_its_weights(cache)]
    freed = cache.remove({entry.path.name for entry in cache.entries()} - entries_in_use(kept))
    return freed, sorted({load.model for load in kept})


def remove_unused(inventory: Inventory, parts: Iterable[Part], leaving: Sequence[Model] = ()) -> list[Outcome]:
    """Removes those of the parts that no model uses, other than the ones that are `leaving`."""
    names = {model.name for model in leaving}
    others = [load for load in inventory.loads if load.model not in names]
    outcomes = []
    for part in parts:
        reason = _given_by_path(inventory.loads, part) or _used(others, part)
        if reason is None:
            part.remove()
        outcomes.append(Outcome(part, reason))
    return outcomes


def _parts(models: Sequence[Model]) -> list[Part]:
    return list(dict.fromkeys(part for model in models for part in model.parts))


def _is_only_a_base(part: Part, models: Sequence[Model]) -> bool:
    """A lone adapter's base is a model of its own, which the user may well have downloaded to train on."""
    if not isinstance(part, Download) or any(model.name == part.owner for model in models):
        return False
    bases = (load.sources["base"] for model in models for load in model.loads if "base" in load.sources)
    return any(is_source(part, base) for base in bases)


def _given_by_path(loads: list[Load], part: Part) -> str | None:
    """A path may lead into the Hub's cache, or to trained heads."""
    for source in (source for load in loads for source in load.named_sources()):
        if source.commit is None and is_source(part, source):
            return f"it was given by path, as {source.name}"
    return None


def _used(loads: list[Load], part: Part) -> str | None:
    users = [load for load in loads if uses(load, part)]
    if isinstance(part, Download):  # a load that has lost one source reads none of the others
        users = [load for load in users if load.has_its_sources()]
    names = ", ".join(dict.fromkeys(load.model for load in users))
    return f"it is used by {names}" if names else None
