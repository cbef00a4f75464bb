"""The router of a mixture of experts."""

import operator
from collections.abc import Callable

from tvm import tirx

from gorgon.tir_kernels.dsl.arrays import Array, Register
from gorgon.tir_kernels.dsl.expressions import Expr, equal, select
from gorgon.tir_kernels.gpu.builder import GpuBuilder
from gorgon.tir_kernels.gpu.limits import WARP
from gorgon.tir_kernels.gpu.maths import sum_in_order
from gorgon.tir_kernels.ops.experts import TopKGating
from gorgon.tir_kernels.portable.gating import EXCLUDED, RowGate, drop_groups, score_groups


def topk_gating(k: GpuBuilder, op: TopKGating) -> None:
    """Fused top-k and softmax, or sigmoid: logits [rows, experts] to chosen and weights [rows, top_k].

    A warp holds one row's keys in registers, and takes their argmax `top_k` times. That needs only shuffles, and for
    so few experts it beats a sort.
    """
    chosen = k.operand("chosen")
    weights = k.operand("weights")

    with k.block_for_each("rows", WARP, brief=True) as row:
        numerators = k.shared("float32", op.top_k)
        gate = RowGate(k, op, row)
        keys = _load_keys(k, op.experts, _grouped_keys(k, op, gate).__getitem__ if op.drops_groups else gate.keys)
        with k.loop(op.top_k) as rank:
            expert, key = _take_best(k, keys)
            numerator = gate.take(expert, key)
            with k.when(k.lane < 1):
                chosen[row, rank] = expert
                numerators[rank] = numerator
        denominator = gate.denominator(
            lambda: k.all_reduce(sum_in_order(gate.exponential(key.value) for key in keys), operator.add)
        )
        k.barrier()
        with k.thread_loop(op.top_k) as rank:
            weights[row, rank] = numerators[rank] / denominator


def _grouped_keys(k: GpuBuilder, op: TopKGating, gate: RowGate) -> Array:
    """Returns the keys in shared memory, with all but the best groups excluded."""
    keys = k.shared("float32", op.experts)
    totals = k.shared("float32", op.groups)
    with k.thread_loop(op.experts) as expert:
        keys[expert] = gate.keys(expert)
    k.barrier()
    score_groups(k, op, keys, totals)
    k.barrier()
    drop_groups(k, op, keys, totals)
    k.barrier()
    return keys


def _load_keys(k: GpuBuilder, experts: int, key_of: Callable[[Expr], Expr]) -> list[Register]:
    """Returns the keys of the experts lane, lane + 32, and so on."""
    keys = []
    for first in range(0, experts, WARP):
        existing = key_of(tirx.min(first + k.lane, experts - 1))
        key = k.register(select(first + k.lane < experts, existing, EXCLUDED))
        keys.append(key)
    return keys


def _take_best(k: GpuBuilder, keys: list[Register]) -> tuple[Expr, Expr]:
    """Returns the warp's best expert and its key, and takes it out of the running."""
    expert = k.lane
    best = keys[0].value
    for index, key in enumerate(keys[1:], start=1):
        expert = k.let(select(key.value > best, index * WARP + k.lane, expert))
        best = k.let(tirx.max(key.value, best))
    expert, best = k.all_argmax(expert, best)
    for index, key in enumerate(keys):
        key.value = select(equal(index * WARP + k.lane, expert), EXCLUDED, key.value)
    return expert, best
