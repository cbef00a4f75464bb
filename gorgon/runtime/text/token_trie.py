"""A tokenizer's vocabulary as llguidance sees it.

To llguidance, a token is either text or special. A rule such as `<[7]>` or `<think>` names a special token, and no
string or regular expression matches one. An added token that has text must be both, so it is special under its own id,
and text under the id of a twin beyond the vocabulary.
"""

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING

import numpy as np

from gorgon.errors import GorgonError
from gorgon.runtime.text.tokenizer import Tokenizer

if TYPE_CHECKING:
    from llguidance import LLMatcher

MASK_BITS = 32  # tokens in one word of a mask
# llguidance tokenises all forced text at every step, and only its first tokens are used.
_LONGEST_FORCED = 1024  # characters
_SENTINEL = "\x02"  # which merges with nothing


class TokenTrie:
    """Building it holds the GIL, for about a second with the largest vocabularies."""

    def __init__(self, tokenizer: Tokenizer, vocabulary: int) -> None:
        from llguidance import LLTokenizer, TokenizerWrapper

        self.ends = tokenizer.stop_ids
        ends = sorted(token for token in self.ends if token < vocabulary)
        if not ends:
            raise GorgonError("response_format needs an end-of-text token; set eos_token_id in the checkpoint")
        self.words = -(-vocabulary // MASK_BITS)
        tokens = tokenizer.vocabulary_bytes()
        tokens += [b""] * (-len(tokens) % MASK_BITS)
        added = {token: text for token, text in tokenizer.added_tokens.items() if token < vocabulary}

        # Each word of the mask that holds such tokens has a twin word, so that one OR folds the twins back.
        with_text = [token for token in added if tokens[token] and token not in self.ends]
        words = sorted({token // MASK_BITS for token in with_text})
        starts = {word: len(tokens) + number * MASK_BITS for number, word in enumerate(words)}
        self._twin_words = slice(len(tokens) // MASK_BITS, len(tokens) // MASK_BITS + len(words))
        self._twinned_words = np.array(words, np.intp)
        self._twins = {token: starts[token // MASK_BITS] + token % MASK_BITS for token in with_text}
        self._originals = {twin: token for token, twin in self._twins.items()}
        tokens += [b""] * (len(words) * MASK_BITS)
        for token, twin in self._twins.items():
            tokens[twin] = tokens[token]
        self._twin_bits = _packed(np.array(list(map(bool, tokens))))[self._twin_words]

        single = {text[0]: token for token, text in enumerate(tokens) if len(text) == 1}
        self._shortest = sorted({*self.originals(list(single.values())), *added, *ends})
        for token, text in added.items():
            tokens[token] = text.encode()
        source = _Source(tokenizer, tokens, list(added), ends[0], self._twins, single)
        self.tokenizer = LLTokenizer(TokenizerWrapper(source), eos_token=ends)
        tokens.clear()  # the trie has its own copy

    def mask(self, matcher: "LLMatcher") -> np.ndarray:
        """Returns the mask of the tokens that may come next."""
        whole = np.frombuffer(matcher.compute_bitmask(), np.int32)
        mask = whole[: self.words].copy()
        mask[self._twinned_words] |= whole[self._twin_words] & self._twin_bits
        return mask

    def narrow_mask(self, matcher: "LLMatcher") -> np.ndarray:
        """Returns a mask of only single bytes and added tokens, which spell any text at a fraction of the cost."""
        allowed = np.zeros(self.words * MASK_BITS, bool)
        for token in self._shortest:
            if token < len(allowed):
                allowed[token] = matcher.validate_tokens([self.reading(matcher, token)])
        return _packed(allowed) if allowed.any() else self.mask(matcher)

    def reading(self, matcher: "LLMatcher", token: int) -> int:
        """Returns the id under which the matcher takes a token. A rule that names the token comes before its text."""
        return self._twins[token] if token in self._twins and not matcher.validate_tokens([token]) else token

    def originals(self, tokens: Sequence[int]) -> list[int]:
        """Returns the model's ids for the matcher's."""
        return [self._originals.get(token, token) for token in tokens]


class _Source:
    """What llguidance asks of a tokenizer. It must not refer to the trie, as Python cannot collect that cycle."""

    bos_token_id = None

    def __init__(
        self,
        tokenizer: Tokenizer,
        tokens: list[bytes],
        special: list[int],
        end: int,
        twins: Mapping[int, int],
        single: Mapping[int, int],
    ) -> None:
        self.tokens = tokens
        self.special_token_ids = special
        self.eos_token_id = end
        self._tokenizer = tokenizer
        self._twins = twins
        self._single = single
        # SentencePiece puts a space before a text, so a sentinel goes first and takes it.
        self._lead = "" if self._spelled(tokenizer.encode_rendered("a")) == b"a" else _SENTINEL
        self._lead_length = len(tokenizer.encode_rendered(self._lead))

    def __call__(self, text: str) -> list[int]:
        """Returns the ids of text that the grammar forces in the middle of an answer."""
        text = text[:_LONGEST_FORCED]
        tokens = self._tokenizer.encode_rendered(self._lead + text)[self._lead_length :]
        if self._spelled(tokens) != text.encode():  # a normaliser changed it, or it holds a special token's text
            return [self._single[byte] for byte in text.encode() if byte in self._single]
        return [self._twins.get(token, token) for token in tokens]

    def _spelled(self, tokens: Sequence[int]) -> bytes:
        return b"".join(map(self._tokenizer.token_bytes, tokens))


def _packed(allowed: np.ndarray) -> np.ndarray:
    return np.packbits(allowed, bitorder="little").view(np.int32)
