"""Removes the converted weights that new ones have made stale. Those for a model's other settings stay."""

import contextlib
from collections.abc import Sequence

from gorgon.cache import Cache
from gorgon.checkpoints.checkpoint import Checkpoint
from gorgon.checkpoints.derived import digest_of
from gorgon.checkpoints.hub.snapshots import cache_folder
from gorgon.errors import GorgonError
from gorgon.packaging.jit.loads import WEIGHT_ROLES, Load, entries_in_use, read_loads
from gorgon.support.sources import source_digest

CONVERTER_PACKAGES = ("cache", "checkpoints", "formats", "packaging/jit", "support")


def weight_tags(checkpoints: Sequence[Checkpoint]) -> dict[str, str]:
    """Returns the tags of a weights entry. Of those with one `origin`, only the newest `vintage` is of any use."""
    # A folder's name does not tell it from others, and in the Hub's cache each commit has another folder.
    paths = [path for checkpoint in checkpoints for path in checkpoint.weight_paths()]
    folders = sorted({str(path.parent) for path in paths if not path.is_relative_to(cache_folder())})
    stamps = [checkpoint.stamp() for checkpoint in checkpoints]
    return {
        "origin": digest_of([checkpoint.name for checkpoint in checkpoints], folders),
        "vintage": digest_of(stamps, source_digest(*CONVERTER_PACKAGES)),
    }


def drop_stale_weights(cache: Cache, name: str, tags: dict[str, str]) -> None:
    """Entries that a load's record lists are left to `drop_stale_loads`, since they may have no source any more."""
    stale = {
        entry.path.name
        for entry in cache.entries()
        if entry.kind == "weights"
        # The first release's entries have no tags, and no later converter can use them.
        and (entry.tags.get("origin") == tags["origin"] if entry.tags else entry.model_name == name)
        and entry.tags != tags
    }
    _remove_unused(cache, stale)


def drop_stale_loads(cache: Cache, new: Load, replaced: Load | None) -> None:
    """Forgets the model's earlier loads that cannot come again, and removes the entries that only they used."""
    stale: set[str] = set()
    if replaced:
        stale |= replaced.entries
        if replaced.compiler == new.compiler and not _differ(replaced, new, "commit", "version"):
            stale.discard(replaced.library)  # only the drafter is another, and that may change back
    for load in read_loads(cache):
        outdated = load.model == new.model and (load.converter != new.converter or _differ(load, new, "version"))
        if outdated and load.has_its_sources():
            stale |= load.entries
            with contextlib.suppress(OSError):
                load.path(cache).unlink()
    _remove_unused(cache, stale)


def _differ(first: Load, second: Load, *fields: str) -> bool:
    """Returns whether a source of weights that both loads have differs in one of these fields."""
    pairs = [(first.sources.get(role), second.sources.get(role)) for role in WEIGHT_ROLES]
    shared = [(one, other) for one, other in pairs if one and other and one.name == other.name]
    return any(getattr(one, field) != getattr(other, field) for one, other in shared for field in fields)


def _remove_unused(cache: Cache, entries: set[str]) -> None:
    if entries:
        with contextlib.suppress(GorgonError):  # what is left costs only room
            cache.remove(entries - entries_in_use(read_loads(cache)))
