"""Recognises the published layouts of drafters."""

from gorgon.checkpoints.checkpoint import Checkpoint
from gorgon.checkpoints.config_numbers import check_numbers
from gorgon.checkpoints.drafters.assistant import assistant_options, is_assistant
from gorgon.checkpoints.drafters.block import block_options, is_block_drafter
from gorgon.checkpoints.drafters.heads import MEDUSA_BLOCK, chained_options, eagle3_options, medusa_options
from gorgon.checkpoints.drafters.mtp import mtp_options
from gorgon.checkpoints.drafters.origin import check_format, check_tokenizer, mismatch
from gorgon.checkpoints.drafters.shape import DrafterShape as DrafterShape
from gorgon.checkpoints.drafters.vocabulary import cut_size, draft_vocabulary, lacks_added_tokens, vocabulary_size
from gorgon.errors import GorgonError
from gorgon.formats.weights import INTEGER_FORMATS

_CUT_BY_DEFAULT = ("mtp", "assistant", "block", "model")


def recognise(draft: Checkpoint, target: Checkpoint, same_tokenizer: bool = False) -> DrafterShape:
    """Tells a drafter's kind from its config and its tensors' names, and checks it against the target."""
    check_format(draft)
    check_numbers(draft.config, f"the config.json of {draft.name}")
    if not same_tokenizer:  # which the caller may know from an earlier load
        check_tokenizer(draft, target)
    tokens = draft_vocabulary(draft)
    if tokens is not None and not (len(tokens) and tokens.min() >= 0 and tokens.max() < vocabulary_size(target)):
        raise mismatch(draft, target, f"its token ids do not all lie below {vocabulary_size(target)}")
    if draft.config.get("model_type") == "gorgon_chained":
        kind = "chained"
        options = chained_options(draft, target)
    elif is_assistant(draft):
        kind = "assistant"
        options = assistant_options(draft, target)
    elif any(MEDUSA_BLOCK.fullmatch(name) for name in draft.shapes):
        kind = "medusa"
        options = medusa_options(draft, target)
    elif prefix := next((p for p in ("midlayer.", "layers.0.") if f"{p}hidden_norm.weight" in draft.shapes), None):
        kind = "eagle3"
        options = eagle3_options(draft, target, prefix)
    elif "mtp_layers.0.input_proj.weight" in draft.shapes:
        kind = "mtp"
        options = mtp_options(draft, target)
    elif is_block_drafter(draft):
        kind = "block"
        options = block_options(draft, target)
    elif draft.vocabulary_file.exists():
        kind = "model"
        options = {"config": draft.config}
        # Floats would make a drafter slow, so only its quantised matrices keep their formats.
        if kept := {name: format for name, format in draft.formats.items() if format in INTEGER_FORMATS}:
            options["formats"] = kept
    else:
        raise GorgonError(
            f"{draft.name} is no drafter that Gorgon knows; give Medusa, EAGLE-3 or MTP heads, "
            "a DFlash or DSpark drafter, Gemma 4's assistant, or a model with its tokenizer.json"
        )
    if tokens is not None:
        return DrafterShape(kind, len(tokens), options)
    if lacks_added_tokens(options.get("output_rows"), target):
        return DrafterShape(kind, options["output_rows"], options)
    return DrafterShape(kind, cut_size(target) if kind in _CUT_BY_DEFAULT else None, options)
