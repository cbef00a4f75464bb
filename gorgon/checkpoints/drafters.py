"""Recognises the published layouts of drafters, and checks that one belongs to its target."""

import re
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from gorgon.checkpoints.checkpoint import Checkpoint, text_config
from gorgon.checkpoints.mtp_layouts import LAYOUT_OF_FAMILY, LAYOUTS
from gorgon.errors import GorgonError
from gorgon.formats.manifest import speculation_of

HEADS_FORMAT_VERSION = 1

_UNKNOWN_VOCABULARY = 2**31 - 1  # admits every token id
_EAGLE3_TAPS = 3  # the target's layers that EAGLE-3 reads, unless its config lists them

_HUB_ID = re.compile(r"\w[\w.-]*/(?P<name>[\w.-]+)")
_MEDUSA_BLOCK = re.compile(
    r"(?P<prefix>(?:medusa_heads?\.)?)(?:(\d+)\.(\d+)\.linear|(?P<vllm>blocks)\.(\d+)\.layers\.(\d+))\.weight"
)
_BLOCK_TENSOR = r"(self_attn\.[qkvo]_proj|mlp\.(gate|up|down)_proj|input_layernorm|post_attention_layernorm)"
_EAGLE_TENSOR = re.compile(rf"({_BLOCK_TENSOR}|hidden_norm)\.(weight|bias)")
_MTP_TENSOR = re.compile(rf"({_BLOCK_TENSOR}|(token|hidden|final)_layernorm|input_proj)\.(weight|bias)")


@dataclass(frozen=True)
class DrafterShape:
    """All that the compiler needs to know of a drafter."""

    kind: str  # "medusa", "chained", "eagle3", "mtp" or "model"
    vocabulary: int | None = None  # if it is cut down
    options: dict[str, Any] = field(default_factory=dict)

    @property
    def speculation(self) -> str:
        return speculation_of(self.kind)


def recognise(draft: Checkpoint, target: Checkpoint) -> DrafterShape:
    """Tells a drafter's kind from its config and its tensors' names, and checks it against the target."""
    _check_origin(draft, target)
    tokens = draft_vocabulary(draft)
    if tokens is not None and not (len(tokens) and tokens.min() >= 0 and tokens.max() < _vocabulary_size(target)):
        raise _mismatch(draft, target, f"its token ids do not all lie below {_vocabulary_size(target)}")
    if draft.config.get("model_type") == "gorgon_chained":
        kind = "chained"
        options = _chained(draft, target)
    elif any(_MEDUSA_BLOCK.fullmatch(name) for name in draft.shapes):
        kind = "medusa"
        options = _medusa(draft, target)
    elif prefix := next((p for p in ("midlayer.", "layers.0.") if f"{p}hidden_norm.weight" in draft.shapes), None):
        kind = "eagle3"
        options = _eagle3(draft, target, prefix)
    elif "mtp_layers.0.input_proj.weight" in draft.shapes:
        kind = "mtp"
        options = _mtp(draft, target)
    elif (draft.folder / "tokenizer.json").exists():
        kind = "model"
        options = {"config": draft.config}
    else:
        raise GorgonError(
            f"{draft.name} is no drafter that Gorgon knows; give Medusa, EAGLE-3 or MTP heads, "
            "or a model with its tokenizer.json"
        )
    return DrafterShape(kind, None if tokens is None else len(tokens), options)


def own_mtp(target: Checkpoint) -> DrafterShape | None:
    """Returns the MTP layer inside a model's checkpoint.

    Fine-tuning often drops it, so the tensors outrank the config.
    """
    name = LAYOUT_OF_FAMILY.get(target.config.get("model_type", ""))
    if name is None:
        return None
    layout = LAYOUTS[name]
    config = text_config(target.config)
    present = f"{layout.projection}.weight" in target.shapes if target.has_weights else config.get(layout.count_key)
    # With an embedding of its own the layer would run, but on the wrong inputs.
    if not present or config.get("mtp_use_dedicated_embeddings"):
        return None
    return DrafterShape("mtp", None, {"layout": name, "prefix": layout.block, "config": target.config})


