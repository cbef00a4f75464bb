"""Only a chat template may put control tokens in a prompt; a message's text stays text."""

import itertools
import re
import secrets
from collections import Counter
from collections.abc import Mapping
from contextlib import suppress
from functools import cached_property
from typing import Any

import tokenizers

from gorgon.errors import GorgonError
from gorgon.runtime.text.chat_template import ChatTemplate, map_strings
from gorgon.support.prefix_patterns import longest_of

_LONG_TEXT = 1 << 14  # characters; from here on, tokenising takes long enough to hold up the loop's thread
_SECRET_BITS = 96  # too many for a message to guess
_ID_DIGITS = 10  # of a token id in a mask, enough for 32 bits
_MAX_MASKS = 1 << 16  # in a chat; each is about 40 characters, and a template copies the text several times
_STEERING_KEYS = ("role", "type", "reasoning_effort")  # whose values choose a template's branches


class ControlTokenGuard:
    """Keeps the text of control tokens inside messages from being encoded as those tokens.

    Such text is masked while the template runs. Then the template's own control tokens are renamed to aliases that a
    copy of the tokenizer knows, and the text is put back. Encoding the prompt in pieces instead would change the
    spaces that SentencePiece vocabularies add and strip around them.
    """

    def __init__(self, backend: tokenizers.Tokenizer, tokens: dict[int, tokenizers.AddedToken]) -> None:
        self._backend = backend
        self._tokens = tokens
        self._ids = {token.content: token_id for token_id, token in tokens.items()}
        # A mask is this number and the token's id. Digits pass unchanged through tojson, trim and upper.
        self._secret = str(secrets.randbits(_SECRET_BITS) | 1 << _SECRET_BITS)
        controls = longest_of(sorted(self._ids)) if self._ids else "(?!)"  # the latter matches nothing
        # A template's error may quote a mask, so what would give a control token has secrets of its own.
        self._voucher = secrets.token_hex(16)
        self._alias_secret = secrets.randbits(_SECRET_BITS)
        self._renamed: dict[ChatTemplate, ChatTemplate] = {}
        # With anything optional before them, `re` would try every token at every character, and hold the GIL.
        self._control = re.compile(f"({controls})({self._voucher})?")
        self._mask_or_control = re.compile(rf"{self._secret}(\d{{{_ID_DIGITS}}})|{controls}")

    def render(self, template: ChatTemplate, chat: list[dict[str, Any]], variables: Mapping[str, Any]) -> str:
        """Returns the template's text for a chat, with the messages' own control-token text masked."""
        masks = itertools.count(1)

        def counted_mask(match: re.Match[str]) -> str:
            if next(masks) > _MAX_MASKS:
                raise GorgonError(f"the messages spell out special tokens over {_MAX_MASKS} times; send fewer")
            return self._mask_of(match)

        masked = map_strings([chat, variables], lambda text: self._control.sub(counted_mask, text))
        # A template that cuts or joins text can make a control token of harmless halves. Some make them of roles.
        if assembled := self._assembled(template, *masked):
            roles = [{"role": message["role"], "content": "x"} for message in chat]
            by_design = self._assembled(template, roles, {})
            # Others make all their tokens of parts, also those that only tools, calls and thoughts bring.
            if assembled - by_design:
                with suppress(GorgonError):
                    by_design |= self._assembled(template, *_blanked(masked, template))
            for token in assembled - by_design:
                raise GorgonError(f"the chat template joins parts of the messages into {token}; reword them")
        return template.render(*masked)

    def vouch(self, text: str) -> str:
        """Marks the control tokens in the text, so that `render` leaves them unmasked."""
        return self._control.sub(lambda match: match[1] + self._voucher, text)

    def mask(self, text: str) -> str:
        return self._control.sub(self._mask_of, text)

    def unmask(self, text: str) -> str:
        return self._mask_or_control.sub(lambda match: self._masked_text(match[1]) if match[1] else match[0], text)

    def is_masked(self, text: str) -> bool:
        return self._secret in text

    def encode(self, text: str) -> list[int]:
        """Returns the ids of rendered text: control tokens as themselves, and masks as the spelling of theirs."""

        def rewrite(match: re.Match[str]) -> str:
            return self._masked_text(match[1]) if match[1] else self._alias(self._ids[match[0]])

        plain, real_ids = self._plain_backend
        ids = []
        for token_id in encode_text(plain, self._mask_or_control.sub(rewrite, text), add_special_tokens=False):
            if token_id in self._tokens and token_id != self._unknown_id:
                # Unigram vocabularies hold their control tokens as ordinary pieces too.
                spelling = self._tokens[token_id].content
                ids += [piece.id for character in spelling for piece in plain.model.tokenize(character)]
            else:
                ids.append(real_ids.get(token_id, token_id))
        return ids

    def _assembled(self, template: ChatTemplate, chat: list[Any], variables: Mapping[str, Any]) -> Counter[str]:
        """Counts the control tokens that still appear once all that were written whole are renamed."""

        def rename(text: str) -> str:
            return self._control.sub(lambda match: f"{self._secret}:{self._ids[match[1]]}:", text)

        if template not in self._renamed:
            self._renamed[template] = template.rewritten(rename)
        text = self._renamed[template].render(*map_strings([chat, variables], rename))
        return Counter(match[1] for match in self._control.finditer(text))

    def _mask_of(self, match: re.Match[str]) -> str:
        control, voucher = match.groups()
        return control if voucher else f"{self._secret}{self._ids[control]:0{_ID_DIGITS}d}"

    def _masked_text(self, numeral: str) -> str:
        masked = self._tokens.get(int(numeral))
        return masked.content if masked else ""

    def _alias(self, token_id: int) -> str:
        return f"<{self._alias_secret}:{token_id}>"

    @cached_property
    def _unknown_id(self) -> int | None:
        pieces = self._backend.model.tokenize("\U0010fffd") if self._tokens else []
        return pieces[0].id if pieces else None

    @cached_property
    def _plain_backend(self) -> tuple[tokenizers.Tokenizer, dict[int | None, int]]:
        """The copy of the tokenizer that reads special tokens as text, and the real id of each alias."""
        plain = tokenizers.Tokenizer.from_str(self._backend.to_str())
        plain.encode_special_tokens = True
        aliases = []
        for token_id, token in self._tokens.items():
            flags = {"lstrip": token.lstrip, "rstrip": token.rstrip, "normalized": token.normalized}
            aliases.append(tokenizers.AddedToken(self._alias(token_id), **flags))
        plain.add_tokens(aliases)
        return plain, {plain.token_to_id(self._alias(token_id)): token_id for token_id in self._tokens}


