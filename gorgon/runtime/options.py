"""A request's options: their defaults and their checks."""

import itertools
import math
import secrets
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, fields
from typing import Any

from gorgon.errors import GorgonError
from gorgon.formats.manifest import Limits
from gorgon.formats.state import MAX_LOGPROBS
from gorgon.runtime.ranges import GREEDY_BELOW, LARGEST_BIAS, REAL_RANGES
from gorgon.support.checks import check_number

_RANGES: dict[str, tuple[type, float, float]] = {
    "max_tokens": (int, 1, math.inf),
    "top_k": (int, -1, math.inf),
    "seed": (int, -math.inf, math.inf),
    "logprobs": (int, 0, MAX_LOGPROBS),
    **{name: (float, *bounds) for name, bounds in REAL_RANGES.items()},
}
_MAX_NUMERAL_DIGITS = 19  # more than any token id has; int() refuses very long strings


@dataclass(frozen=True)
class Options:
    """A request's sampling and stopping options, which docs/usage.md describes."""

    max_tokens: int | None = None
    temperature: float = 0.0
    top_k: int = 0
    top_p: float = 1.0
    min_p: float = 0.0
    seed: int = field(default_factory=lambda: secrets.randbits(64))
    repetition_penalty: float = 1.0
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    logit_bias: Mapping[int, float] = field(default_factory=dict)
    logprobs: int | None = None  # how many of the likeliest tokens to report beside each chosen one
    stop: Sequence[str] = ()
    ignore_eos: bool = False
    response_format: Mapping[str, Any] | None = None
    medusa_choices: Sequence[tuple[int, ...]] = ()
    acceptance: str = "exact"

    @classmethod
    def resolve(
        cls,
        given: Mapping[str, Any],
        defaults: Mapping[str, Any],
        vocabulary: int,
        limits: Limits,
        suppressed: Sequence[int] = (),
    ) -> "Options":
        """Checks `given`. An option that is absent or None comes from `defaults`, or else is neutral.

        The `suppressed` tokens get the lowest bias, whatever the request gives them.
        """
        values = {**defaults, **{name: value for name, value in given.items() if value is not None}}
        known = [*(option.name for option in fields(cls)), "heads_top_k"]
        if unknown := sorted(values.keys() - set(known)):
            raise GorgonError(f"there is no option {unknown[0]!r}; the options are {', '.join(known)}")
        resolve_numbers(values, vocabulary)
        if values.get("acceptance", "exact") not in ("exact", "typical"):
            raise GorgonError(f"acceptance is {values['acceptance']!r}; give 'exact' or 'typical'")
        if values.get("ignore_eos", False) not in (True, False):
            raise GorgonError(f"ignore_eos is {values['ignore_eos']!r}; give True or False")
        biases = _biases(values.get("logit_bias", {}), vocabulary)
        if len(biases) > (room := limits.biases - len(suppressed)):
            raise GorgonError(f"logit_bias has {len(biases)} entries; give at most {room}")
        values["logit_bias"] = biases | dict.fromkeys(suppressed, -LARGEST_BIAS)
        values["stop"] = _stops(values.get("stop", ()))
        values["medusa_choices"] = _fixed_tree(values.get("medusa_choices"), values.pop("heads_top_k", None), limits)
        return cls(**values)


def resolve_numbers(values: dict[str, Any], vocabulary: int) -> None:
    """Checks the numeric options in place, and gives each the one form that the library understands."""
    if values.get("logprobs") is True:
        values["logprobs"] = 0
    elif values.get("logprobs") is False:
        del values["logprobs"]
    for name in values.keys() & _RANGES.keys():
        values[name] = check_number(name, values[name], *_RANGES[name])
    if "logprobs" in values:
        values["logprobs"] = min(values["logprobs"], vocabulary)
    if values.get("temperature", 0) < GREEDY_BELOW:
        values["temperature"] = 0.0
    if not 0 < values.get("top_k", 0) < vocabulary:
        values["top_k"] = 0


def _biases(given: Any, vocabulary: int) -> dict[int, float]:
    if not isinstance(given, Mapping):
        raise GorgonError("logit_bias must map token ids to numbers")
    biases = {}
    for key, given_bias in given.items():
        # JSON's keys are strings.
        is_numeral = isinstance(key, str) and key.isascii() and key.isdigit() and len(key) <= _MAX_NUMERAL_DIGITS
        token = check_number("a logit_bias token", int(key) if is_numeral else key, int, 0, vocabulary - 1)
        bias = check_number("a logit_bias value", given_bias, float, -math.inf, LARGEST_BIAS)
        biases[token] = max(bias, -LARGEST_BIAS)
    return biases


def _stops(given: Any) -> tuple[str, ...]:
    stops = [given] if isinstance(given, str) else given
    if not isinstance(stops, list | tuple) or not all(isinstance(stop, str) for stop in stops):
        raise GorgonError(f"stop is {given!r}; give a string or a list of strings")
    return tuple(stops)


def _fixed_tree(choices: Any, heads_top_k: Any, limits: Limits) -> tuple[tuple[int, ...], ...]:
    """Returns a fixed draft tree, parents first. As in Medusa, a node is the path of ranks that leads to it."""
    if choices is not None and heads_top_k is not None:
        raise GorgonError("medusa_choices and heads_top_k both fix the tree; give one of them")
    try:
        if heads_top_k is not None:
            # One node past the limit is enough to refuse a tree, however large the product.
            choices = itertools.islice(_full_tree(heads_top_k, limits), limits.page)
        paths = {_checked_path(path, limits) for path in choices or ()}
    except TypeError as error:
        raise GorgonError("medusa_choices takes a list of lists of ranks, heads_top_k a list of counts") from error
    if len(paths) >= limits.page:
        raise GorgonError(f"the fixed tree has more than {limits.page - 1} nodes; give a smaller one")
    for path in paths:
        if not path or (len(path) > 1 and path[:-1] not in paths):
            raise GorgonError(f"medusa_choices has the path {list(path)} without its parent; add that or drop the path")
    return tuple(sorted(paths, key=lambda path: (len(path), path)))


def _full_tree(heads_top_k: Any, limits: Limits) -> Iterator[tuple[int, ...]]:
    """Yields the paths of the tree in which every node at depth d has `heads_top_k[d]` children."""
    widths = [check_number("a heads_top_k entry", width, int, 1, limits.proposals) for width in heads_top_k]
    for depth in range(1, len(widths) + 1):
        yield from itertools.product(*map(range, widths[:depth]))


def _checked_path(path: Any, limits: Limits) -> tuple[int, ...]:
    return tuple(check_number("a medusa_choices rank", rank, int, 0, limits.proposals - 1) for rank in path)
