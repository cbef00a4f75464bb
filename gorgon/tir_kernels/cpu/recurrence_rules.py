"""The recurrences themselves: Mamba's selective state update, the gated delta rule and the causal convolution."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import ClassVar

from tvm import tirx

from gorgon.tir_kernels.cpu.recurrence import Arrays, Rule, Tile
from gorgon.tir_kernels.dsl.builder import Array, Builder, Expr, Register
from gorgon.tir_kernels.dsl.vector import (
    absolute,
    copy,
    exp,
    fma,
    like,
    padded,
    sigmoid,
    silu,
    splat,
    sum_lanes,
    vectors,
)

_PARTIAL_SUMS = 4  # to hide the latency of a multiply-add
_L2_EPSILON = 1e-6


@dataclass(frozen=True)
class SelectiveUpdate(Rule):
    """S = S exp(A d) + d outer(B, x), and y = (C S + D x) silu(z), where d is the time step."""

    name: ClassVar[str] = "selective_update"
    groups: int = 1  # of heads that share B and C
    tied: bool = True  # one dt, dt_bias, A and D per head (Mamba-2), or per column with A [depth, columns] (Mamba-1)
    softplus: bool = True
    step_limits: tuple[float, float] = (-math.inf, math.inf)
    biased: bool = True
    skip: bool = True  # whether there is a D
    gated: bool = True  # whether there is a z

    @property
    def _steps(self) -> int:
        return self.heads if self.tied else self.columns

    @property
    def inputs(self) -> dict[str, int]:
        shared = self.groups * self.depth
        gate = {"z": self.columns} if self.gated else {}
        return {"x": self.columns, "dt": self._steps, "B": shared, "C": shared, **gate}

    @property
    def weights(self) -> dict[str, int]:
        present = [name for name, wanted in (("dt_bias", self.biased), ("D", self.skip)) if wanted]
        return {"A": self.heads if self.tied else self.depth * self.columns, **dict.fromkeys(present, self._steps)}

    @property
    def kept(self) -> dict[str, int]:
        decay = {"decay": self.heads} if self.tied else {}
        return {"step": self._steps, **decay, "x": self.columns, "B": self.groups * self.depth}

    @property
    def passing(self) -> dict[str, int]:
        return {"C": self.groups * self.depth}

    def time_step(self, k: Builder, step: Expr) -> Expr:
        """From dt with its bias."""
        if self.softplus:
            step = softplus(k, step)
        for bound, clamp in zip(self.step_limits, (tirx.max, tirx.min), strict=True):
            if math.isfinite(bound):
                step = clamp(step, like(bound, step))
        return k.let(step)

    def prepare(self, k: Builder, inputs: Arrays, weights: Arrays, record: Arrays) -> None:
        for name in ("x", "B", "C"):
            copy(k, inputs[name], record[name], self.inputs[name])
        for start, lanes in vectors(k, self._steps):
            step = inputs["dt"].load(start, lanes)
            if self.biased:
                step = step + weights["dt_bias"].load(start, lanes)
            record["step"][start] = step = self.time_step(k, step)
            if self.tied:
                record["decay"][start] = exp(k, step * weights["A"].load(start, lanes))

    def advance(
        self, k: Builder, tile: Tile, record: Arrays, weights: Arrays, old: Array, new: Array, inputs: Arrays | None
    ) -> Expr:
        def own(values: Array) -> Expr:
            return k.let(splat(values[tile.head], self.lanes) if self.tied else values.load(tile.column, self.lanes))

        x, step = k.let(record["x"].load(tile.column, self.lanes)), own(record["step"])
        head_decay = own(record["decay"]) if self.tied else None

        def decay(level: Expr) -> Expr:
            if self.tied:
                return head_decay
            return exp(k, step * weights["A"].load(level * self.columns + tile.column, self.lanes))

        group = tile.head // (self.heads // self.groups) * self.depth
        query = record["C"].window(group, shape=(self.depth,)) if inputs else None
        y = _add_outer(k, old, new, decay, record["B"].window(group, shape=(self.depth,)), k.let(x * step), query)
        if inputs and self.skip:
            y = fma(x, own(weights["D"]), y)
        if inputs and self.gated:
            y = y * silu(k, inputs["z"].load(tile.column, self.lanes))
        return y


@dataclass(frozen=True)
class DeltaRule(Rule):
    """S = S exp(g) for the input `decay`, g; then S += beta outer(key, value - key S), and y = scale query S."""

    name: ClassVar[str] = "delta_rule"
    key_heads: int
    scale: float
    normalized: bool = True  # queries and keys are scaled to length 1 first
    raw_gates: bool = True  # the inputs stand for g = A softplus(g + dt_bias) and beta = sigmoid(beta)

    @property
    def inputs(self) -> dict[str, int]:
        keys = self.key_heads * self.depth
        return {"query": keys, "key": keys, "value": self.columns, "decay": self.heads, "beta": self.heads}

    @property
    def weights(self) -> dict[str, int]:
        return {"A": self.heads, "dt_bias": self.heads} if self.raw_gates else {}

    @property
    def kept(self) -> dict[str, int]:
        return {"decay": self.heads, "beta": self.heads, "value": self.columns, "key": self.key_heads * self.depth}

    @property
    def passing(self) -> dict[str, int]:
        return {"query": self.key_heads * self.depth}

    def prepare(self, k: Builder, inputs: Arrays, weights: Arrays, record: Arrays) -> None:
        copy(k, inputs["value"], record["value"], self.columns)
        for start, lanes in vectors(k, self.heads):
            g, beta = (inputs[name].load(start, lanes) for name in ("decay", "beta"))
            if self.raw_gates:
                g = weights["A"].load(start, lanes) * softplus(k, g + weights["dt_bias"].load(start, lanes))
                beta = sigmoid(k, beta)
            record["decay"][start], record["beta"][start] = exp(k, g), beta
        with k.loop(0, self.key_heads * self.depth, self.depth) as head:
            for name, scale in (("key", 1.0), ("query", self.scale)):
                given = inputs[name].window(head, shape=(self.depth,))
                factor = k.let(scale / tirx.sqrt(sum_of_squares(k, given) + _L2_EPSILON)) if self.normalized else scale
                for start, lanes in vectors(k, self.depth):
                    record[name][head + start] = given.load(start, lanes) * factor

    def advance(
        self, k: Builder, tile: Tile, record: Arrays, weights: Arrays, old: Array, new: Array, inputs: Arrays | None
    ) -> Expr:
        group = tile.head // (self.heads // self.key_heads) * self.depth
        key, decay = record["key"].window(group, shape=(self.depth,)), k.let(record["decay"][tile.head])
        sums = _partial_sums(k, self.lanes)
        for level, total in _levels(k, self.depth, sums):
            total.value = fma(old.load((level, 0), self.lanes), key[level], total.value)
        error = fma(_total(sums), decay * -1.0, record["value"].load(tile.column, self.lanes))
        query = record["query"].window(group, shape=(self.depth,)) if inputs else None
        return _add_outer(k, old, new, lambda level: decay, key, k.let(error * record["beta"][tile.head]), query)


@dataclass(frozen=True)
class CausalConvolution(Rule):
    """Depthwise. The state is the last `depth` inputs, oldest first, and the weight is [taps, columns]."""

    name: ClassVar[str] = "causal_convolution"
    taps: int  # at most depth + 1
    biased: bool = True
    activated: bool = True  # by SiLU

    @property
    def inputs(self) -> dict[str, int]:
        return {"x": self.columns}

    @property
    def weights(self) -> dict[str, int]:
        return {"weight": self.taps * self.columns, **({"bias": self.columns} if self.biased else {})}

    @property
    def kept(self) -> dict[str, int]:
        return self.inputs

    def prepare(self, k: Builder, inputs: Arrays, weights: Arrays, record: Arrays) -> None:
        copy(k, inputs["x"], record["x"], self.columns)

    def advance(
        self, k: Builder, tile: Tile, record: Arrays, weights: Arrays, old: Array, new: Array, inputs: Arrays | None
    ) -> Expr:
        window = [k.let(old.load((level, 0), self.lanes)) for level in range(self.depth)]
        window.append(k.let(record["x"].load(tile.column, self.lanes)))
        for level, value in enumerate(window[1:]):
            new[level, 0] = value
        if not inputs:
            return None
        y = weights["bias"].load(tile.column, self.lanes) if self.biased else splat(0.0, self.lanes)
        for level, value in enumerate(window[-self.taps :]):
            y = fma(value, weights["weight"].load(level * self.columns + tile.column, self.lanes), y)
        return silu(k, y) if self.activated else y


def _add_outer(
    k: Builder, old: Array, new: Array, decay: Callable[[Expr], Expr], key: Array, value: Expr, query: Array | None
) -> Expr:
    """new = old * decay + outer(key, value). Returns query . new, if there is a query."""
    depth, lanes = old.shape
    sums = _partial_sums(k, lanes)
    for level, total in _levels(k, depth, sums):
        new[level, 0] = state = k.let(fma(old.load((level, 0), lanes), decay(level), value * key[level]))
        if query:
            total.value = fma(state, query[level], total.value)
    return _total(sums) if query else None


def _partial_sums(k: Builder, lanes: int) -> list[Register]:
    return [k.register(splat(0.0, lanes)) for _ in range(_PARTIAL_SUMS)]


def _levels(k: Builder, depth: int, sums: list[Register]) -> Iterator[tuple[Expr, Register]]:
    """Covers a tile's depth, unrolled so that each level has one of the partial sums."""
    for start, count in vectors(k, depth, len(sums)):
        for index in range(count):
            yield start + index, sums[index]


def _total(sums: list[Register]) -> Expr:
    return sum((total.value for total in sums[1:]), sums[0].value)


def sum_of_squares(k: Builder, values: Array) -> Expr:
    squares = k.register(splat(0.0, k.lanes))
    for start, lanes in vectors(k, values.shape[0]):
        value = padded(k, k.let(values.load(start, lanes)), 0.0)
        squares.value = fma(value, value, squares.value)
    return sum_lanes(k, squares.value)


def softplus(k: Builder, x: Expr) -> Expr:
    """max(x, 0) + log(1 + e) for e = exp(-|x|), as 2 atanh(e / (2 + e)), which keeps the digits of a small e."""
    x = k.let(x)
    small = exp(k, absolute(x) * -1.0)
    ratio = k.let(small / (small + 2.0))
    square = k.let(ratio * ratio)
    series = like(2 / 13, x)
    for power in (11, 9, 7, 5, 3, 1):
        series = fma(series, square, like(2 / power, x))
    return k.let(fma(series, ratio, (x + absolute(x)) * 0.5))