def _blanked(value: Any, template: ChatTemplate) -> Any:
    """Returns data of the same shape without its own words, which leaves only the keys that the template names."""
    if isinstance(value, list):
        return [_blanked(item, template) for item in value]
    if not isinstance(value, dict):
        return "x" * len(value) if isinstance(value, str) else value
    blanked = {}
    for number, (key, item) in enumerate(value.items()):
        is_named = str(key).isidentifier() and template.mentions(str(key))
        steers = key in _STEERING_KEYS and isinstance(item, str) and item.isidentifier()
        blanked[key if is_named else f"x{number}"] = item if steers else _blanked(item, template)
    return blanked


def check_text(text: str) -> None:
    """Refuses what a tokenizer cannot take."""
    if not isinstance(text, str):
        raise GorgonError(f"cannot tokenise a {type(text).__name__}; give a string")
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise GorgonError(
            f"the text holds the lone surrogate U+{ord(text[error.start]):04X}; send valid Unicode"
        ) from error


def encode_text(backend: tokenizers.Tokenizer, text: str, add_special_tokens: bool) -> list[int]:
    check_text(text)
    if len(text) > _LONG_TEXT:  # only the batch call lets other threads, such as the loop's, run meanwhile
        return backend.encode_batch_fast([text], add_special_tokens=add_special_tokens)[0].ids
    return backend.encode(text, add_special_tokens=add_special_tokens).ids
