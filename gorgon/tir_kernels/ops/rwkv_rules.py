"""RWKV's recurrences (WKV), in which each of a head's key channels has a decay of its own. See `rules.py`."""

from dataclasses import dataclass

import numpy as np

from gorgon.tir_kernels.ops.base import Arrays
from gorgon.tir_kernels.ops.rules import Rule


@dataclass(frozen=True)
class Wkv6(Rule):
    """The recurrence of RWKV-6 (Peng et al., 2024). A token reads the state before it, and itself through `bonus`.

    y = receptance @ (S + outer(bonus * key, value))
    S = diag(exp(decay)) @ S + outer(key, value)
    """

    name = "wkv6"
    update_inputs = ("decay", "key", "value")
    raw_decay: bool = True  # the input first becomes decay = -exp(decay)

    @property
    def inputs(self) -> dict[str, int]:
        return {"receptance": self.heads * self.d_state, **self.update_fields}

    @property
    def weights(self) -> dict[str, int]:
        return {"bonus": self.heads * self.d_state}

    @property
    def update_fields(self) -> dict[str, int]:
        keys = self.heads * self.d_state
        return {"decay": keys, "key": keys, "value": self.columns}

    @property
    def output_fields(self) -> dict[str, int]:
        """`own` is receptance * bonus * key, whose sum over a head weighs the token's own value."""
        return dict.fromkeys(["receptance", "own"], self.heads * self.d_state)

    def advance(self, state: np.ndarray, token: Arrays, weights: Arrays) -> np.ndarray:
        decay = -np.exp(token["decay"]) if self.raw_decay else token["decay"]
        return state * np.exp(self._per_head(decay)) + self._written(token)

    def output(self, old: np.ndarray, new: np.ndarray, token: Arrays, weights: Arrays) -> np.ndarray:
        seen = old + self._per_head(weights["bonus"]) * self._written(token)
        return np.sum(self._per_head(token["receptance"]) * seen, axis=1)

    def _written(self, token: Arrays) -> np.ndarray:
        return self._per_head(token["key"]) * token["value"].reshape(self.heads, 1, self.width)


@dataclass(frozen=True)
class Wkv7(Rule):
    """The generalised delta rule of RWKV-7 (Peng et al., 2025), whose transition is diagonal plus rank one.

    S = diag(exp(decay)) @ S + outer(b, a @ S) + outer(key, value)
    y = receptance @ S
    """

    name = "wkv7"
    update_inputs = ("decay", "key", "value", "a", "b")

    @property
    def inputs(self) -> dict[str, int]:
        return {**self.output_fields, **self.update_fields}

    @property
    def weights(self) -> dict[str, int]:
        return {}

    @property
    def update_fields(self) -> dict[str, int]:
        keys = self.heads * self.d_state
        return {"decay": keys, "key": keys, "value": self.columns, "a": keys, "b": keys}

    @property
    def output_fields(self) -> dict[str, int]:
        return {"receptance": self.heads * self.d_state}

    def advance(self, state: np.ndarray, token: Arrays, weights: Arrays) -> np.ndarray:
        decay, key, a, b = (self._per_head(token[name]) for name in ("decay", "key", "a", "b"))
        value = token["value"].reshape(self.heads, 1, self.width)
        return state * np.exp(decay) + b * (a.mT @ state) + key * value

    def output(self, old: np.ndarray, new: np.ndarray, token: Arrays, weights: Arrays) -> np.ndarray:
        return np.sum(self._per_head(token["receptance"]) * new, axis=1)
