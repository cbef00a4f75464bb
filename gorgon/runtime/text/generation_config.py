"""What a model's generation_config.json asks of every answer."""

import logging
import math
from collections.abc import Mapping
from typing import Any

from gorgon.errors import GorgonError
from gorgon.support.files import one_line

_SAMPLING_OPTIONS = ("temperature", "top_k", "top_p", "min_p", "repetition_penalty")
# The keys that change an answer in transformers or llama.cpp but not here, each with the values that change nothing.
_UNAPPLIED: dict[str, tuple[float, ...]] = {
    **dict.fromkeys(["max_new_tokens", "forced_bos_token_id", "forced_eos_token_id"], ()),
    **dict.fromkeys(["min_length", "min_new_tokens", "max_time", "stop_strings", "token_healing"], (0,)),
    **dict.fromkeys(["begin_suppress_tokens", "bad_words_ids", "force_words_ids", "constraints"], (0,)),
    **dict.fromkeys(["sequence_bias", "no_repeat_ngram_size", "encoder_no_repeat_ngram_size"], (0,)),
    **dict.fromkeys(["top_h", "epsilon_cutoff", "eta_cutoff", "penalty_alpha", "dola_layers"], (0,)),
    **dict.fromkeys(["exponential_decay_length_penalty", "watermarking_config"], (0,)),
    **dict.fromkeys(["presence_penalty", "frequency_penalty", "mirostat", "xtc_probability", "sequence"], (0,)),
    **dict.fromkeys(["num_beams", "num_return_sequences", "typical_p", "guidance_scale"], (1,)),
    "encoder_repetition_penalty": (1,),
    "penalty_last_n": (-1,),
}

_logger = logging.getLogger(__name__)


class GenerationConfig:
    def __init__(self, fields: Mapping[str, Any]) -> None:
        self._fields = {key: value for key, value in fields.items() if value not in (None, [], {})}
        self.defaults = self._read_defaults()
        self._suppressed = self._fields.get("suppress_tokens", [])
        if not isinstance(self._suppressed, list) or any(type(token) is not int for token in self._suppressed):
            raise self._invalid("suppress_tokens", "a list of token ids")

    def suppressed_ids(self, token_limit: int) -> list[int]:
        """Returns the ids below the limit that no answer may hold, in rising order."""
        return sorted({token for token in self._suppressed if 0 <= token < token_limit})

    def note_unapplied(self, model: str, token_limit: int, biases: int, context: int) -> None:
        """Names the settings that would change answers, and that an engine with these limits leaves out."""
        names = [key for key, value in self._fields.items() if key in _UNAPPLIED and value not in _UNAPPLIED[key]]
        longest = self._fields.get("max_length")
        if isinstance(longest, int) and longest < context:
            names.append("max_length")
        if len(self.suppressed_ids(token_limit)) > biases:
            names.append(f"suppress_tokens beyond the first {biases}")
        if names:
            _logger.warning("Gorgon does not apply these generation settings of %s: %s", model, ", ".join(names))

    def _read_defaults(self) -> dict[str, Any]:
        defaults = {}
        for name in _SAMPLING_OPTIONS:
            value = self._fields.get(name)
            if value is None:
                continue
            if type(value) not in (int, float) or not math.isfinite(value):
                raise self._invalid(name, "a number")
            defaults[name] = int(value) if name == "top_k" else float(value)
        if self._fields.get("do_sample") is False:
            defaults["temperature"] = 0.0
        elif self._fields.get("do_sample") is True:
            defaults.setdefault("temperature", 1.0)  # transformers does not save its own default
        return defaults

    def _invalid(self, name: str, wanted: str) -> GorgonError:
        value = one_line(repr(self._fields[name]), 80)
        return GorgonError(f"{name} in generation_config.json is {value}; make it {wanted}, or remove it")
