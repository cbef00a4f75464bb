"""Counts the work in an imported entry point, from which the planner's first guess at its cost follows."""

from collections import defaultdict
from dataclasses import replace
from typing import Any

from gorgon.compiler.operators import OperatorCall
from gorgon.compiler.passes.rewriting import straight_line
from gorgon.formats.weights import WeightFormat
from gorgon.tir_kernels.ops.activations import is_gated
from gorgon.tir_kernels.ops.attention import PagedAttention
from gorgon.tir_kernels.ops.cost_prior import Workload
from gorgon.tir_kernels.ops.experts import ExpertMatmul
from gorgon.tir_kernels.ops.linear import Dequantize
from gorgon.tir_kernels.ops.recurrent import StateUpdate

_ATTENTION_PRODUCTS = 2  # with the keys, and with the values


def _multiply_adds(format: WeightFormat) -> str:
    return "float_multiply_adds" if format.input_packing == "float" else "quantized_multiply_adds"


def count_workload(function: Any) -> Workload:
    totals: dict[str, float] = defaultdict(float)
    for binding in straight_line(function):
        call = OperatorCall.read(binding.value)
        match call and call.operator:
            case Dequantize(format, outputs, inputs):
                totals["matmuls"] += 1
                totals["dense_bytes"] += outputs * inputs * format.bytes_per_weight
                totals[_multiply_adds(format)] += outputs * inputs
            case ExpertMatmul(format, experts, top_k, hidden, width, activation, down_format=down_format):
                weights = hidden * width
                for each in (format, format, down_format) if is_gated(activation) else (format, down_format):
                    totals["matmuls"] += 1
                    totals["expert_bytes"] += experts * weights * each.bytes_per_weight
                    totals["active_bytes"] += top_k * weights * each.bytes_per_weight
                    totals[_multiply_adds(each)] += top_k * weights
            case PagedAttention(cache):
                totals["attention_multiply_adds"] += _ATTENTION_PRODUCTS * cache.query_width
            case StateUpdate(rule):
                totals["state_values"] += rule.columns * rule.d_state
    return Workload(**totals)


def as_one_row(work: Workload, rows: int) -> Workload:
    """Returns the work of a pass in which each row stands for that many."""
    return replace(
        work,
        quantized_multiply_adds=rows * work.quantized_multiply_adds,
        float_multiply_adds=rows * work.float_multiply_adds,
    )
