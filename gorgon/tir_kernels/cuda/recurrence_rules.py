"""One token's step of Mamba-1's selective update and of the delta rule, on a state in registers."""

import operator

from tvm import tirx

from gorgon.tir_kernels.cuda.builder import GpuBuilder
from gorgon.tir_kernels.cuda.held_state import HeldState
from gorgon.tir_kernels.cuda.scalars import exp, silu
from gorgon.tir_kernels.dsl.expressions import Expr
from gorgon.tir_kernels.ops.rules import DeltaRule, Rule, SelectiveUpdate
from gorgon.tir_kernels.portable.records import Arrays


def advance(
    k: GpuBuilder, rule: Rule, state: HeldState, record: Arrays, weights: Arrays, inputs: Arrays | None
) -> Expr:
    """Given the token's `inputs`, returns the output of the lane's own column."""
    head = k.let(tirx.truncdiv(state.first, rule.width))
    if isinstance(rule, DeltaRule):
        return _correct(k, rule, state, head, record, inputs is not None)
    if isinstance(rule, SelectiveUpdate) and not rule.per_head:
        return _select(k, rule, state, head, record, weights, inputs)
    raise NotImplementedError(f"no GPU schedule for {rule.name}")


def _select(
    k: GpuBuilder,
    rule: SelectiveUpdate,
    state: HeldState,
    head: Expr,
    record: Arrays,
    weights: Arrays,
    inputs: Arrays | None,
) -> Expr:
    group, steps = k.let(tirx.truncdiv(head, rule.heads // rule.groups) * rule.depth), state.by_column(record["step"])
    rates = [state.by_column(weights["A"], -tirx.min(level, rule.depth - 1) * rule.columns) for level in state.levels]
    values = [k.let(x * step) for x, step in zip(state.by_column(record["x"]), steps, strict=True)]
    key, query = state.by_level(record["B"], group), state.by_level(record["C"], group) if inputs else []
    skipped = k.let(record["x"][state.column] * weights["D"][state.column]) if inputs and rule.skip else 0.0
    gate = silu(k, inputs["z"][state.column]) if inputs and rule.gated else 1.0
    state.add_outer(key, values, lambda column, level: exp(k, steps[column] * rates[level][column]))
    return k.let((state.own_dot(query) + skipped) * gate) if inputs else None


def _correct(k: GpuBuilder, rule: DeltaRule, state: HeldState, head: Expr, record: Arrays, answers: bool) -> Expr:
    group = k.let(tirx.truncdiv(head, rule.heads // rule.key_heads) * rule.depth)
    key, query = state.by_level(record["key"], group), state.by_level(record["query"], group) if answers else []
    values, (decay, beta) = state.by_column(record["value"]), (k.let(record[name][head]) for name in ("decay", "beta"))
    recalled = [k.across_lanes(dot, operator.add, state.share.lanes) for dot in state.dots(key)]
    errors = [k.let((value - known * decay) * beta) for value, known in zip(values, recalled, strict=True)]
    state.add_outer(key, errors, lambda column, level: decay)
    return state.own_dot(query) if answers else None
