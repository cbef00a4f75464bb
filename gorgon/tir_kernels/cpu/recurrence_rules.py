"""One token's step of each recurrence, on one tile [d_state, lanes] of a state. The rules' specs have the formulas."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

from gorgon.tir_kernels.cpu.builder import CpuBuilder
from gorgon.tir_kernels.cpu.state_tiles import Tile
from gorgon.tir_kernels.dsl.arrays import Array, Register
from gorgon.tir_kernels.dsl.expressions import Expr, Index
from gorgon.tir_kernels.dsl.maths import exp, fma, silu
from gorgon.tir_kernels.dsl.vector import padded, splat, sum_lanes, vectors
from gorgon.tir_kernels.ops.rules import CausalConvolution, DeltaRule, GatedConvolution, Rule, SelectiveUpdate
from gorgon.tir_kernels.ops.rwkv_rules import Wkv6, Wkv7
from gorgon.tir_kernels.portable.records import Arrays

_PARTIAL_SUMS = 4  # to hide the latency of a multiply-add


@dataclass(frozen=True)
class TokenArrays:
    record: Arrays
    inputs: Arrays | None = None  # given if its output is wanted, along with the row that receives it
    output: Array | None = None


def advance(k: CpuBuilder, rule: Rule, weights: Arrays, token: TokenArrays, tile: Tile, old: Array, new: Array) -> None:
    """Steps a tile from `old` to `new`, which may be the same memory."""
    match rule:
        case SelectiveUpdate():
            _selective_step(k, rule, weights, token, tile, old, new)
        case DeltaRule():
            _delta_step(k, rule, token, tile, old, new)
        case CausalConvolution():
            _convolution_step(k, rule, weights, token, tile, old, new)
        case Wkv6():
            _wkv6_step(k, token, tile, old, new)
        case Wkv7():
            _wkv7_step(k, token, tile, old, new)
        case _:
            raise NotImplementedError(f"the CPU has no step for the rule {rule.name}")


def _selective_step(
    k: CpuBuilder, rule: SelectiveUpdate, weights: Arrays, token: TokenArrays, tile: Tile, old: Array, new: Array
) -> None:
    lanes = old.extent(1)
    record = token.record

    def of_tile(values: Array) -> Expr:
        return k.let(splat(values[tile.head], lanes) if rule.per_head else values.load(tile.column, lanes))

    x = k.let(record["x"].load(tile.column, lanes))
    step = of_tile(record["step"])
    head_decay = of_tile(record["decay"]) if rule.per_head else None

    def decay(index: Index) -> Expr:
        if head_decay is not None:
            return head_decay
        return exp(k, step * weights["A"].load(index * rule.columns + tile.column, lanes))

    group_start = tile.head // (rule.heads // rule.groups) * rule.d_state
    key = record["B"].view(group_start, shape=(rule.d_state,))
    query = record["C"].view(group_start, shape=(rule.d_state,)) if token.output else None
    y = _add_outer(k, old, new, decay, key, k.let(x * step), query)
    if token.inputs and token.output:
        if rule.skip:
            y = fma(x, of_tile(weights["D"]), y)
        if rule.gated:
            y = y * silu(k, token.inputs["z"].load(tile.column, lanes))
        token.output[tile.column] = y


def _delta_step(k: CpuBuilder, rule: DeltaRule, token: TokenArrays, tile: Tile, old: Array, new: Array) -> None:
    lanes = old.extent(1)
    record = token.record
    group_start = tile.head // (rule.heads // rule.key_heads) * rule.d_state
    key = record["key"].view(group_start, shape=(rule.d_state,))
    query = record["query"].view(group_start, shape=(rule.d_state,)) if token.output else None
    decay = k.let(record["decay"][tile.head])

    error = fma(_recall(k, key, old), decay * -1.0, record["value"].load(tile.column, lanes))
    y = _add_outer(k, old, new, lambda index: decay, key, k.let(error * record["beta"][tile.head]), query)
    if token.output:
        token.output[tile.column] = y


def _convolution_step(
    k: CpuBuilder, rule: CausalConvolution, weights: Arrays, token: TokenArrays, tile: Tile, old: Array, new: Array
) -> None:
    lanes = old.extent(1)
    history = [k.let(old.load((index, 0), lanes)) for index in range(rule.d_state)]
    gated = isinstance(rule, GatedConvolution)
    x = token.record["x"].load(tile.column, lanes)
    history.append(k.let(x * token.record["B"].load(tile.column, lanes) if gated else x))
    for index, value in enumerate(history[1:]):
        new[index, 0] = value
    if token.inputs and token.output:
        y = weights["bias"].load(tile.column, lanes) if rule.biased else splat(0.0, lanes)
        for tap, value in enumerate(history[-rule.taps :]):
            y = fma(value, weights["weight"].load(tap * rule.columns + tile.column, lanes), y)
        if rule.activated:
            y = silu(k, y)
        token.output[tile.column] = y * token.inputs["C"].load(tile.column, lanes) if gated else y


def _wkv6_step(k: CpuBuilder, token: TokenArrays, tile: Tile, old: Array, new: Array) -> None:
    d_state = old.extent()
    lanes = old.extent(1)
    head = _head_vectors(token.record, tile, d_state)
    value = k.let(token.record["value"].load(tile.column, lanes))
    sums = _PartialSums(k, lanes)
    for index, total in sums.over_d_state(d_state):
        state = k.let(old.load((index, 0), lanes))
        new[index, 0] = fma(state, head["decay"][index], value * head["key"][index])
        if token.output:
            total.value = fma(state, head["receptance"][index], total.value)
    if token.output:
        own = k.register(splat(0.0))
        for start, count in vectors(k, d_state):
            own.value = own.value + padded(k, head["own"].load(start, count), 0.0)
        token.output[tile.column] = fma(value, sum_lanes(k, own.value), sums.total())


def _wkv7_step(k: CpuBuilder, token: TokenArrays, tile: Tile, old: Array, new: Array) -> None:
    d_state = old.extent()
    lanes = old.extent(1)
    head = _head_vectors(token.record, tile, d_state)
    value = k.let(token.record["value"].load(tile.column, lanes))
    recalled = k.let(_recall(k, head["a"], old))
    sums = _PartialSums(k, lanes)
    for index, total in sums.over_d_state(d_state):
        written = fma(recalled, head["b"][index], value * head["key"][index])
        state = k.let(fma(old.load((index, 0), lanes), head["decay"][index], written))
        new[index, 0] = state
        if token.output:
            total.value = fma(state, head["receptance"][index], total.value)
    if token.output:
        token.output[tile.column] = sums.total()


def _head_vectors(record: Arrays, tile: Tile, d_state: int) -> Arrays:
    """Returns the tile's head's part of the fields that run along d_state, which in RWKV are all but the value."""
    return {name: each.view(tile.head * d_state, shape=(d_state,)) for name, each in record.items() if name != "value"}


def _recall(k: CpuBuilder, key: Array, state: Array) -> Expr:
    """Returns key @ state."""
    lanes = state.extent(1)
    sums = _PartialSums(k, lanes)
    for index, total in sums.over_d_state(state.extent()):
        total.value = fma(state.load((index, 0), lanes), key[index], total.value)
    return sums.total()


def _add_outer(
    k: CpuBuilder, old: Array, new: Array, decay: Callable[[Index], Expr], key: Array, value: Expr, query: Array | None
) -> Expr:
    """Sets new = old * decay + outer(key, value). Returns query @ new, or zeros without a query."""
    lanes = old.extent(1)
    sums = _PartialSums(k, lanes)
    for index, total in sums.over_d_state(old.extent()):
        state = k.let(fma(old.load((index, 0), lanes), decay(index), value * key[index]))
        new[index, 0] = state
        if query:
            total.value = fma(state, query[index], total.value)
    return sums.total()


class _PartialSums:
    """A sum along a tile's d_state axis, kept in several registers that take its terms in turn."""

    def __init__(self, k: CpuBuilder, lanes: int) -> None:
        self._k = k
        self._sums = [k.register(splat(0.0, lanes)) for _ in range(_PARTIAL_SUMS)]

    def over_d_state(self, d_state: int) -> Iterator[tuple[Index, Register]]:
        for start, count in vectors(self._k, d_state, _PARTIAL_SUMS):
            for index in range(count):
                yield start + index, self._sums[index]

    def total(self) -> Expr:
        return sum((each.value for each in self._sums[1:]), self._sums[0].value)
