"""The element-wise and per-head kernels of an RWKV layer. `ops/rwkv.py` has the formulas."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any, TypeAlias

from tvm import tirx

from gorgon.tir_kernels.dsl.arrays import Array, Register
from gorgon.tir_kernels.dsl.builder import Builder
from gorgon.tir_kernels.dsl.expressions import Expr
from gorgon.tir_kernels.dsl.maths import fma, inverse_rms, sigmoid
from gorgon.tir_kernels.dsl.vector import padded, splat, sum_lanes, vectors
from gorgon.tir_kernels.ops.rwkv import FASTEST_LOG_DECAY, SHORTEST_KEY, FinishWkv, MultiplyAdd, PrepareWkv7

# Takes a builder, the number of heads and their size. It runs its body for each row and head, and yields both.
EachHead: TypeAlias = Callable[[Any, int, int], AbstractContextManager[tuple[Expr, Expr]]]


@contextmanager
def heads_in_turn(k: Builder, heads: int, size: int) -> Iterator[tuple[Expr, Expr]]:
    with k.each_row(k.scalar("rows")) as row, k.loop(heads) as head:
        yield row, head


def multiply_add(k: Builder, op: MultiplyAdd) -> None:
    x = k.operand("x")
    addend = k.operand("addend")
    factors = [k.operand(name) for name in op.factor_names]
    results = [k.operand(name) for name in op.outputs]
    with k.each_row(k.scalar("rows")) as row:
        for start, lanes in vectors(k, op.width):
            base = k.let(x.load((row, start), lanes))
            added = k.let(addend.load((row, start), lanes))
            for factor, result in zip(factors, results, strict=True):
                result[row, start] = fma(added, factor.load((row, start) if op.per_row else start, lanes), base)


def prepare_wkv7(k: Builder, op: PrepareWkv7, each_head: EachHead = heads_in_turn) -> None:
    """A head takes two passes: the first finds the removed key's length and the bonus's weight."""
    size = op.head_size
    tensors = {name: k.operand(name) for name in [*op.inputs, *op.outputs]}
    with each_head(k, op.heads, size) as (row, head):
        own = _of_head(tensors, row, head, size)
        squares = _zero_sum(k)
        weight = _zero_sum(k)
        for start, lanes in vectors(k, size):
            given = {name: own[name].load(start, lanes) for name in op.inputs}
            rate = k.let(sigmoid(k, given["rate"]))
            removed = k.let(given["raw_key"] * given["k_k"])
            key = k.let(fma(given["raw_key"] * given["k_a"], rate - 1.0, given["raw_key"]))
            value = given["raw_value"]
            if op.value_residual:
                value = fma(given["first_value"] - value, sigmoid(k, given["first_share"]), value)
            own["decay"][start] = sigmoid(k, given["raw_decay"]) * FASTEST_LOG_DECAY
            own["key"][start] = key
            own["value"][start] = value
            own["a"][start] = removed
            own["b"][start] = removed * rate
            _accumulate(k, squares, removed * removed)
            _accumulate(k, weight, given["receptance"] * key * given["r_k"])
        inverse_length = k.let(1.0 / tirx.max(tirx.sqrt(sum_lanes(k, squares.value)), SHORTEST_KEY))
        bonus_weight = sum_lanes(k, weight.value)
        for start, lanes in vectors(k, size):
            own["a"][start] = own["a"].load(start, lanes) * (inverse_length * -1.0)
            own["b"][start] = own["b"].load(start, lanes) * inverse_length
            own["bonus"][start] = own["value"].load(start, lanes) * bonus_weight


def finish_wkv(k: Builder, op: FinishWkv, each_head: EachHead = heads_in_turn) -> None:
    size = op.head_size
    tensors = {name: k.operand(name) for name in [*op.inputs, *op.outputs]}
    with each_head(k, op.heads, size) as (row, head):
        own = _of_head(tensors, row, head, size)
        total = _zero_sum(k)
        for start, lanes in vectors(k, size):
            _accumulate(k, total, own["x"].load(start, lanes))
        mean = k.let(sum_lanes(k, total.value) / float(size))
        squares = _zero_sum(k)
        for start, lanes in vectors(k, size):
            centred = k.let(own["x"].load(start, lanes) - mean)
            _accumulate(k, squares, centred * centred)
        factor = inverse_rms(k, sum_lanes(k, squares.value), size, op.epsilon)
        for start, lanes in vectors(k, size):
            given = {name: own[name].load(start, lanes) for name in op.inputs}
            y = fma((given["x"] - mean) * factor, given["weight"], given["bias"])
            own["result"][start] = (y + given["bonus"] if op.has_bonus else y) * given["gates"]


def _of_head(tensors: dict[str, Array], row: Expr, head: Expr, size: int) -> dict[str, Array]:
    """Returns one head's part of each tensor. A weight has no rows."""
    return {
        name: tensor.view(*[row] * (len(tensor.shape) - 1), head * size, shape=(size,))
        for name, tensor in tensors.items()
    }


def _zero_sum(k: Builder) -> Register:
    return k.register(splat(0.0, k.lanes))


def _accumulate(k: Builder, total: Register, terms: Expr) -> None:
    total.value = total.value + padded(k, k.let(terms), 0.0)
