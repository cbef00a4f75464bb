"""Moves a model to the newest commit of its branch, and removes what that makes stale."""

from collections.abc import Callable
from dataclasses import dataclass

from gorgon.cache import Cache
from gorgon.checkpoints.hub.download import download, newest_contents
from gorgon.checkpoints.hub.folders import ADAPTER_CONFIG
from gorgon.checkpoints.hub.names import COMMIT, parse_name
from gorgon.checkpoints.opening import check_gguf
from gorgon.errors import GorgonError
from gorgon.packaging.jit.loads import Load, entry_of
from gorgon.packaging.models.inventory import Inventory, Model
from gorgon.packaging.models.parts import Download, Trained
from gorgon.packaging.models.removal import Outcome, remove_sources, remove_unused


@dataclass(frozen=True)
class Move:
    name: str
    old_commit: str
    new_commit: str


def update_model(model: Model, prepare: Callable[..., None]) -> tuple[list[Move], list[Outcome]]:
    """`prepare` takes the arguments of `Engine`, and is called for each of the settings that the model has run with."""
    downloads = [part for part in model.parts if isinstance(part, Download)]
    commits = {source.name: source.commit for load in model.loads for source in load.named_sources() if source.commit}
    if not model.loads:
        if not downloads:
            raise GorgonError(f"the source of {model.name} is not known; run `gorgon models pull` with its path or id")
        commits[model.name] = downloads[0].commit
    had_source = not model.loads or any(load.has_its_sources() for load in model.loads)
    moves = [move for name, commit in commits.items() if (move := _fetch_newest(name, commit))]
    try:
        for settings in [load.settings for load in model.loads] or [{}]:
            prepare(model.name, **settings)
    except GorgonError as error:
        if not moves:
            raise
        raise GorgonError(
            f"{moves[0].name} has moved from commit {moves[0].old_commit}, which can still be named as its @revision, "
            f"but {error}"
        ) from error

    inventory = Inventory()
    old = {(part.repo, part.commit, part.names) for part in downloads}
    now = dict.fromkeys(part for each in inventory.models for part in each.parts if isinstance(part, Download))
    stale = [part for part in now if (part.repo, part.commit, part.names) in old and not part.has_ref]
    outcomes = remove_unused(inventory, stale) if moves else []
    if moves and not had_source:
        inventory = Inventory()
        outcomes += remove_sources(inventory, [inventory.find(model.name)])
    return moves, outcomes


def finish_converting(model: Model, cache: Cache, prepare: Callable[..., None]) -> None:
    """Loads the model again if newer heads, a newer calibration or its vision tower still need the source."""
    trained = max((part.path.stat().st_mtime for part in model.parts if isinstance(part, Trained)), default=0)

    def is_unfinished(load: Load) -> bool:
        has_tower = load.vision is not None and cache.is_sound(entry_of(load.vision))
        return load.path(cache).stat().st_mtime < trained or (load.sees_images and not has_tower)

    for load in list(filter(is_unfinished, model.loads)):
        if load.has_its_sources():
            prepare(model.name, **load.settings)


def _fetch_newest(text: str, commit: str) -> Move | None:
    name = parse_name(text)
    if name is None or COMMIT.fullmatch(name.revision):
        return None
    contents = newest_contents(name)
    if contents.commit == commit:
        return None
    download(contents, weights=ADAPTER_CONFIG not in contents.names, check_gguf=check_gguf)
    return Move(text, commit, contents.commit)
