"""A GGUF's tokens and their roles. As in llama.cpp, some tokens are known by their text, whatever the file says."""

import enum
from collections import Counter
from typing import Any

from gorgon.checkpoints.gguf.header import quoted
from gorgon.checkpoints.gguf.tokenizer.fields import Fields
from gorgon.errors import GorgonError
from gorgon.formats.fill_in import FILL_IN_TOKENS

Kind = enum.IntEnum("Kind", "NORMAL UNKNOWN CONTROL USER_DEFINED UNUSED BYTE")
SPECIAL_KINDS = (Kind.UNKNOWN, Kind.CONTROL)
ADDED_KINDS = (*SPECIAL_KINDS, Kind.USER_DEFINED)  # matched whole, before the text is split
SENTENCEPIECE = "llama"
WORLD = "rwkv"
WORDPIECE = "bert"
UNIGRAM = "t5"
SPACE = "\u2581"  # as SentencePiece spells it

_MODELS = (SENTENCEPIECE, "gpt2", "gemma4", WORLD)
_ENCODER_MODELS = (WORDPIECE, UNIGRAM, "gpt2")
_NAMED_ROLES = {"bos": "bos", "eos": "eos", "unk": "unknown", "sep": "seperator", "pad": "padding", "mask": "mask"}
_SENTENCEPIECE_IDS = {"unk": 0, "bos": 1, "eos": 2}
_END_TOKENS = (
    *("<|eot_id|>", "<|eom_id|>", "<|im_end|>", "<|end|>", "<|endoftext|>", "<|end_of_text|>", "</s>", "<eos>"),
    *("<|return|>", "<|call|>", "<|calls|>", "<|flush|>", "<end_of_turn>", "<end_of_utterance>", "<turn|>"),
    *("<|tool_response>", "<EOT>", "_<EOT>", "[EOT]", "[EOS]", "[e~[", "<\uff5cend▁of▁sentence\uff5c>"),
)
_WORLD_BLANK_LINE = r"\n\n"  # ends a turn, though the first files do not say so
_OLDER_INFILL_ROLES = {"fim_pre": "prefix", "fim_suf": "suffix", "fim_mid": "middle"}
_ENDING_INFILL_ROLES = ("fim_pad", "fim_rep", "fim_sep")
_HARMONY_MARKERS = ("<|channel|>", "<|message|>", "<|start|>", "<|constrain|>")  # these show in an answer


class Vocabulary:
    def __init__(self, fields: Fields) -> None:
        self._fields = fields
        self.model = self._read_model()
        listed = fields.array("tokenizer.ggml.tokens", str)
        self.tokens = [token or f"[EMPTY_{token_id}]" for token_id, token in enumerate(listed)]
        self.ids = {token: token_id for token_id, token in enumerate(self.tokens)}
        if not self.tokens:
            raise fields.damaged("tokenizer.ggml.tokens is missing or empty")
        if len(self.ids) < len(self.tokens):
            [(token, _)] = Counter(self.tokens).most_common(1)
            raise fields.damaged(f"the token {quoted(token)} is listed twice")
        self.kinds: list[int] = self._per_token("tokenizer.ggml.token_type", int, Kind.NORMAL)
        self.scores: list[float] = self._per_token("tokenizer.ggml.scores", int | float, 0.0)
        self.named_ids = self._read_named_ids()
        self.end_ids = [] if fields.is_of_encoder else self._mark_known_tokens()

    def _read_model(self) -> str:
        model = self._fields.value("tokenizer.ggml.model", str, "none")
        if model in ("none", "no_vocab"):
            raise GorgonError(f"{self._fields.path} holds no tokenizer; use a GGUF that was converted with one")
        known = _ENCODER_MODELS if self._fields.is_of_encoder else _MODELS
        if model not in known:
            raise GorgonError(
                f"{self._fields.path} has the tokenizer model {quoted(model)} (tokenizer.ggml.model), and "
                f"Gorgon reads {', '.join(known)}; use the model's Hugging Face checkpoint"
            )
        return model

    def _per_token(self, key: str, kind: Any, default: Any) -> list[Any]:
        values = self._fields.array(key, kind) or [default] * len(self.tokens)
        if len(values) < len(self.tokens):
            raise self._fields.damaged(f"{key} has {len(values)} entries for {len(self.tokens)} tokens")
        return values[: len(self.tokens)]

    def _declared_id(self, *roles: str | None, default: int | None = None) -> int | None:
        """Returns the id of the first role that has one. An id beyond the vocabulary counts as absent."""
        declared = [self._fields.value(f"tokenizer.ggml.{role}_token_id", int) for role in roles if role]
        return next((i for i in (*declared, default) if i is not None and 0 <= i < len(self.tokens)), None)

    def _read_named_ids(self) -> dict[str, int]:
        defaults = _SENTENCEPIECE_IDS if self.model == SENTENCEPIECE else {}
        if self.model == WORLD:  # it has one control token, and some files name ordinary ones by mistake
            return {"bos": 0, "eos": 0}
        ids = {name: self._declared_id(role, default=defaults.get(name)) for name, role in _NAMED_ROLES.items()}
        return {name: token_id for name, token_id in ids.items() if token_id is not None}

    def _mark_known_tokens(self) -> list[int]:
        """Corrects the kinds of the tokens that are known by their text, and returns the ids that end generation."""
        ends = {self.named_ids.get("eos"), self._declared_id("eot"), self._declared_id("eom")}
        if self.model == WORLD:
            ends.add(self.ids.get(_WORLD_BLANK_LINE))
        ends.update(self._mark(token, Kind.CONTROL) for token in _END_TOKENS)
        for role, spellings in FILL_IN_TOKENS.items():
            token_id = self._declared_id(role, _OLDER_INFILL_ROLES.get(role))
            if token_id is None and (found := [token for token in spellings if token in self.ids]):
                token_id = self._mark(found[0], Kind.CONTROL)
            if role in _ENDING_INFILL_ROLES:
                ends.add(token_id)
        for token in _HARMONY_MARKERS:
            self._mark(token, Kind.USER_DEFINED)
        # In Harmony and its like, <|end|> only closes one message of an answer.
        if self.ids.keys() & {"<|call|>", "<|calls|>"} and self.ids.keys() & {"<|return|>", "<|flush|>"}:
            ends.discard(self._mark("<|end|>", Kind.USER_DEFINED))
        if "<|tool_response>" in self.ids:  # in Gemma 4, </s> is HTML
            ends.discard(self._mark("</s>", Kind.NORMAL))
        return sorted(token_id for token_id in ends if token_id is not None)

    def _mark(self, token: str, kind: Kind) -> int | None:
        token_id = self.ids.get(token)
        if token_id is not None:
            self.kinds[token_id] = kind
        return token_id
