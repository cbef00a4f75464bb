"""Makes transformers' `rope_parameters` from a GGUF's RoPE keys and its tensors of frequency factors."""

import math
from typing import Any

import numpy as np
from gguf import MODEL_TENSOR, Keys

from gorgon.checkpoints.gguf.header import damaged
from gorgon.checkpoints.gguf.settings import Settings, shortest
from gorgon.checkpoints.gguf.tensors import StoredTensors, tensor_name

DEFAULT_THETA = 10000.0

_OLD_LINEAR_FACTOR = "{arch}.rope.scale_linear"
_YARN_BETAS = {"beta_fast": Keys.Rope.SCALING_YARN_BETA_FAST, "beta_slow": Keys.Rope.SCALING_YARN_BETA_SLOW}
_SHORT_AND_LONG = (MODEL_TENSOR.ROPE_FACTORS_SHORT, MODEL_TENSOR.ROPE_FACTORS_LONG)
# What every Llama 3 has. Only the factor differs between its sizes.
_LLAMA3_CONTEXT = 8192
_LLAMA3_LOW_TURNS = 1.0
_LLAMA3_HIGH_TURNS = 4.0
_FACTOR_TOLERANCE = 1e-4  # the converter works in float32


def rope_parameters(settings: Settings, tensors: StoredTensors, rotated: int, context: int) -> dict[str, Any]:
    theta = settings.number(Keys.Rope.FREQ_BASE, DEFAULT_THETA, above=1)
    return {"rope_theta": theta, **_scaling(settings, tensors, theta, rotated // 2, context)}


def rotary_factor(rotated: int, total: int) -> float:
    """Returns the `partial_rotary_factor` of `rotated` among `total`. transformers rounds their product down."""
    share = rotated / total
    return share if int(total * share) == rotated else math.nextafter(share, 1)


def _scaling(settings: Settings, tensors: StoredTensors, theta: float, pairs: int, context: int) -> dict[str, Any]:
    kind = settings.choice(Keys.Rope.SCALING_TYPE, ("linear", "none", "yarn", "longrope"))
    factor = settings.factor(Keys.Rope.SCALING_FACTOR, settings.factor(_OLD_LINEAR_FACTOR))
    if kind == "none":
        factor = 1.0
    magnitude = settings.factor(Keys.Rope.SCALING_ATTN_FACTOR)
    original = settings.count(Keys.Rope.SCALING_ORIG_CTX_LEN, 0, least=0) or context
    fixed = _factors(settings, tensors, MODEL_TENSOR.ROPE_FREQS, pairs)
    short, long = (_factors(settings, tensors, role, pairs) for role in _SHORT_AND_LONG)

    if kind == "yarn":
        if any(factors is not None for factors in (fixed, short, long)):
            raise settings.refusal(Keys.Rope.SCALING_TYPE)
        return _yarn(settings, factor, magnitude, original)
    if short is not None and long is not None and fixed is None:
        return _longrope(short * factor, long * factor, magnitude, original, context)
    if short is not None or long is not None or kind == "longrope":
        raise damaged(settings.path, "it needs both rope_factors_short and rope_factors_long, and no rope_freqs")
    if magnitude == 1 and fixed is None:
        return {"rope_type": "default"} if factor == 1 else {"rope_type": "linear", "factor": factor}
    factors = factor * (np.ones(pairs) if fixed is None else fixed)
    if magnitude == 1 and (llama3 := _llama3(factors, theta)):
        return llama3
    # longrope is the one type that takes any factors.
    return _longrope(factors, factors, magnitude, context, context)


def _factors(settings: Settings, tensors: StoredTensors, role: MODEL_TENSOR, pairs: int) -> np.ndarray | None:
    """Returns what each pair's frequency is divided by, if the file has that tensor."""
    name = tensor_name(role)
    if name not in tensors:
        return None
    factors = tensors.values(name, pairs)
    if not (np.isfinite(factors) & (factors > 0)).all():
        raise damaged(settings.path, f"{name!r} does not hold positive numbers")
    return factors


def _yarn(settings: Settings, factor: float, magnitude: float, original: int) -> dict[str, Any]:
    # llama.cpp ignores it, as transformers does the `attn_factor` that it comes from in published models.
    settings.ignore(Keys.Rope.SCALING_YARN_ATTN_FACTOR)
    parameters = {"rope_type": "yarn", "factor": factor, "original_max_position_embeddings": original}
    parameters |= {name: settings.number(key) for name, key in _YARN_BETAS.items() if key in settings}
    if magnitude != 1:
        parameters["attention_factor"] = magnitude * (1 + 0.1 * math.log(max(factor, 1)))
    return parameters


def _longrope(short: np.ndarray, long: np.ndarray, magnitude: float, original: int, context: int) -> dict[str, Any]:
    return {
        "rope_type": "longrope",
        "short_factor": [shortest(factor) for factor in short],
        "long_factor": [shortest(factor) for factor in long],
        "factor": context / original,
        "attention_factor": magnitude,
        "original_max_position_embeddings": original,
    }


def _llama3(factors: np.ndarray, theta: float) -> dict[str, Any] | None:
    """Returns Llama 3's scaling, if that gives these factors."""
    factor = shortest(factors[-1])
    turns = _LLAMA3_CONTEXT / math.tau / theta ** (np.arange(len(factors)) / len(factors))
    kept = np.clip((turns - _LLAMA3_LOW_TURNS) / (_LLAMA3_HIGH_TURNS - _LLAMA3_LOW_TURNS), 0, 1)
    if not np.allclose(factors * (kept + (1 - kept) / factor), 1, rtol=_FACTOR_TOLERANCE):
        return None
    return {
        "rope_type": "llama3",
        "factor": factor,
        "low_freq_factor": _LLAMA3_LOW_TURNS,
        "high_freq_factor": _LLAMA3_HIGH_TURNS,
        "original_max_position_embeddings": _LLAMA3_CONTEXT,
    }
