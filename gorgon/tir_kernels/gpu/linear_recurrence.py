"""Mamba-2 and the gated delta rule as one recurrence, that of linear attention with a decay for each head.

    S = S * decay + outer(key, written)
    y = query @ S

Mamba-2 writes step * x, and has B for a key and C for a query. The delta rule writes beta * (value - decay * key @ S).
A token's record holds its decay, its key and what it wrote, so replaying one is the same for both.

A commit does not touch the state. It leaves the accepted nodes' records beside it as a backlog, which the next scan
applies first. A step thus reads and writes each state once.
"""

import math
from dataclasses import dataclass

from tvm import tirx

from gorgon.formats.state import MAX_DEPTH
from gorgon.support.arithmetic import round_up
from gorgon.tir_kernels.dsl.arrays import Array
from gorgon.tir_kernels.dsl.builder import Builder
from gorgon.tir_kernels.dsl.expressions import Expr, Index
from gorgon.tir_kernels.dsl.maths import fma
from gorgon.tir_kernels.gpu.builder import GpuBuilder
from gorgon.tir_kernels.gpu.maths import fast_exp, fast_silu, fast_softplus
from gorgon.tir_kernels.gpu.vectors import VECTOR
from gorgon.tir_kernels.ops.base import UNITS
from gorgon.tir_kernels.ops.recurrent import StateUpdate
from gorgon.tir_kernels.ops.rules import L2_EPSILON, RECORD_ALIGNMENT, DeltaRule, SelectiveUpdate
from gorgon.tir_kernels.portable.records import Arrays, declare_weights, limited_step, record_at

LinearRule = SelectiveUpdate | DeltaRule

# The names that the kernels have for a rule's inputs and for its record's fields.
_MAMBA2_NAMES = {"x": "value", "B": "key", "C": "query", "z": "gate"}


def _renamed(arrays: Arrays) -> Arrays:
    return {_MAMBA2_NAMES.get(name, name): array for name, array in arrays.items()}


def key_heads(rule: LinearRule) -> int:
    """Returns the number of groups of heads that share a key and a query."""
    return rule.key_heads if isinstance(rule, DeltaRule) else rule.groups


def linear_record(rule: LinearRule, records: Array, index: Index) -> Arrays:
    """Returns a record's `decay`, its `key` as it came, and under `value` what the token wrote."""
    return _renamed(record_at(rule, records, index))


def declare_states(k: Builder, rule: LinearRule, name: str = "states") -> Array:
    return k.operand(name, shape=(UNITS, _state_size(rule) + RECORD_ALIGNMENT + MAX_DEPTH * rule.update_size))


def _state_size(rule: LinearRule) -> int:
    return round_up(rule.columns * rule.d_state, RECORD_ALIGNMENT)


class StoredState:
    """One sequence's state in global memory, the length of its backlog as the bits of an int32, and the backlog."""

    def __init__(self, k: Builder, states: Array, rule: LinearRule, entry: Expr) -> None:
        unit = k.state.state_table[k.state.batch_slot[entry]]
        self.state = states.view(unit, shape=(rule.columns, rule.d_state))
        whole = self.state.reshape(states.extent(1))
        self.backlog_length = whole.view(_state_size(rule), shape=(1,))
        self.backlog = whole.view(_state_size(rule) + RECORD_ALIGNMENT, shape=(MAX_DEPTH, rule.update_size))


class ScanOperands:
    """Declares the tensors of a state update, once for all its launches."""

    def __init__(self, k: Builder, op: StateUpdate, rule: LinearRule) -> None:
        self.rule = rule
        self.sequences = k.scalar("sequences")
        self.inputs = _renamed({name: k.operand(name) for name in rule.inputs})
        self.weights = declare_weights(k, rule)
        self.visits = k.operand("visits")
        self.lines = k.operand("lines")
        self.states = declare_states(k, rule)
        self.journal = k.operand("journal")
        self.result = k.operand("result")
        self._slices = dict(zip(self.inputs, op.slices, strict=True))

    def row(self, name: str, row: Expr, start: Index, size: int) -> Array:
        """Returns `size` elements of one token's input, from `start` on."""
        return self.inputs[name].view(row, self._slices[name].start + start, shape=(size,))

    def is_aligned(self, name: str) -> bool:
        """Returns whether an input starts on a vector in every row."""
        columns = self._slices[name]
        return math.gcd(columns.start, columns.tensor_width) % VECTOR == 0


@dataclass(frozen=True)
class Gates:
    decay: Expr
    gain: Expr  # Mamba-2's time step, or the delta rule's beta


class Head:
    """One head's weights, and what the two rules do differently with them. Making one loads them."""

    def __init__(self, k: GpuBuilder, operands: ScanOperands, index: Expr) -> None:
        self._k = k
        self._rule = operands.rule
        self._weights = {name: k.let(weights[index]) for name, weights in operands.weights.items()}

    def gates(self, token: Arrays) -> Gates:
        """Takes the head's own elements of a token's inputs."""
        k = self._k
        rule = self._rule
        weights = self._weights
        if isinstance(rule, SelectiveUpdate):
            dt = token["dt"][0] + weights.get("dt_bias", 0.0)
            gain = limited_step(k, rule, fast_softplus(k, dt) if rule.softplus else dt)
            log_decay = gain * weights["A"]
        elif rule.raw_gates:
            gain = k.fast_reciprocal(fast_exp(k, -token["beta"][0]) + 1.0)
            log_decay = weights["A"] * fast_softplus(k, token["decay"][0] + weights["dt_bias"])
        else:
            gain = k.let(token["beta"][0])
            log_decay = token["decay"][0]
        return Gates(fast_exp(k, log_decay), gain)

    def output(self, y: Expr, value: Expr | None, gate: Expr | None) -> Expr:
        """Adds Mamba-2's skip connection and its gate to query @ S."""
        if "D" in self._weights and value is not None:
            y = fma(value, self._weights["D"], y)
        return self._k.let(y if gate is None else y * fast_silu(self._k, gate))


def gate_inputs(rule: LinearRule) -> tuple[str, ...]:
    """Returns the inputs that have one element for each head."""
    return ("decay", "beta") if isinstance(rule, DeltaRule) else ("dt",)


def is_normalized(rule: LinearRule) -> bool:
    return isinstance(rule, DeltaRule) and rule.normalized


def inverse_length(k: Builder, squares: Expr) -> Expr:
    """Returns the factor that normalises a key or a query, from the sum of its squares."""
    return k.let(tirx.rsqrt(squares + L2_EPSILON))


def query_scale(rule: LinearRule) -> float:
    return rule.scale if isinstance(rule, DeltaRule) else 1.0