def draft_vocabulary(draft: Checkpoint) -> np.ndarray | None:
    """Returns the target's id for each of the drafter's outputs, or None if they are the same."""
    if "d2t" in draft.shapes:
        offsets = draft.read("d2t").astype(np.int64)
        return offsets + np.arange(len(offsets))
    for name in ("token_map", "medusa_heads.token_map"):
        if name in draft.shapes:
            return draft.read(name).astype(np.int64)
    listed = (draft.config.get("gorgon") or {}).get("token_map")
    return None if listed is None else np.array(listed, np.int64)


def _check_origin(draft: Checkpoint, target: Checkpoint) -> None:
    """Checks that a drafter was trained for the target's weights and tokenizer, as far as it says."""
    own = draft.config.get("gorgon") or {}
    if own.get("format_version", HEADS_FORMAT_VERSION) != HEADS_FORMAT_VERSION:
        raise GorgonError(
            f"{draft.name} has format version {own['format_version']} and this Gorgon reads {HEADS_FORMAT_VERSION}; "
            "upgrade Gorgon"
        )
    verifier = (draft.config.get("speculators_config") or {}).get("verifier") or {}
    base = own.get("base_model") or draft.config.get("base_model_name_or_path") or verifier.get("name_or_path")
    if "base_fingerprint" in own:
        foreign = target.has_weights and own["base_fingerprint"] != target.fingerprint()
    else:  # only hub ids say which model is meant, and mirrors differ only in their owner
        origin = target.name if "/" in target.name else target.config.get("_name_or_path")
        ours, theirs = (_HUB_ID.fullmatch(str(name).lower().rstrip("/")) for name in (origin, base))
        foreign = bool(ours and theirs and ours["name"] != theirs["name"])
    if foreign:
        raise _mismatch(draft, target, f"it was trained for {base}")
    tokenizer = own.get("tokenizer_fingerprint")
    if not tokenizer and (draft.folder / "tokenizer.json").exists():
        tokenizer = draft.tokenizer_fingerprint()
    if tokenizer and tokenizer != target.tokenizer_fingerprint():
        raise _mismatch(draft, target, "their tokenizers differ")


def _mismatch(draft: Checkpoint, target: Checkpoint, reason: str) -> GorgonError:
    return GorgonError(
        f"{draft.name} cannot draft for {target.name}: {reason}; choose another, or run `gorgon train-heads`"
    )


def _vocabulary_size(target: Checkpoint) -> int:
    """Returns the vocabulary size, which a config may leave to the family's default, as Gemma 3's do."""
    if size := text_config(target.config).get("vocab_size"):
        return int(size)
    shapes = target.shapes if target.has_weights else {}
    sizes = [shape[0] for name, shape in shapes.items() if name.endswith("embed_tokens.weight")]
    return max(sizes, default=_UNKNOWN_VOCABULARY)


def _check_width(draft: Checkpoint, target: Checkpoint, name: str, parts: int = 1) -> None:
    """Checks that a matrix of the drafter takes `parts` of the target's hidden states as its input."""
    config = text_config(target.config)
    found = draft.shapes.get(name, (0,))[-1]
    hidden = config.get("hidden_size") or config.get("n_embd")
    if hidden and found != parts * hidden:
        raise _mismatch(draft, target, f"it reads hidden states of size {found / parts:g}, not {hidden}")


def _output_rows(draft: Checkpoint, target: Checkpoint, name: str) -> int | None:
    """Returns the size of the drafter's own output layer, which covers the target's vocabulary or the drafter's."""
    rows = draft.shapes.get(name, (None,))[0]
    tokens = draft_vocabulary(draft)
    if rows not in (None, _vocabulary_size(target), None if tokens is None else len(tokens)):
        raise _mismatch(draft, target, f"it predicts {rows} tokens, not {_vocabulary_size(target)}")
    return rows


