"""Builds llguidance's matchers, within limits on the work of one step.

A matcher's copies share its lexer, which grows as they run. Once the lexer has passed a limit, all of them fail.
"""

import random
import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import cached_property
from typing import TYPE_CHECKING, TypeVar

import numpy as np

from gorgon.errors import GorgonError
from gorgon.runtime.text.token_trie import TokenTrie

if TYPE_CHECKING:
    from llguidance import LLMatcher, LLTokenizer

# Fuel counts the work on regular expressions, and items that of the parser. A million of either takes about 70 ms.
INITIAL_FUEL = 1_000_000
_STEP_FUEL = 500_000
_STEP_ITEMS = 1_000_000
_ROW_ITEMS = 50_000  # an optional key takes four
_LEXER_STATES = 100_000
# A narrow matcher computes no masks, so its first fuel must last for whole answers.
_NARROW_FUEL = 50_000_000
_NARROW_ROW_ITEMS = 1_000_000
_PROBE_TOKENS = 32
_DEAD_END = "NoExtensionBias"  # llguidance's error where a grammar allows no token
# The compiler takes about 4 kB of stack for each subschema or rule on a path, and an overflow ends the process.
_STACK_BYTES = 128 << 20
_SHALLOW_GRAMMAR = 1000  # characters, which cannot nest deeply enough to need it
_stack_size_lock = threading.Lock()

_Result = TypeVar("_Result")


class UnenforceableFormat(GorgonError):
    def __init__(self, cause: str) -> None:
        super().__init__(f"response_format cannot be enforced: {cause}; correct it")
        self.cause = cause


class CompiledGrammar:
    """Hands out matchers that stand at the start of a grammar. Copy one before use."""

    def __init__(self, trie: TokenTrie, grammar: str, probed: bool) -> None:
        """A grammar that is `probed` is refused if a short random answer already passes the limits."""
        self.trie = trie
        self.text = grammar
        self.start = self._compile()
        if error := error_of(self.start):
            raise UnenforceableFormat("it allows no answer" if error.startswith(_DEAD_END) else error)
        if probed and (error := self._probe()) and not error.startswith(_DEAD_END):
            raise UnenforceableFormat(f"it is too ambiguous to follow ({error})")

    def renewed(self, failed: "LLMatcher") -> "LLMatcher":
        """Returns a start with another lexer than this one's. All answers that shared the old one share the new one."""
        if self.start is failed:
            self.start = self._compile()
        return self.start

    @cached_property
    def narrow_start(self) -> "LLMatcher":
        """The start for answers whose masks cost too much, and which go on with `TokenTrie.narrow_mask`."""
        return new_matcher(self.trie.tokenizer, self.text, _NARROW_FUEL, _NARROW_ROW_ITEMS)

    def _compile(self) -> "LLMatcher":
        matcher = new_matcher(self.trie.tokenizer, self.text)
        matcher.compute_bitmask()  # a grammar that allows nothing fails here
        return matcher

    def _probe(self) -> str:
        """Returns the error that a seeded random walk ends in, if any."""
        matcher = self.start.deep_copy()
        generator = random.Random(0)
        for _ in range(_PROBE_TOKENS):
            allowed = np.unpackbits(self.trie.mask(matcher).view(np.uint8), bitorder="little")
            allowed[[end for end in self.trie.ends if end < len(allowed)]] = 0
            if not allowed.any():
                break
            token = int(generator.choice(np.flatnonzero(allowed)))
            matcher.consume_token(self.trie.reading(matcher, token))
        return error_of(matcher)


def new_matcher(
    tokenizer: "LLTokenizer", grammar: str, fuel: int = INITIAL_FUEL, row_items: int = _ROW_ITEMS
) -> "LLMatcher":
    """Compiles a grammar, without holding the GIL. A fault shows in `error_of` the result."""
    from llguidance import LLMatcher, LLParserLimits

    limits = LLParserLimits(
        initial_lexer_fuel=fuel,
        step_lexer_fuel=_STEP_FUEL,
        step_max_items=_STEP_ITEMS,
        max_items_in_row=row_items,
        max_lexer_states=_LEXER_STATES,
        verbose_errors=False,
    )
    return on_deep_stack(lambda text: LLMatcher(tokenizer, text, log_level=0, limits=limits), grammar)


def on_deep_stack(compile_grammar: Callable[[str], _Result], grammar: str) -> _Result:
    """Calls llguidance's compiler on a thread whose stack is large enough."""
    if len(grammar) <= _SHALLOW_GRAMMAR:
        return compile_grammar(grammar)
    with ThreadPoolExecutor(1, "gorgon-grammar") as executor:
        with _stack_size_lock:  # the size is the process's, and holds for any thread that starts meanwhile
            usual = threading.stack_size(_STACK_BYTES)
            try:
                result = executor.submit(compile_grammar, grammar)
            finally:
                threading.stack_size(usual)
        return result.result()


def error_of(matcher: "LLMatcher") -> str:
    """Returns the matcher's error on one line, or an empty string."""
    return cause_of(matcher.get_error())


def cause_of(error: object) -> str:
    """Returns the start of one of llguidance's errors, on one line."""
    return " ".join(str(error).split("<non-verbose/>")[0].split("<backtrace>")[0].split())[:300]
