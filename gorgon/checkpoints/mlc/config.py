"""Translates mlc-chat-config.json into the config.json, generation_config.json and chat template of transformers."""

import json
import math
from pathlib import Path
from typing import Any

from gorgon.checkpoints.config_numbers import check_numbers
from gorgon.checkpoints.mlc.schemes import SCHEMES
from gorgon.errors import GorgonError
from gorgon.formats.weights.planes import QUANTIZED_GROUP
from gorgon.support.files import read_json

# Set in the config of a checkpoint that had four bits or fewer, which more bits cannot improve.
ROUNDED_KEY = "weights_rounded_to_4_bits"

# MLC's quantisations, and the precision of ours that each is run in unless another is asked for.
QUANTIZATIONS = {name: "q4" if scheme else "q8" for name, scheme in SCHEMES.items()}
FAMILIES = (
    *("llama", "mistral", "qwen2", "qwen3", "gemma2", "gemma3", "gemma3_text", "phi", "phi-msft", "phi3"),
    *("mixtral", "qwen2_moe", "qwen3_moe"),
)
_READ_AS = {"gemma3": "gemma3_text", "phi-msft": "phi"}
# transformers' names for the keys of Microsoft's first Phi configs.
_PHI_MSFT_KEYS = {
    "n_embd": "hidden_size",
    "n_layer": "num_hidden_layers",
    "n_inner": "intermediate_size",
    "n_head": "num_attention_heads",
    "n_head_kv": "num_key_value_heads",
    "n_positions": "max_position_embeddings",
    "layer_norm_epsilon": "layer_norm_eps",
}

# These steer MLC's own engine.
_ENGINE_KEYS = {
    *("attention_sink_size", "context_window_size", "disaggregation", "dtype", "is_text_model", "kwargs"),
    *("max_batch_size", "pipeline_parallel_stages", "position_embedding_base", "prefill_chunk_size"),
    *("sliding_window_size", "tensor_parallel_shards", "text_config", "weight_block_size"),
}
_SAMPLING_KEYS = ("temperature", "top_p", "repetition_penalty")
_USE_ORIGINAL = "name the Hugging Face checkpoint that it was converted from"


class ChatConfig:
    """A checked mlc-chat-config.json. Its attribute `model` is the model's config in transformers' form."""

    def __init__(self, path: Path) -> None:
        self._path = path
        fields = read_json(path)
        self._fields = fields
        self.quantization = str(fields.get("quantization"))
        family = fields.get("model_type")
        if self.quantization not in QUANTIZATIONS:
            raise GorgonError(
                f"{path} has the quantization {self.quantization!r} and Gorgon reads {', '.join(QUANTIZATIONS)}; "
                f"use one of those, or {_USE_ORIGINAL}"
            )
        if family not in FAMILIES:
            raise GorgonError(
                f"{path} has the model_type {family!r} and Gorgon reads MLC's {', '.join(FAMILIES)}; {_USE_ORIGINAL}"
            )
        self.scheme = SCHEMES[self.quantization]
        check_numbers(fields, path)
        try:
            self.model = _model_config(fields)
        except (ArithmeticError, AttributeError, LookupError, TypeError) as error:
            raise GorgonError(f"{path} has no valid model_config; download it again") from error
        if self.scheme:
            self.model[ROUNDED_KEY] = True

    @property
    def conversion_note(self) -> str | None:
        if not self.scheme or self.scheme.group_size == QUANTIZED_GROUP:
            return None
        return (
            f"Gorgon has no format for {self.quantization}'s groups of {self.scheme.group_size}, so its weights are "
            "rounded again, and take a quarter more room even at q4; MLC's q4f16_1 of the same model is more exact"
        )

    def generation_config(self) -> dict[str, Any]:
        declared = self._fields.get("eos_token_id")
        eos_ids = declared if isinstance(declared, list) else [declared]
        stops = [*eos_ids, *self._conversation("stop_token_ids", [])]
        sampling = {key: self._fields[key] for key in _SAMPLING_KEYS if key in self._fields}
        return {**sampling, "eos_token_id": sorted({stop for stop in stops if type(stop) is int})}

    def chat_template(self) -> str | None:
        """Returns MLC's description of a conversation as a Jinja template, or None if it has none."""
        roles = self._conversation("roles", {})
        separators = self._conversation("seps", [])
        if not (separators and {"user", "assistant"} <= roles.keys()):
            return None
        settings = {
            "roles": roles,
            "separators": {"user": separators[0], "assistant": separators[-1]},
            "wrappers": self._conversation("role_templates", {}),
            "system_wrapper": self._conversation("system_template", "{system_message}"),
            "default_system": self._conversation("system_message", ""),
            "before_content": self._conversation("role_content_sep", ""),
            "before_answer": self._conversation("role_empty_sep", ""),
            "role_after_system": self._conversation("add_role_after_system_message", True),
            "with_bos": bool(self._conversation("system_prefix_token_ids", [])),
        }
        # A JSON literal is a Jinja literal too.
        lines = [f"{{%- set {name} = {json.dumps(value, ensure_ascii=False)} -%}}" for name, value in settings.items()]
        return "\n".join([*lines, _TEMPLATE])

    def _conversation(self, key: str, default: Any) -> Any:
        conversation = self._fields.get("conv_template")  # early releases gave only a template's name
        value = conversation.get(key) if isinstance(conversation, dict) else None
        if value is not None and not isinstance(value, type(default)):
            raise GorgonError(f"conv_template.{key} in {self._path} has the wrong type; download it again")
        return default if value is None else value


