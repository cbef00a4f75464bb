"""A checkpoint's tokenizer and its text settings: chat template, stop tokens and sampling defaults."""

import contextlib
import os
import re
from collections.abc import Iterable, Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

import tokenizers

from gorgon.errors import GorgonError
from gorgon.runtime.images.base import ImageProcessor
from gorgon.runtime.text.chat_template import Chat, ChatTemplate, check_messages
from gorgon.runtime.text.control_tokens import ControlTokenGuard, check_text, encode_text
from gorgon.runtime.text.fitting import fit_chat
from gorgon.runtime.text.fitting.continuing import render_continued
from gorgon.runtime.text.fitting.probe import Probe
from gorgon.runtime.text.generation_config import GenerationConfig
from gorgon.runtime.text.turn_ending import end_of_turn_ids
from gorgon.support.byte_level import BYTE_OF_CHARACTER
from gorgon.support.files import one_line, read_json, read_text

_NO_TOKEN = 2**32 - 1
_TOKEN_FLAGS = ("single_word", "lstrip", "rstrip", "normalized", "special")
_TURN_MARKER = re.compile(r"<[|\uff5c].+[|\uff5c]>")
_BYTE_TOKEN = re.compile(r"<0x([0-9A-Fa-f]{2})>")


class Tokenizer:
    """Turns text into token ids and back. It is read from the `TEXT_FILES` of a checkpoint or bundle folder."""

    def __init__(self, folder: Path) -> None:
        # An engine sets its model's processor, or the error for an image that is sent to it.
        self.image_processor: ImageProcessor | str = "the model takes only text; leave out the images"
        self._folder = Path(folder)
        self._backend = _load_backend(self._folder / "tokenizer.json")
        self._config = self._optional_json("tokenizer_config.json")
        self._named_tokens = self._read_named_tokens()
        self._add_configured_tokens()
        self._added = self._backend.get_added_tokens_decoder()
        self._pieces: dict[tuple[int, bool], bytes] = {}
        self._probes: dict[tuple[str, bool], Probe] = {}
        self._generation_config = self._optional_json("generation_config.json")
        self.generation = GenerationConfig(self._generation_config)
        self.generation_defaults = self.generation.defaults
        # Every file is read now, since the folder may be in a cache that is cleared while the engine runs.
        self._model_config = self._optional_json("config.json")
        with contextlib.suppress(GorgonError):  # a broken template is reported to the first chat
            self._template  # noqa: B018

    @cached_property
    def size(self) -> int:
        """The highest token id plus one."""
        count = self._backend.get_vocab_size(with_added_tokens=False)
        # Listing a vocabulary is slow, and needed only when its ids have gaps.
        if None in map(self._backend.model.id_to_token, range(count)):
            count = max(self._backend.get_vocab(with_added_tokens=False).values()) + 1
        return max(count, max(self._added, default=-1) + 1)

    @cached_property
    def stop_ids(self) -> frozenset[int]:
        """Every token that ends an answer."""
        config = self._model_config
        ids: list[Any] = []
        for settings in (self._generation_config, config, config.get("text_config")):
            declared = settings.get("eos_token_id") if isinstance(settings, dict) else None
            ids += declared if isinstance(declared, list) else [declared]
        names = [self._named_tokens[key] for key in ("eos_token", "eot_token") if key in self._named_tokens]
        ids += [self._backend.token_to_id(name) for name in names]
        ids += end_of_turn_ids(self._render_own, self.added_tokens)
        return frozenset(token_id for token_id in ids if type(token_id) is int and token_id >= 0)

    @cached_property
    def added_tokens(self) -> dict[int, str]:
        """The text of each token that is matched whole, special or not."""
        return {token_id: token.content for token_id, token in self._added.items()}

    @cached_property
    def enclosing_ids(self) -> tuple[list[int], list[int]]:
        """The special tokens that `encode` puts before a text, and after it."""
        runs = ids_around_text(self._backend)
        return runs[0], runs[-1]

    @cached_property
    def pair_layout(self) -> list[tuple[int | str, int]]:
        """The parts of a pair, each with its token type: special tokens' ids, and "A" and "B" for the texts."""
        places: dict[int, int | str] = {_NO_TOKEN: "A", _NO_TOKEN - 1: "B"}
        first, second = (_placeholder(self._backend, place) for place in places)
        pair = self._backend.post_process(first, second)
        return [(places.get(token_id, token_id), kind) for token_id, kind in zip(pair.ids, pair.type_ids, strict=True)]

    @property
    def has_chat_template(self) -> bool:
        return self._template is not None

    def template_mentions(self, text: str) -> bool:
        return self._template is not None and self._template.mentions(text)

    def to_json(self) -> str:
        """Returns the text of tokenizer.json, with the tokens that only the config declares."""
        return self._backend.to_str()

    def encode(self, text: str) -> list[int]:
        """Returns the ids of raw text, with the special tokens that the tokenizer adds around it."""
        return encode_text(self._backend, text, add_special_tokens=True)

    def encode_many(self, texts: Sequence[str]) -> list[list[int]]:
        """Returns the ids of each raw text, without the special tokens around it. Other threads run meanwhile."""
        for text in texts:
            check_text(text)
        return [each.ids for each in self._backend.encode_batch_fast(texts, add_special_tokens=False)]

    def encode_chat(self, messages: Sequence[Mapping[str, Any]], /, **template_variables: Any) -> list[int]:
        """Returns the ids of a chat, ready for the answer. Only the template can put control tokens in it."""
        return self.encode_rendered(self.render_chat(messages, **template_variables))

    def encode_rendered(self, text: str) -> list[int]:
        """Returns the ids of what `render_chat` returned."""
        # As in transformers, BOS is the template's to add: the tokenizer's would be a second one.
        if self._guard.is_masked(text):
            return self._guard.encode(text)
        return encode_text(self._backend, text, add_special_tokens=False)

    def render_chat(
        self, messages: Sequence[Mapping[str, Any]], /, continue_final_message: bool = False, **template_variables: Any
    ) -> str:
        """Fits a chat to the template and returns its text, in which the messages' own control tokens are masked.

        With `continue_final_message`, the text ends where the last message does, and its turn stays open.
        """
        chat = check_messages(messages)
        if continue_final_message:
            return render_continued(self._render, chat, template_variables)
        return self._render(chat, template_variables)

    def render_as_given(self, messages: Sequence[Mapping[str, Any]], /, **template_variables: Any) -> str:
        """Is `render_chat` without fitting the chat, which is how the C runtime renders."""
        chat = check_messages(messages)
        return self._guard.render(self._required_template(), chat, template_variables)

    def probe(self, template_variables: Mapping[str, Any]) -> Probe:
        """Returns what is known about the template that these variables select."""
        template = self._required_template()
        key = template.selected(template_variables), bool(template_variables.get("tools"))
        if key not in self._probes:
            self._probes[key] = Probe(template, *key)
        return self._probes[key]

    def trusted(self, text: str) -> str:
        """Marks Gorgon's own text for a message, so that the control tokens in it stay control tokens."""
        return self._guard.vouch(text)

    def untrusted(self, text: str) -> str:
        """Masks the control tokens in a user's text, so that `encode_rendered` reads them as text."""
        return self._guard.mask(text)

    def unmasked(self, text: str) -> str:
        """Returns rendered text for a person to read, in which control tokens and their look-alikes are the same."""
        return self._guard.unmask(text)

    def decode(self, ids: Iterable[int]) -> str:
        """Returns the text of the ids, without special tokens. Bytes that are not UTF-8 become U+FFFD."""
        with_text = filter(self.has_text, ids)
        pieces = (self.token_bytes(token_id, first=index == 0) for index, token_id in enumerate(with_text))
        return b"".join(pieces).decode("utf-8", "replace")

    def has_text(self, token_id: int) -> bool:
        """Returns False for special tokens, and for a model's spare rows that have no token."""
        if token_id in self._added:
            return not self._added[token_id].special
        return 0 <= token_id < 2**32 and self._backend.id_to_token(token_id) is not None

    def token_bytes(self, token_id: int, first: bool = False) -> bytes:
        """Returns the UTF-8 that a token adds, which may be part of a character.

        The `first` token of a text may lose its leading space.
        """
        token_id = int(token_id)
        key = (token_id, first)
        if key not in self._pieces:
            self._pieces[key] = self._spell(token_id, first)
        return self._pieces[key]

    def vocabulary_bytes(self) -> list[bytes]:
        """Returns the `token_bytes` of every id, without keeping them."""
        return [self._spell(token_id, first=False) for token_id in range(self.size)]

    def _render(self, chat: Chat, variables: Mapping[str, Any]) -> str:
        return self._guard.render(self._required_template(), *fit_chat(self.probe(variables), chat, variables))

    def _render_own(self, chat: Chat, variables: Mapping[str, Any]) -> str:
        """Renders a chat of Gorgon's own. It needs no guard, which would compile the template a second time."""
        return self._required_template().render(*fit_chat(self.probe(variables), chat, variables))

    def _required_template(self) -> ChatTemplate:
        if self._template is None:
            raise GorgonError(
                "the model has no chat template; send raw text, use an instruction-tuned model, "
                "or add a chat_template.jinja to its folder"
            )
        return self._template

    def _spell(self, token_id: int, first: bool) -> bytes:
        token = self._backend.id_to_token(token_id) if self.has_text(token_id) else None
        if token is None:
            return b""
        decoder = self._backend.decoder
        decode = decoder.decode if decoder is not None else " ".join
        # Decoders strip the leading space of a text, so any other token is decoded behind a letter.
        text = decode([token]) if first else decode(["a", token])[1:]
        if "\ufffd" in text:  # the decoder hides the bytes of an incomplete character
            if byte := _BYTE_TOKEN.fullmatch(token):
                return bytes.fromhex(byte[1])
            byte_level = decode(["Ã©"]) == "é"
            if byte_level and all(character in BYTE_OF_CHARACTER for character in token):
                return bytes(BYTE_OF_CHARACTER[character] for character in token)
        return text.encode()

    def _optional_json(self, name: str) -> dict[str, Any]:
        path = self._folder / name
        return read_json(path) if os.path.lexists(path) else {}

    def _read_named_tokens(self) -> dict[str, str]:
        """Returns the text of bos_token, eos_token and the like, by name."""
        older = self._optional_json("special_tokens_map.json")
        extra = self._config.get("extra_special_tokens")
        # As in transformers, the older file has the last word only for configs from before it was superseded.
        settings = older | self._config if "added_tokens_decoder" in self._config else self._config | older
        settings |= extra if isinstance(extra, dict) else {}
        contents = {key: _token_content(value) for key, value in settings.items() if key.endswith("_token")}
        return {key: content for key, content in contents.items() if content}

    def _add_configured_tokens(self) -> None:
        """Adds the tokens that only the config declares, and makes those it names special, as transformers does."""
        backend = self._backend
        added = {token.content: token for token in backend.get_added_tokens_decoder().values()}
        declared = self._config.get("added_tokens_decoder")
        declared = declared if isinstance(declared, dict) else {}
        for _, fields in sorted(declared.items(), key=lambda item: item[0].zfill(10)):  # by id, which is a numeral
            if isinstance(fields, dict) and (content := _token_content(fields)) and content not in added:
                flags = {name: bool(fields[name]) for name in _TOKEN_FLAGS if name in fields}
                added[content] = tokenizers.AddedToken(content, **flags)
                backend.add_tokens([added[content]])
        names: list[str | None] = [*self._named_tokens.values()]
        for key in ("additional_special_tokens", "extra_special_tokens"):
            if isinstance(self._config.get(key), list):
                names += map(_token_content, self._config[key])
        for name in names:
            if name and backend.token_to_id(name) is not None and not (name in added and added[name].special):
                backend.add_special_tokens([added.get(name, name)])

    @cached_property
    def _template(self) -> ChatTemplate | None:
        # Errors name a file without its folder, which may hold only a copy.
        path = self._folder / "chat_template.jinja"
        if os.path.lexists(path):
            return ChatTemplate(read_text(path), path.name, self._named_tokens)
        for name in ("tokenizer_config.json", "chat_template.json"):
            if templates := self._optional_json(name).get("chat_template"):
                return ChatTemplate(templates, name, self._named_tokens)
        return None

    @cached_property
    def _guard(self) -> ControlTokenGuard:
        def is_control(token: tokenizers.AddedToken) -> bool:
            # Some families leave their turn markers unflagged.
            marker = _TURN_MARKER.fullmatch(token.content)
            return token.special or bool(marker and self.template_mentions(token.content))

        controls = {token_id: token for token_id, token in self._added.items() if is_control(token)}
        return ControlTokenGuard(self._backend, controls)


