"""The first half of a state update: a token's record, which holds the work that all columns would otherwise repeat."""

import math
from collections.abc import Mapping
from typing import TypeAlias

from tvm import tirx

from gorgon.support.arithmetic import round_up
from gorgon.tir_kernels.dsl.arrays import Array
from gorgon.tir_kernels.dsl.builder import Builder
from gorgon.tir_kernels.dsl.expressions import Expr, Index, Number, like
from gorgon.tir_kernels.dsl.maths import exp, sigmoid, softplus, sum_of_squares
from gorgon.tir_kernels.dsl.vector import copy, vectors
from gorgon.tir_kernels.ops.recurrent import StateUpdate
from gorgon.tir_kernels.ops.rules import (
    L2_EPSILON,
    RECORD_ALIGNMENT,
    CausalConvolution,
    DeltaRule,
    Rule,
    SelectiveUpdate,
)
from gorgon.tir_kernels.ops.rwkv_rules import Wkv6, Wkv7

Arrays: TypeAlias = Mapping[str, Array]  # a rule's inputs, its weights or a record's fields, by name


def declare_weights(k: Builder, rule: Rule) -> Arrays:
    return {name: k.operand(name) for name in rule.weights}


class TokenInputs:
    """Declares a state update's inputs. Indexing it with a row gives that token's."""

    def __init__(self, k: Builder, op: StateUpdate) -> None:
        self._op = op
        self._tensors = {name: k.operand(name) for name in op.rule.inputs}

    def __getitem__(self, row: Expr) -> Arrays:
        slices = self._op.input_slices
        sizes = self._op.rule.inputs
        return {name: each.view(row, slices[name].start, shape=(sizes[name],)) for name, each in self._tensors.items()}


def record_at(rule: Rule, records: Array, row: Index) -> Arrays:
    """Returns the fields of one record. Those of a journal end after the update fields."""
    fields = {}
    start = 0
    for name, size in {**rule.update_fields, **rule.output_fields}.items():
        if start < records.extent(1):
            fields[name] = records.view(row, start, shape=(size,))
        start += round_up(size, RECORD_ALIGNMENT)
    return fields


def write_record(k: Builder, rule: Rule, inputs: Arrays, weights: Arrays, record: Arrays) -> None:
    match rule:
        case SelectiveUpdate():
            _write_selective(k, rule, inputs, weights, record)
        case DeltaRule():
            _write_delta(k, rule, inputs, weights, record)
        case CausalConvolution():
            for name in rule.update_inputs:
                copy(k, inputs[name], record[name], rule.columns)
        case Wkv6() | Wkv7():
            _write_wkv(k, rule, inputs, weights, record)
        case _:
            raise NotImplementedError(f"the rule {rule.name} has no record")


def limited_step(k: Builder, rule: SelectiveUpdate, step: Expr) -> Expr:
    least, greatest = rule.step_limits
    if math.isfinite(least):
        step = tirx.max(step, like(least, step))
    if math.isfinite(greatest):
        step = tirx.min(step, like(greatest, step))
    return k.let(step)


def _write_selective(k: Builder, rule: SelectiveUpdate, inputs: Arrays, weights: Arrays, record: Arrays) -> None:
    for name in ("x", "B", "C"):
        copy(k, inputs[name], record[name], rule.inputs[name])
    for start, lanes in vectors(k, rule.steps):
        dt = inputs["dt"].load(start, lanes)
        if rule.biased:
            dt = dt + weights["dt_bias"].load(start, lanes)
        step = limited_step(k, rule, softplus(k, dt) if rule.softplus else dt)
        record["step"][start] = step
        if rule.per_head:
            record["decay"][start] = exp(k, step * weights["A"].load(start, lanes))


def _write_delta(k: Builder, rule: DeltaRule, inputs: Arrays, weights: Arrays, record: Arrays) -> None:
    copy(k, inputs["value"], record["value"], rule.columns)
    for start, lanes in vectors(k, rule.heads):
        log_decay = inputs["decay"].load(start, lanes)
        beta = inputs["beta"].load(start, lanes)
        if rule.raw_gates:
            log_decay = weights["A"].load(start, lanes) * softplus(k, log_decay + weights["dt_bias"].load(start, lanes))
            beta = sigmoid(k, beta)
        record["decay"][start] = exp(k, log_decay)
        record["beta"][start] = beta
    with k.loop(0, rule.key_width, rule.d_state) as first:
        for name, scale in (("key", 1.0), ("query", rule.scale)):
            head = inputs[name].view(first, shape=(rule.d_state,))
            factor: Number = scale
            if rule.normalized:
                factor = k.let(scale / tirx.sqrt(sum_of_squares(k, head) + L2_EPSILON))
            for start, lanes in vectors(k, rule.d_state):
                record[name][first + start] = head.load(start, lanes) * factor


def _write_wkv(k: Builder, rule: Wkv6 | Wkv7, inputs: Arrays, weights: Arrays, record: Arrays) -> None:
    copy(k, inputs["value"], record["value"], rule.columns)
    for start, lanes in vectors(k, rule.inputs["key"]):
        fields = {name: k.let(inputs[name].load(start, lanes)) for name in rule.inputs if name != "value"}
        if isinstance(rule, Wkv6):
            fields["own"] = fields["receptance"] * fields["key"] * weights["bonus"].load(start, lanes)
            if rule.raw_decay:
                fields["decay"] = exp(k, fields["decay"]) * -1.0
        fields["decay"] = exp(k, fields["decay"])
        for name, value in fields.items():
            record[name][start] = value