def head_size(config: dict[str, Any]) -> int:
    return int(config.get("head_dim") or config["hidden_size"] // config["num_attention_heads"])


def _model_config(fields: dict[str, Any]) -> dict[str, Any]:
    outer = fields["model_config"]
    text = outer.get("text_config") or {}
    given = {**outer.get("kwargs", {}), **outer, **text.get("kwargs", {}), **text}
    family = _READ_AS.get(fields["model_type"], fields["model_type"])
    if fields["model_type"] == "phi-msft":
        given = _from_phi_msft(given)
    config = {key: value for key, value in given.items() if key not in _ENGINE_KEYS and value is not None}
    config |= {"model_type": family, "pad_token_id": None}  # a family's default may lie outside this vocabulary
    config.setdefault("tie_word_embeddings", family.startswith("gemma"))
    if given.get("position_embedding_base"):
        config["rope_theta"] = given["position_embedding_base"]
    window = given.get("sliding_window_size") or -1
    if window > 0 or family in ("mistral", "mixtral"):
        config.setdefault("sliding_window", window if window > 0 else None)
    contexts = [source.get("context_window_size") or -1 for source in (given, fields)]
    if context := next((context for context in contexts if context > 0), None):
        config.setdefault("max_position_embeddings", context)
    if scaling := config.get("rope_scaling"):
        # MLC copies these in from the top level.
        copied = {"max_position_embeddings"}
        if family == "phi3":
            copied.add("original_max_position_embeddings")
        config["rope_scaling"] = {key: value for key, value in scaling.items() if key not in copied}
    return config


def _from_phi_msft(given: dict[str, Any]) -> dict[str, Any]:
    config = {_PHI_MSFT_KEYS.get(key, key): value for key, value in given.items()}
    rotated = config.pop("rotary_dim")
    config["partial_rotary_factor"] = math.nextafter(rotated / head_size(config), 1)  # its product is rounded down
    return config


_TEMPLATE = """\
{%- set has_system = messages[0].role == "system" -%}
{%- set system = system_wrapper.replace("{system_message}", messages[0].content if has_system else default_system) -%}
{{- (bos_token if with_bos else "") + system -}}
{%- for message in (messages[1:] if has_system else messages) -%}
  {%- if message.role not in separators -%}
    {{- raise_exception("after the system message, only user and assistant may speak") -}}
  {%- endif -%}
  {%- if role_after_system or not system or not loop.first -%}{{- roles[message.role] + before_content -}}{%- endif -%}
  {%- set slot = "{" + message.role + "_message}" -%}
  {{- wrappers.get(message.role, slot).replace(slot, message.content) + separators[message.role] -}}
{%- endfor -%}
{%- if add_generation_prompt -%}{{- roles["assistant"] + before_answer -}}{%- endif -%}"""