def _chained(draft: Checkpoint, target: Checkpoint) -> dict[str, Any]:
    _check_width(draft, target, "blocks.0.fc.weight", 2)
    try:
        options = {key: draft.config[key] for key in ("intermediate_size", "num_heads", "rms_norm_eps")}
    except KeyError as error:
        raise GorgonError(f"the config.json of {draft.name} lacks {error}; train the heads again") from error
    return {**options, "blocks": sum(name.endswith(".fc.weight") for name in draft.shapes)}


def _medusa(draft: Checkpoint, target: Checkpoint) -> dict[str, Any]:
    """Returns the options of Medusa heads.

    Heads and layers are counted from the tensors, since published configs are wrong about them.
    """
    matches = [match for name in draft.shapes if (match := _MEDUSA_BLOCK.fullmatch(name))]
    _check_width(draft, target, matches[0].string)
    prefix = matches[0]["prefix"]
    vllm = bool(matches[0]["vllm"])
    indices = [[int(number) for number in re.findall(r"\d+", match.string)] for match in matches]
    heads, layers = (max(column) + 1 for column in zip(*indices, strict=True))
    block = prefix + ("blocks.{head}.layers.{layer}" if vllm else "{head}.{layer}.linear")
    outputs = [f"{prefix}lm_heads.{{head}}", f"{prefix}lm_head"] if vllm else [f"{prefix}{{head}}.{layers}"]
    output = next((name for name in outputs if name.format(head=0) + ".weight" in draft.shapes), None)
    rows = _output_rows(draft, target, output.format(head=0) + ".weight") if output else None
    bias = block.format(head=0, layer=0) + ".bias" in draft.shapes
    return {"heads": heads, "layers": layers, "block": block, "bias": bias, "output": output, "output_rows": rows}


def _eagle3(draft: Checkpoint, target: Checkpoint, prefix: str) -> dict[str, Any]:
    config = draft.config
    for flag in ("norm_before_fc", "fc_norm"):
        if config.get(flag):
            raise GorgonError(f"{draft.name} sets {flag}, which Gorgon's EAGLE-3 lacks; use heads without it")
    taps = (config.get("eagle_config") or config).get("eagle_aux_hidden_state_layer_ids")
    _check_width(draft, target, "fc.weight", len(taps) if taps else _EAGLE3_TAPS)
    text = text_config(target.config)
    layers = text.get("num_hidden_layers") or text.get("n_layer")
    if taps and layers and max(taps) >= layers:
        raise _mismatch(draft, target, f"it reads layers {taps} of a model with {layers}")
    return {
        **_block(draft, prefix, _EAGLE_TENSOR, config),
        "taps": taps,
        "embedding": "embed_tokens.weight" in draft.shapes,
        "output_rows": _output_rows(draft, target, "lm_head.weight"),
        "norm_before_residual": bool(config.get("norm_before_residual")),
        "norm_output": bool(config.get("norm_output")),
    }


def _mtp(draft: Checkpoint, target: Checkpoint) -> dict[str, Any]:
    _check_width(draft, target, "mtp_layers.0.input_proj.weight", 2)
    config = draft.config if "hidden_size" in draft.config else target.config
    return {**_block(draft, "mtp_layers.0.", _MTP_TENSOR, config), "layout": "speculators"}


def _block(draft: Checkpoint, prefix: str, known: re.Pattern[str], config: dict[str, Any]) -> dict[str, Any]:
    """Returns the options of a drafter's one Llama-style layer.

    A tensor that the layer would leave unused is refused, since it means other maths.
    """
    stack = prefix.removesuffix("0.")
    for name in draft.shapes:
        if name.startswith(stack) and not known.fullmatch(name.removeprefix(prefix)) and "inv_freq" not in name:
            raise GorgonError(f"{draft.name} has a tensor {name!r} that Gorgon's drafters lack; use other heads")
    layer_config = draft.config.get("transformer_layer_config", config)
    layer = {key: value for key, value in layer_config.items() if key != "gorgon"}
    biases = []
    for part in ("q_proj", "o_proj", "up_proj"):
        if any(f"{part}.bias" in name for name in draft.shapes):
            biases.append(part)
    return {"prefix": prefix, "config": layer, "biases": biases}