def ids_around_text(backend: tokenizers.Tokenizer) -> list[list[int]]:
    """Returns the runs of ids that the post-processor puts around a text: two, unless it repeats or drops the text."""
    runs: list[list[int]] = [[]]
    for token_id in backend.post_process(_placeholder(backend, _NO_TOKEN)).ids:
        if token_id == _NO_TOKEN:
            runs.append([])
        else:
            runs[-1].append(token_id)
    return runs


def _placeholder(backend: tokenizers.Tokenizer, token_id: int) -> tokenizers.Encoding:
    """Returns one token of padding, which shows where a text goes whatever the vocabulary can spell."""
    text = backend.encode("", add_special_tokens=False)
    text.pad(1, pad_id=token_id)
    return text


def _token_content(value: Any) -> str | None:
    content = value.get("content") if isinstance(value, dict) else value
    return content if isinstance(content, str) else None


def _load_backend(path: Path) -> tokenizers.Tokenizer:
    if not os.path.lexists(path):
        raise GorgonError(f"{path} is missing; download it, or write it with transformers' tokenizer.save_pretrained")
    text = read_text(path)
    try:
        backend = tokenizers.Tokenizer.from_str(text)
    except Exception as error:  # tokenizers raises no narrower type
        read_json(path)  # words it better if the file is not even JSON
        raise GorgonError(f"{path} is not a valid tokenizer ({one_line(error)}); download it again") from error
    backend.no_truncation()
    backend.no_padding()
    return backend
