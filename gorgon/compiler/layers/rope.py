"""Rotary frequencies, with the scalings that stretch a model's context."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from gorgon.errors import GorgonError

# YaRN's defaults for how often a pair turns within the original context.
_YARN_FAST_TURNS = 32
_YARN_SLOW_TURNS = 1
# The keys without which a scaling has no meaning.
_REQUIRED = {"linear": ("factor",), "llama3": ("factor",)}


@dataclass(frozen=True)
class Rope:
    frequencies: tuple[float, ...]  # with `long_after`, the short set and then the long one
    magnitude: float
    context: int
    rotated: int  # elements from the start of each head
    long_after: int = 0  # the largest context that the short set serves

    @classmethod
    def from_config(cls, config: Any, head_size: int, layer_type: str = "", partial: bool = False) -> "Rope":
        """Reads the RoPE of that type of layer. `partial` says whether the family can rotate a part of a head."""
        given = config.rope_parameters.get(layer_type, config.rope_parameters)
        parameters = {key: value for key, value in given.items() if value is not None}
        kind = parameters.get("rope_type", "default")
        context = config.max_position_embeddings
        if kind not in _SCALINGS:
            raise GorgonError(f"config.json asks for RoPE scaling {kind!r}; Gorgon supports {', '.join(_SCALINGS)}")
        for key in ("rope_theta", *_REQUIRED.get(kind, ())):
            if key not in parameters:
                raise GorgonError(f"{key} in config.json is null or missing; give a positive number")
        if parameters["rope_theta"] <= 1:
            raise GorgonError(f"rope_theta in config.json is {parameters['rope_theta']}; give a number above 1")
        rotated = int(head_size * parameters.get("partial_rotary_factor", 1))
        if kind == "proportional":  # its pairs span the whole head
            rotated = max(rotated, head_size)
            parameters.setdefault("factor", 1)
        if rotated % 2 or not 0 < rotated <= head_size or (rotated < head_size and not partial):
            raise GorgonError(
                f"config.json rotates {rotated} of a head's {head_size} elements, which this family cannot; "
                "correct partial_rotary_factor or head_dim"
            )
        original = parameters.setdefault("original_max_position_embeddings", context)
        if kind == "yarn":
            context = max(context, int(original * parameters.get("factor", 1)))
        parameters.setdefault("factor", context / original)
        exponents = np.arange(0, rotated, 2, dtype=np.float32) / np.float32(rotated)
        base = 1 / (float(parameters["rope_theta"]) ** exponents.astype(np.float64)).astype(np.float32)
        frequencies, magnitude = _SCALINGS[kind](base, parameters)
        long_after = original if kind == "longrope" else 0
        return cls(tuple(frequencies.astype(np.float32).tolist()), magnitude, context, rotated, long_after)


def _proportional(frequencies: np.ndarray, parameters: dict[str, Any]) -> tuple[np.ndarray, float]:
    """Only the fastest pairs turn (p-RoPE; Barbero et al., 2024)."""
    turning = int(len(frequencies) * parameters.get("partial_rotary_factor", 1))
    return np.where(np.arange(len(frequencies)) < turning, frequencies / parameters["factor"], 0), 1.0


def _llama3(frequencies: np.ndarray, parameters: dict[str, Any]) -> tuple[np.ndarray, float]:
    turns = frequencies * parameters["original_max_position_embeddings"] / math.tau
    low = parameters["low_freq_factor"]
    high = parameters["high_freq_factor"]
    kept = np.clip((turns - low) / max(high - low, 1e-9), 0, 1)
    return frequencies * (kept + (1 - kept) / parameters["factor"]), 1.0


def _yarn(frequencies: np.ndarray, parameters: dict[str, Any]) -> tuple[np.ndarray, float]:
    """YaRN (Peng et al., 2023) stretches the slow pairs, keeps the fast ones, and blends those between."""
    factor = parameters["factor"]
    pairs = len(frequencies)

    def pair_with(turns: float) -> float:
        span = parameters["original_max_position_embeddings"] / (turns * math.tau)
        return pairs * math.log(span) / math.log(parameters["rope_theta"])

    def growth(strength: float) -> float:
        return 1 + 0.1 * strength * math.log(factor) if factor > 1 else 1.0

    first = pair_with(parameters.get("beta_fast") or _YARN_FAST_TURNS)
    last = pair_with(parameters.get("beta_slow") or _YARN_SLOW_TURNS)
    if parameters.get("truncate", True):
        first = math.floor(first)
        last = math.ceil(last)
    first = max(first, 0)
    last = min(last, 2 * pairs - 1)
    stretched = np.clip((np.arange(pairs) - first) / ((last - first) or 0.001), 0, 1)
    magnitude = growth(1)
    if parameters.get("mscale") and parameters.get("mscale_all_dim"):
        magnitude = growth(parameters["mscale"]) / growth(parameters["mscale_all_dim"])
    return frequencies * (1 - stretched + stretched / factor), parameters.get("attention_factor", magnitude)


def _longrope(frequencies: np.ndarray, parameters: dict[str, Any]) -> tuple[np.ndarray, float]:
    if parameters.keys() & {"short_mscale", "long_mscale"}:
        raise GorgonError("config.json sets short_mscale or long_mscale, which Gorgon lacks; use attention_factor")
    factors = [parameters.get(name, ()) for name in ("short_factor", "long_factor")]
    if any(len(part) != len(frequencies) for part in factors):
        raise GorgonError(f"config.json needs {len(frequencies)} numbers in short_factor and long_factor; correct it")
    growth = math.log(max(parameters["factor"], 1), parameters["original_max_position_embeddings"])
    return (frequencies / np.array(factors)).ravel(), parameters.get("attention_factor", math.sqrt(1 + growth))


_SCALINGS: dict[str, Callable[[np.ndarray, dict[str, Any]], tuple[np.ndarray, float]]] = {
    "default": lambda frequencies, parameters: (frequencies, 1.0),
    "linear": lambda frequencies, parameters: (frequencies / parameters["factor"], 1.0),
    "proportional": _proportional,
    "llama3": _llama3,
    "yarn": _yarn,
    "longrope": _longrope,
}
