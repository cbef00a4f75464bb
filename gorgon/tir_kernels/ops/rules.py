"""The recurrences that a state update can run: Mamba's selective scan, the gated delta rule and a causal convolution.

RWKV's are in `rwkv_rules.py`.

A state is [heads, d_state, width]. d_state is Mamba's state size, the delta rule's key size or a convolution's history.
A column is one element of the width in one head, and the columns of a state never mix.

A token's record is what its inputs become once the work that all columns share is done. It is all that has to be kept
of a draft token to apply it later.
"""

import math
from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import ClassVar

import numpy as np

from gorgon.support.arithmetic import round_up
from gorgon.tir_kernels.ops.activations import silu
from gorgon.tir_kernels.ops.base import Arrays
from gorgon.tir_kernels.ops.maths import sigmoid, softplus

MAX_D_STATE = 512  # so that a CPU's stack of tiles fits any thread's stack
RECORD_ALIGNMENT = 16  # floats, so that each field starts a vector
L2_EPSILON = 1e-6  # under the root of the delta rule's L2 norm

RULES: "dict[str, type[Rule]]" = {}  # by name, once they are defined


@dataclass(frozen=True)
class Rule(ABC):
    """One recurrence. Inputs, weights and the fields of a record are flat float32 vectors, given by name and size."""

    name: ClassVar[str]
    update_inputs: ClassVar[tuple[str, ...]]  # those that `advance` reads
    heads: int
    width: int
    d_state: int

    def __init_subclass__(cls) -> None:
        if "name" in vars(cls):
            RULES[cls.name] = cls

    @property
    def columns(self) -> int:
        return self.heads * self.width

    @property
    @abstractmethod
    def inputs(self) -> dict[str, int]:
        """The vectors that each token brings."""

    @property
    @abstractmethod
    def weights(self) -> dict[str, int]:
        """The vectors that the layer has learnt."""

    @property
    @abstractmethod
    def update_fields(self) -> dict[str, int]:
        """The fields of a record that advance the state, and so all that a commit needs."""

    @property
    def output_fields(self) -> dict[str, int]:
        """The fields of a record that serve only the token's output. They come last."""
        return {}

    @property
    def update_size(self) -> int:
        """The size of a record that is cut short after its update fields."""
        return _aligned_size(self.update_fields)

    @property
    def record_size(self) -> int:
        return self.update_size + _aligned_size(self.output_fields)

    @property
    def label(self) -> str:
        return f"{self.name}_{self.columns}x{self.d_state}"

    @abstractmethod
    def advance(self, state: np.ndarray, token: Arrays, weights: Arrays) -> np.ndarray:
        """Returns the state that a token with those inputs leaves."""

    @abstractmethod
    def output(self, old: np.ndarray, new: np.ndarray, token: Arrays, weights: Arrays) -> np.ndarray:
        """Returns the output [heads, width] of a token that has advanced the state from `old` to `new`."""

    def _per_head(self, vectors: np.ndarray) -> np.ndarray:
        """Gives each head the vector of its group, as [heads, d_state, 1]."""
        groups = vectors.reshape(-1, self.d_state, 1)
        return np.repeat(groups, self.heads // len(groups), axis=0)


def _aligned_size(fields: dict[str, int]) -> int:
    return sum(round_up(size, RECORD_ALIGNMENT) for size in fields.values())


@dataclass(frozen=True)
class SelectiveUpdate(Rule):
    """The selective state update of Mamba (Gu and Dao, 2023) and Mamba-2 (Dao and Gu, 2024).

    step = clamp(softplus(dt + dt_bias), step_limits)
    S    = S * exp(A * step) + step * outer(B, x)
    y    = (C @ S + D * x) * silu(z)
    """

    name = "selective_update"
    update_inputs = ("x", "dt", "B")
    groups: int = 1  # of heads that share B and C
    # Mamba-2 has one dt, dt_bias, A and D per head. Mamba has them per column, with A [d_state, columns].
    per_head: bool = True
    softplus: bool = True
    step_limits: tuple[float, float] = (-math.inf, math.inf)
    biased: bool = True  # whether there is a dt_bias
    skip: bool = True  # whether there is a D
    gated: bool = True  # whether there is a z

    @property
    def steps(self) -> int:
        """The number of time steps that a token has."""
        return self.heads if self.per_head else self.columns

    @property
    def inputs(self) -> dict[str, int]:
        inputs = {"x": self.columns, "dt": self.steps, "B": self.groups * self.d_state, "C": self.groups * self.d_state}
        if self.gated:
            inputs["z"] = self.columns
        return inputs

    @property
    def weights(self) -> dict[str, int]:
        weights = {"A": self.heads if self.per_head else self.d_state * self.columns}
        if self.biased:
            weights["dt_bias"] = self.steps
        if self.skip:
            weights["D"] = self.steps
        return weights

    @property
    def update_fields(self) -> dict[str, int]:
        decay = {"decay": self.heads} if self.per_head else {}
        return {"step": self.steps, **decay, "x": self.columns, "B": self.groups * self.d_state}

    @property
    def output_fields(self) -> dict[str, int]:
        return {"C": self.groups * self.d_state}

    def advance(self, state: np.ndarray, token: Arrays, weights: Arrays) -> np.ndarray:
        dt = token["dt"] + weights["dt_bias"] if self.biased else token["dt"]
        step = np.clip(softplus(dt) if self.softplus else dt, *self.step_limits).reshape(self.heads, 1, -1)
        rates_per_column = 1 if self.per_head else self.d_state
        rate = weights["A"].reshape(rates_per_column, self.heads, -1).swapaxes(0, 1)
        x = token["x"].reshape(self.heads, 1, self.width)
        return state * np.exp(rate * step) + step * self._per_head(token["B"]) * x

    def output(self, old: np.ndarray, new: np.ndarray, token: Arrays, weights: Arrays) -> np.ndarray:
        y = np.sum(self._per_head(token["C"]) * new, axis=1)
        if self.skip:
            y += weights["D"].reshape(self.heads, -1) * token["x"].reshape(y.shape)
        return y * silu(token["z"]).reshape(y.shape) if self.gated else y


@dataclass(frozen=True)
class DeltaRule(Rule):
    """The gated delta rule (Yang, Kautz and Hatamizadeh, 2024).

    S = S * exp(decay)
    S = S + beta * outer(key, value - key @ S)
    y = scale * query @ S
    """

    name = "delta_rule"
    update_inputs = ("key", "value", "decay", "beta")
    key_heads: int
    scale: float
    normalized: bool = True  # queries and keys are scaled to length 1 first
    raw_gates: bool = True  # the inputs first become decay = A * softplus(decay + dt_bias) and beta = sigmoid(beta)

    @property
    def key_width(self) -> int:
        return self.key_heads * self.d_state

    @property
    def inputs(self) -> dict[str, int]:
        keys = self.key_width
        return {"query": keys, "key": keys, "value": self.columns, "decay": self.heads, "beta": self.heads}

    @property
    def weights(self) -> dict[str, int]:
        return {"A": self.heads, "dt_bias": self.heads} if self.raw_gates else {}

    @property
    def update_fields(self) -> dict[str, int]:
        return {"decay": self.heads, "beta": self.heads, "value": self.columns, "key": self.key_width}

    @property
    def output_fields(self) -> dict[str, int]:
        return {"query": self.key_width}

    def advance(self, state: np.ndarray, token: Arrays, weights: Arrays) -> np.ndarray:
        decay = token["decay"]
        beta = token["beta"]
        if self.raw_gates:
            decay = weights["A"] * softplus(decay + weights["dt_bias"])
            beta = sigmoid(beta)
        key = self._direction(token["key"])
        value = token["value"].reshape(self.heads, 1, self.width)
        state = state * np.exp(decay)[:, None, None]
        return state + beta[:, None, None] * key * (value - key.mT @ state)

    def output(self, old: np.ndarray, new: np.ndarray, token: Arrays, weights: Arrays) -> np.ndarray:
        return self.scale * np.sum(self._direction(token["query"]) * new, axis=1)

    def _direction(self, vectors: np.ndarray) -> np.ndarray:
        heads = self._per_head(vectors)
        return heads / np.sqrt(np.sum(heads**2, axis=1, keepdims=True) + L2_EPSILON) if self.normalized else heads


@dataclass(frozen=True)
class CausalConvolution(Rule):
    """A depthwise causal convolution. The state is the last `d_state` inputs, oldest first.

    y = silu(sum over taps of weight[tap] * (the last `taps` inputs)[tap] + bias)
    """

    name = "causal_convolution"
    update_inputs: ClassVar[tuple[str, ...]] = ("x",)
    taps: int  # at most d_state + 1
    biased: bool = True
    activated: bool = True  # by SiLU

    @property
    def inputs(self) -> dict[str, int]:
        return {"x": self.columns}

    @property
    def weights(self) -> dict[str, int]:
        weights = {"weight": self.taps * self.columns}
        if self.biased:
            weights["bias"] = self.columns
        return weights

    @property
    def update_fields(self) -> dict[str, int]:
        return dict.fromkeys(self.update_inputs, self.columns)

    def advance(self, state: np.ndarray, token: Arrays, weights: Arrays) -> np.ndarray:
        return self._history(state, token)[:, 1:]

    def output(self, old: np.ndarray, new: np.ndarray, token: Arrays, weights: Arrays) -> np.ndarray:
        taps = weights["weight"].reshape(self.taps, self.heads, self.width).swapaxes(0, 1)
        y = np.sum(taps * self._history(old, token)[:, -self.taps :], axis=1)
        if self.biased:
            y += weights["bias"].reshape(y.shape)
        return silu(y) if self.activated else y

    def _history(self, state: np.ndarray, token: Arrays) -> np.ndarray:
        return np.concatenate([state, token["x"].reshape(self.heads, 1, self.width)], axis=1)


@dataclass(frozen=True)
class GatedConvolution(CausalConvolution):
    """LFM's short convolution, with a gate on either side: y = C * convolution(B * x)."""

    name = "gated_convolution"
    update_inputs = ("x", "B")
    activated: bool = False

    @property
    def inputs(self) -> dict[str, int]:
        return dict.fromkeys(("x", "B", "C"), self.columns)

    def output(self, old: np.ndarray, new: np.ndarray, token: Arrays, weights: Arrays) -> np.ndarray:
        return super().output(old, new, token, weights) * token["C"].reshape(self.heads, self.width)

    def _history(self, state: np.ndarray, token: Arrays) -> np.ndarray:
        return super()._history(state, {"x": token["B"] * token["x"]})
