"""One token's step of Mamba-1's selective update and of the gated delta rule, on a state in registers."""

import operator
from abc import ABC, abstractmethod

from tvm import tirx

from gorgon.tir_kernels.dsl.expressions import Expr
from gorgon.tir_kernels.gpu.builder import GpuBuilder
from gorgon.tir_kernels.gpu.maths import fast_exp, fast_silu
from gorgon.tir_kernels.gpu.register_state import RegisterState
from gorgon.tir_kernels.ops.rules import DeltaRule, Rule, SelectiveUpdate
from gorgon.tir_kernels.portable.records import Arrays


class TokenStep(ABC):
    """Making one loads a token's record. Its `inputs` come too if its output is wanted.

    All loads come before any arithmetic, so that they are in flight together.
    """

    @abstractmethod
    def advance(self) -> None:
        """Moves the state past the token."""

    @abstractmethod
    def output(self) -> Expr:
        """Returns the token's output for the state's `output_column`. It follows `advance`."""


def load_step(
    k: GpuBuilder, rule: Rule, state: RegisterState, record: Arrays, weights: Arrays, inputs: Arrays | None
) -> TokenStep:
    match rule:
        case DeltaRule():
            return _DeltaStep(k, rule, state, record, inputs)
        case SelectiveUpdate(per_head=False):
            return _SelectiveStep(k, rule, state, record, weights, inputs)
    raise NotImplementedError(f"the rule {rule.name} has no step on a GPU")


class _SelectiveStep(TokenStep):
    """S = S * exp(A * step) + outer(B, step * x), and y = (C @ S + D * x) * silu(z). Each element has its own A."""

    def __init__(
        self,
        k: GpuBuilder,
        rule: SelectiveUpdate,
        state: RegisterState,
        record: Arrays,
        weights: Arrays,
        inputs: Arrays | None,
    ) -> None:
        self._k = k
        self._state = state
        head = k.let(tirx.truncdiv(state.first_column, rule.width))
        group_start = k.let(tirx.truncdiv(head, rule.heads // rule.groups) * rule.d_state)
        self._steps = state.load_along_columns(record["step"])
        self._rates = []  # A, by state index and then by column
        for index in state.state_indices:
            self._rates.append(state.load_along_columns(weights["A"], tirx.min(index, rule.d_state - 1) * rule.columns))
        xs = state.load_along_columns(record["x"])
        self._values = [k.let(x * step) for x, step in zip(xs, self._steps, strict=True)]
        self._key = state.load_along_d_state(record["B"], group_start)
        if inputs:
            column = state.output_column
            self._query = state.load_along_d_state(record["C"], group_start)
            self._skipped = k.let(record["x"][column] * weights["D"][column]) if rule.skip else 0.0
            self._gate = fast_silu(k, inputs["z"][column]) if rule.gated else 1.0

    def advance(self) -> None:
        def decay(column: int, index: int) -> Expr:
            return fast_exp(self._k, self._steps[column] * self._rates[index][column])

        self._state.add_outer(self._key, self._values, decay)

    def output(self) -> Expr:
        return self._k.let((self._state.output_dot(self._query) + self._skipped) * self._gate)


class _DeltaStep(TokenStep):
    """S = S * decay + outer(key, beta * (value - decay * key @ S)), and y = query @ S."""

    def __init__(
        self, k: GpuBuilder, rule: DeltaRule, state: RegisterState, record: Arrays, inputs: Arrays | None
    ) -> None:
        self._k = k
        self._state = state
        head = k.let(tirx.truncdiv(state.first_column, rule.width))
        key_start = k.let(tirx.truncdiv(head, rule.heads // rule.key_heads) * rule.d_state)
        self._key = state.load_along_d_state(record["key"], key_start)
        if inputs:
            self._query = state.load_along_d_state(record["query"], key_start)
        self._values = state.load_along_columns(record["value"])
        self._decay = k.let(record["decay"][head])
        self._beta = k.let(record["beta"][head])

    def advance(self) -> None:
        k = self._k
        state = self._state
        recalled = [k.warp_reduce(dot, operator.add, state.partition.lanes) for dot in state.partial_dots(self._key)]
        targets = zip(self._values, recalled, strict=True)
        errors = [k.let((value - known * self._decay) * self._beta) for value, known in targets]
        state.add_outer(self._key, errors, lambda column, index: self._decay)

    def output(self) -> Expr:
        return self._state.output_dot(self._query)
