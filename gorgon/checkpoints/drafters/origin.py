"""What a drafter says of the model that it was made for.

Speculation is exact, so other weights can cost only time. Only another tokenizer is a reason to refuse a drafter.
"""

import filecmp
import re
from typing import Any

from gorgon.checkpoints.checkpoint import Checkpoint
from gorgon.checkpoints.drafters.kinship import weight_signs
from gorgon.errors import GorgonError

HEADS_FORMAT_VERSION = 1
_HUB_ID = re.compile(r"\w[\w.-]*/(?P<name>[\w.-]+)")


def family_marks(base: Checkpoint) -> dict[str, Any]:
    """Returns the fields of trained heads by which the fine-tunes and copies of their model are known."""
    return {"base_signs": weight_signs(base), "vocabulary_fingerprint": base.tokenizer_fingerprint(added=False)}


def check_format(draft: Checkpoint) -> None:
    version = _own_fields(draft).get("format_version", HEADS_FORMAT_VERSION)
    if version != HEADS_FORMAT_VERSION:
        raise GorgonError(
            f"{draft.name} has format version {version} and this Gorgon reads {HEADS_FORMAT_VERSION}; upgrade Gorgon"
        )


def check_tokenizer(draft: Checkpoint, target: Checkpoint) -> None:
    """Checks that the two number their tokens alike, as far as the drafter says. Their added tokens may differ."""
    own = _own_fields(draft)
    known = {own.get("tokenizer_fingerprint"), own.get("vocabulary_fingerprint")} - {None}
    draft_file, target_file = (checkpoint.vocabulary_file for checkpoint in (draft, target))
    if not known and draft_file.exists():
        if target_file.exists() and filecmp.cmp(draft_file, target_file, shallow=False):  # much faster than parsing
            return
        known = {draft.tokenizer_fingerprint(added) for added in (False, True)}
    if known and not any(target.tokenizer_fingerprint(added) in known for added in (True, False)):
        raise mismatch(draft, target, "their tokenizers differ")


def other_base(draft: Checkpoint, target: Checkpoint) -> str | None:
    """Names the model that the drafter was made for, if that is known to be another than the target."""
    own = _own_fields(draft)
    verifier = (draft.config.get("speculators_config") or {}).get("verifier") or {}
    base = own.get("base_model") or draft.config.get("base_model_name_or_path") or verifier.get("name_or_path")
    if "base_fingerprint" in own:
        differs = target.has_weights and own["base_fingerprint"] != target.fingerprint()
        return f"the weights of {base or 'another model'}" if differs else None
    # Only hub ids say which model is meant, and mirrors differ only in their owner.
    origin = target.name if "/" in target.name else target.config.get("_name_or_path")
    ours, theirs = (_HUB_ID.fullmatch(str(name).lower().rstrip("/")) for name in (origin, base))
    return base if ours and theirs and ours["name"] != theirs["name"] else None


def mismatch(draft: Checkpoint, target: Checkpoint, reason: str) -> GorgonError:
    return GorgonError(
        f"{draft.name} cannot draft for {target.name}: {reason}; choose another, or run `gorgon train-heads`"
    )


def _own_fields(draft: Checkpoint) -> dict[str, Any]:
    return draft.config.get("gorgon") or {}
