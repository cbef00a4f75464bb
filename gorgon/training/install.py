"""Puts heads where `speculation="auto"` looks, and keeps those that were there."""

import logging
import shutil
import tempfile
import time
from pathlib import Path

from filelock import FileLock

from gorgon.cache import Cache, JitPolicy
from gorgon.checkpoints.checkpoint import Checkpoint
from gorgon.checkpoints.drafters import recognise
from gorgon.errors import GorgonError
from gorgon.home import gorgon_home
from gorgon.packaging.jit.heads import PREFERRED_HEADS, find_drafters, local_drafter
from gorgon.packaging.jit.notes import Notes
from gorgon.training.heads import HEADS

_FILES = ("config.json", *sorted({heads.weights_file for heads in HEADS.values()}))
REPLACED = "replaced"  # the folder for earlier heads, which lie too deep in it for `auto` to find them

_logger = logging.getLogger(__name__)


def heads_in_use(model: Checkpoint) -> Path | None:
    """Returns the heads, trained here or shipped, that `auto` would take. Nothing is fetched."""
    choice = local_drafter(model)
    return choice.checkpoint.folder if choice and choice.shape.kind in HEADS else None


def _kind(folder: Path, model: Checkpoint) -> str | None:
    """Returns the kind of the heads, or None if `auto` would pass them over."""
    try:
        heads = Checkpoint.open(folder)
        return recognise(heads, model).kind if "gorgon" in heads.config else None
    except GorgonError as error:
        _logger.debug("the heads in %s do not count: %s", folder, error)
        return None


class Installation:
    """The heads that are installed for one model's weights."""

    def __init__(self, model: Checkpoint) -> None:
        self.model = model
        self.folder = gorgon_home() / "heads" / model.fingerprint()

    def lock(self) -> FileLock:
        """Keeps other runs from installing between a comparison and its outcome."""
        self.folder.mkdir(parents=True, exist_ok=True)
        return FileLock(self.folder / ".lock")

    def rivals(self, kind: str) -> list[Path]:
        """Returns the heads that new ones of this kind would displace."""
        folders = [heads_in_use(self.model), *self._preferred(kind)]
        return list(dict.fromkeys(folder.resolve() for folder in folders if folder))

    def other_drafter(self) -> str | None:
        """Names the MTP layer, or the downloaded drafter of the catalogue, that new heads would displace."""
        no_fetching = Notes(Cache(policy=JitPolicy.READONLY))
        choice = next(find_drafters(self.model, "auto", None, no_fetching), None)
        return choice.name if choice and (choice.from_catalogue or choice.shape.kind == "mtp") else None

    def install(self, heads: Path, kind: str) -> list[Path]:
        """Copies in the heads of that folder. Returns where the heads that were in their way are now.

        Readers find the old heads, the new ones or for a moment none, but never a mixture.
        """
        target = self.folder / kind
        folders = dict.fromkeys([*self._preferred(kind), target])
        in_the_way = [folder for folder in folders if folder.exists() and not folder.samefile(heads)]
        with tempfile.TemporaryDirectory(prefix=".", dir=self.folder) as staging:
            new = Path(staging) / "new"
            new.mkdir()
            save(heads, new)
            kept = [folder.rename(_free_name(self.folder, folder.name)) for folder in in_the_way]
            if not target.exists():  # It is there if it was the run's output.
                new.rename(target)
        return kept

    def _preferred(self, kind: str) -> list[Path]:
        """Returns the installed heads of this kind, and of the kinds that `auto` prefers to it."""
        kinds = PREFERRED_HEADS[: PREFERRED_HEADS.index(kind) + 1]
        return [folder for folder in sorted(self.folder.glob("[!.]*/")) if _kind(folder, self.model) in kinds]


def save(heads: Path, output: Path) -> Path | None:
    """Copies the heads of one folder to another. Returns where the heads that `output` held are now."""
    kept = None
    # The config goes first and comes back last, so that a kill never leaves it beside other weights.
    if earlier := _files(output):
        kept = _free_name(output, "heads")
        kept.mkdir()
        for path in earlier:
            path.rename(kept / path.name)
    for path in reversed(_files(heads)):
        partial = shutil.copyfile(path, output / f"{path.stem}.partial")
        partial.replace(output / path.name)
    return kept


def _files(folder: Path) -> list[Path]:
    return [folder / name for name in _FILES if (folder / name).exists()]


def _free_name(parent: Path, name: str) -> Path:
    folder = parent / REPLACED
    folder.mkdir(exist_ok=True)
    return folder / f"{name}-{time.strftime('%Y%m%d-%H%M%S')}-{len(list(folder.iterdir())) + 1}"
