"""Chooses the format of each quantised matrix: the smallest that holds it exactly, or else a wider one to round it to.

That takes a pass over the scales, the zero points and the activation orders, but not over the codes.
"""

import math
import re
from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

import numpy as np

from gorgon.checkpoints.quantized.matrix import QuantizedMatrix
from gorgon.checkpoints.quantized.tensors import Malformed
from gorgon.formats.weights import INTEGER_FORMATS
from gorgon.formats.weights.base import saturate

_SMALLEST_FIRST = ("q4", "mxfp4", "q4_offset", "q5", "q5_offset", "q6", "q6_halves", "q8")
_SPANS = (32, 16)  # the numbers of inputs that those formats have a scale for
_FP4_LEVEL_BITS = 5
_Q8_HIGHEST = 127
_LARGEST_LEVELS = {"fp4": 12, "fp8": 448}
_Q8_ROUNDS_UP_TO = 6  # bits; for wider integers, q8's error would rival the checkpoint's own
# The relative error that float16 may add to a matrix's scales. It is what bfloat16 adds to any weight.
_SCALE_TOLERANCE = 2.0**-8
_CHUNK_WEIGHTS = 1 << 24  # whose scales are read at a time
# A library joins these matrices, and all the experts of a layer, so they need one format.
_JOINED = (
    (re.compile(r"\.experts\.\d+\."), ".experts."),
    (re.compile(r"\.[qkv]_proj\."), ".qkv."),
    (re.compile(r"\.(gate_proj|up_proj|w1|w3)\."), ".gate_up."),
)


@dataclass(frozen=True)
class Choice:
    format: str
    exact: bool  # the codes are kept
    reason: str = ""  # why it takes more room than it would otherwise
    vanishing: int = 0  # scales that float16 turns to zero, which are too small to matter beside the others


@dataclass(frozen=True)
class _Traits:
    matrix: QuantizedMatrix
    asymmetric: bool
    span: int  # the most aligned inputs that always share a scale, or 1
    reason: str  # why a span of 32 or its zero points cannot be kept

    def fits(self, name: str) -> bool:
        """Returns whether a format has a code for every level, and a scale for every group."""
        format = INTEGER_FORMATS[name]
        kind = self.matrix.kind
        if kind == "fp8" or format.scale_group > self.span:
            return False
        if name == "mxfp4":
            return kind == "fp4"
        if kind == "fp4":
            return format.bits >= _FP4_LEVEL_BITS
        # Subtracting a zero point from the codes takes one more bit.
        return format.bits >= self.matrix.bits + (self.asymmetric and not format.has_offsets)


def survey(matrices: Mapping[str, QuantizedMatrix]) -> dict[str, Choice]:
    families = defaultdict(list)
    for name in matrices:
        family = name
        for pattern, joined in _JOINED:
            family = pattern.sub(joined, family)
        families[family].append(name)
    choices: dict[str, Choice] = {}
    for names in families.values():
        choices |= _choose({name: _traits(name, matrices[name]) for name in names})
    return choices


def _choose(family: Mapping[str, _Traits]) -> dict[str, Choice]:
    members = family.values()
    reason = next((traits.reason for traits in members if traits.reason), "")
    format = next((name for name in _SMALLEST_FIRST if all(traits.fits(name) for traits in members)), None)
    if format is None:
        wide = (traits for traits in members if traits.matrix.kind == "int" and traits.matrix.bits > _Q8_ROUNDS_UP_TO)
        format = "q8" if all(traits.fits("q8") for traits in wide) else "f16"
    exact = {name: format in INTEGER_FORMATS and traits.fits(format) for name, traits in family.items()}
    losses = {name: _float16_loss(name, traits.matrix, format, exact[name]) for name, traits in family.items()}
    if any(error > _SCALE_TOLERANCE for error, _ in losses.values()):
        return dict.fromkeys(family, Choice("f32", False, "scales beyond the range of float16"))
    return {name: Choice(format, exact[name], reason, vanishing) for name, (_, vanishing) in losses.items()}


def _traits(name: str, matrix: QuantizedMatrix) -> _Traits:
    groups = matrix.input_groups()
    if groups.min() < 0 or groups.max() > (matrix.inputs - 1) // matrix.group_size:
        raise Malformed(f"the activation order (g_idx) of {name!r} names a group that has no scales")
    zeros = matrix.zeros
    asymmetric = zeros is not None and any((zeros(*rows) != matrix.middle).any() for rows in _chunks(matrix))
    span = next((span for span in _SPANS if (groups == groups[::span].repeat(span)[: len(groups)]).all()), 1)
    if matrix.divisors is not None and (matrix.divisors.floats(0, 0, 1) != 1).any():
        return _Traits(matrix, asymmetric, 1, "scaled activations")
    if matrix.kind == "fp8":
        reason = "FP8 weights"
    elif span < _SPANS[0]:
        reason = "activation ordering" if (np.diff(groups) < 0).any() else f"groups of {matrix.group_size}"
    elif asymmetric and matrix.bits >= _Q8_ROUNDS_UP_TO:
        reason = f"zero points at {matrix.bits} bits"
    elif matrix.bits not in (4, 5, 6, 8):
        reason = f"{matrix.bits} bits"
    else:
        reason = ""
    return _Traits(matrix, asymmetric, span, reason)


def _float16_loss(name: str, matrix: QuantizedMatrix, format: str, exact: bool) -> tuple[float, int]:
    """Returns the relative error of storing the scales that a format needs as float16, and how many become zero."""
    if exact:
        factor = 1 / INTEGER_FORMATS[format].spacing
    else:
        factor = _LARGEST_LEVELS.get(matrix.kind, matrix.middle) / (_Q8_HIGHEST if format == "q8" else 1)
    error = 0.0
    total = 0.0
    vanishing = 0
    for rows in _chunks(matrix):
        scales = matrix.scales(*rows).astype(np.float64) * factor
        if not np.isfinite(scales).all():
            raise Malformed(f"{name!r} has scales that are not finite")
        rounded = saturate(scales, "float16").astype(np.float64)
        error += np.square(rounded - scales).sum()
        total += np.square(scales).sum()
        vanishing += int(np.count_nonzero(scales) - np.count_nonzero(rounded))
    return math.sqrt(error / total) if total else 0.0, vanishing


def _chunks(matrix: QuantizedMatrix) -> Iterator[tuple[int, int, int]]:
    step = max(1, _CHUNK_WEIGHTS // matrix.inputs)
    for expert in matrix.experts:
        for start in range(0, matrix.outputs, step):
            yield expert, start, min(start + step, matrix.outputs)
