"""Chooses a model's drafter: the one named, else heads on this machine, its own MTP layer, or a published one."""

import logging
import os
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from gorgon.checkpoints import hub
from gorgon.checkpoints.checkpoint import Checkpoint
from gorgon.checkpoints.drafters import DrafterShape
from gorgon.checkpoints.drafters.kinship import kinship, weight_signs
from gorgon.checkpoints.drafters.mtp import own_mtp
from gorgon.checkpoints.drafters.origin import other_base
from gorgon.checkpoints.embedders import tasks_of
from gorgon.errors import GorgonError
from gorgon.formats.embedder import check_task
from gorgon.home import gorgon_home
from gorgon.packaging.jit.catalogue import catalogue_drafter
from gorgon.packaging.jit.choice import DrafterChoice, failure_text
from gorgon.packaging.jit.notes import Notes
from gorgon.runtime.config import NO_DRAFT, check_draft
from gorgon.support.files import read_json
from gorgon.support.sources import PACKAGE_FOLDER

SPECULATIONS = ("auto", "off", "lookup", "medusa", "eagle3", "mtp", "assistant", "block", "model")
PREFERRED_HEADS = ("eagle3", "chained", "medusa")  # the kinds that `auto` takes, best first

_logger = logging.getLogger(__name__)
_SHIPPED = PACKAGE_FOLDER / "heads"
_KINDS = {"auto": PREFERRED_HEADS, "medusa": ("chained", "medusa"), "eagle3": ("eagle3",)}
_LEAST_KINSHIP = 0.5  # halfway between a stranger and a copy


@dataclass(frozen=True)
class _Heads:
    """Heads that were trained on this machine, or shipped."""

    folder: Path
    name: str
    kind: str
    exact: bool  # made for the model's very weights
    kinship: float


def find_drafter(
    target: Checkpoint, speculation: str, draft: str | os.PathLike[str] | None
) -> tuple[Checkpoint, DrafterShape] | None:
    """Returns the best drafter, which it fetches if need be."""
    choice = next(find_drafters(target, speculation, draft, Notes()), None)
    return (choice.checkpoint, choice.shape) if choice else None


def find_drafters(
    target: Checkpoint, speculation: str, draft: str | os.PathLike[str] | None, notes: Notes
) -> Iterator[DrafterChoice]:
    """Yields the drafters that fit, best first. Each is opened or fetched only when it is asked for."""
    check_draft(speculation, draft)
    if speculation in ("off", "lookup") or draft == NO_DRAFT:
        return
    tasks = tasks_of(target)
    if "generate" not in tasks and speculation == "auto" and not draft:
        return
    check_task(target.name, tasks, "generate")
    if draft:
        yield _named(target, speculation, draft)
        return
    reasons = []

    def leave_out(name: str, reason: str) -> None:
        reasons.append(f"leaving out {name}: {reason}")
        if speculation == "auto":
            _logger.warning("%s", reasons[-1])

    choice = None
    for choice in _unnamed(target, speculation, notes, leave_out):
        yield replace(choice, optional=speculation == "auto")
    if choice or speculation == "auto":
        return
    if reasons:
        raise GorgonError(f"there is no {speculation} drafter for {target.name}, {reasons[0]}")
    if speculation == "mtp":
        raise GorgonError(f"{target.name} holds no MTP layer that Gorgon runs; give a draft, or choose lookup")
    raise GorgonError(f"there is no {speculation} drafter for {target.name}; give a draft, or run `gorgon train-heads`")


def local_drafter(target: Checkpoint) -> DrafterChoice | None:
    """Returns the heads or the MTP layer that `auto` would take before it turns to the catalogue."""
    drafters = _local(target, "auto", Notes(), lambda name, reason: _logger.debug("leaving out %s: %s", name, reason))
    return next(drafters, None)


def shipped_heads() -> list[Path]:
    return [path.parent for path in sorted(_SHIPPED.glob("[!.]*/config.json"))]


def _named(target: Checkpoint, speculation: str, draft: str | os.PathLike[str]) -> DrafterChoice:
    choice = DrafterChoice.check(Checkpoint.open(draft), target, speculation)
    if base := other_base(choice.checkpoint, target):
        _logger.warning(
            "%s was made for %s; it drafts for %s all the same, perhaps less well", choice.name, base, target.name
        )
    return choice


def _unnamed(
    target: Checkpoint, speculation: str, notes: Notes, leave_out: Callable[[str, str], None]
) -> Iterator[DrafterChoice]:
    """What was made for these very weights comes first, and what needs a download comes last."""
    yield from _local(target, speculation, notes, leave_out)
    if not target.has_weights:  # so nothing large is to be downloaded, and the model's size is unknown
        return
    try:
        listed = catalogue_drafter(target, speculation, notes, leave_out)
    except Exception as error:
        leave_out("the catalogue's drafters", failure_text(error))
        return
    if listed:
        yield listed


def _local(
    target: Checkpoint, speculation: str, notes: Notes, leave_out: Callable[[str, str], None]
) -> Iterator[DrafterChoice]:
    known = _known_heads(target, _KINDS.get(speculation, ()), notes)

    def fitting_heads(exact: bool) -> Iterator[DrafterChoice]:
        for heads in (heads for heads in known if heads.exact == exact):
            try:
                choice = DrafterChoice.check(Checkpoint.open(heads.folder), target, speculation)
            except Exception as error:
                leave_out(f"the heads in {heads.folder}", failure_text(error))
            else:
                yield replace(choice, name=heads.name)

    yield from fitting_heads(exact=True)
    if speculation in ("auto", "mtp") and (own := own_mtp(target)):
        yield DrafterChoice(target, own, "the model's own MTP layer")
    yield from fitting_heads(exact=False)


def _known_heads(target: Checkpoint, kinds: tuple[str, ...], notes: Notes) -> list[_Heads]:
    """Returns the heads that were made for the model or its kin, in order of preference."""
    if not kinds:
        return []
    fingerprint = target.fingerprint() if target.has_weights else None
    trained = sorted((gorgon_home() / "heads").glob("[!.]*/[!.]*/config.json")) if fingerprint else []
    found = []
    for path in [*trained, *sorted(_SHIPPED.glob("[!.]*/config.json"))]:
        try:
            own = read_json(path)["gorgon"]
            exact = own.get("base_fingerprint") == fingerprint if fingerprint else own.get("base_model") == target.name
            nearness = 1.0 if exact else _kinship(own, target, notes)
            if own["kind"] in kinds and nearness >= _LEAST_KINSHIP:
                name = (
                    f"the heads {'trained' if path in trained else 'shipped'} for {own.get('base_model', target.name)}"
                )
                found.append(_Heads(path.parent, name, own["kind"], exact, nearness))
        except Exception as error:
            # Heads are filed under their model's fingerprint, and other models need not hear of their damage.
            level = logging.WARNING if path.parents[1].name == fingerprint else logging.INFO
            _logger.log(level, "leaving out the heads in %s: %s", path.parent, failure_text(error))

    def preference(heads: _Heads) -> tuple[bool, int, float]:
        return heads.exact and heads.folder.is_relative_to(_SHIPPED), kinds.index(heads.kind), -heads.kinship

    return sorted(found, key=preference)


def _kinship(own: dict[str, Any], target: Checkpoint, notes: Notes) -> float:
    if not target.has_weights:
        return 0.0
    if "base_signs" in own:
        return _remembered_kinship(own["base_signs"], target, notes)
    # The first release's heads do not describe their model, but it may still be in the hub's cache.
    base = own.get("base_model", "")
    folder = hub.cached_folder(base)
    return kinship(weight_signs(Checkpoint(base, folder)), target) if folder else 0.0


def _remembered_kinship(signs: dict[str, str], target: Checkpoint, notes: Notes) -> float:
    """Reading rows of a quantised model would take much of a cached load's time."""
    if not target.stored_as:
        return kinship(signs, target)
    key = {"signs": signs, "kin": target.fingerprint()}
    if not (found := notes.read(key)):
        found = f"{kinship(signs, target):.3f} is the kinship of {target.name} with some heads"
        notes.write(key, found)
    return float(found.split()[0])
