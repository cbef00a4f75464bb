"""Packs matrices into the layout that the kernels read, with numpy alone."""

import numpy as np

from gorgon.formats.recipes import Recipe
from gorgon.formats.weights.layout import FORMATS, PANEL, WeightFormat

_FLOAT16_MAX = 65504.0
# How far past the lowest integer a group's largest value may map. Clipping it buys finer steps for the other 31.
_OVERSHOOTS = (0.0, -1.0, -0.5, 0.5, 1.0)
_CALIBRATED_OVERSHOOTS = (*_OVERSHOOTS, -1.75, -1.4, -0.75, -0.25, 0.25, 0.75, 1.4, 2.0, 3.0)


def stored_type(recipe: Recipe) -> tuple[str, tuple[int, ...]]:
    if recipe.format in FORMATS:
        format = FORMATS[recipe.format]
        shape = format.shape(*recipe.shape)
        return format.dtype, (recipe.experts, *shape) if recipe.experts else shape
    return "int32" if recipe.format == "vocabulary" else "float32", (-(-recipe.shape[0] // PANEL) * PANEL,)


def pad(values: np.ndarray, *multiples: int, fill: int = 0) -> np.ndarray:
    widths = [(0, -size % multiple) for size, multiple in zip(values.shape, multiples, strict=False)]
    widths += [(0, 0)] * (values.ndim - len(widths))
    return np.pad(values, widths, constant_values=fill) if any(after for _, after in widths) else values


def interleave(gate: np.ndarray, up: np.ndarray) -> np.ndarray:
    """Puts each output's gate and up rows in the same panel."""
    halves = [pad(part, PANEL // 2).reshape(-1, PANEL // 2, *part.shape[1:]) for part in (gate, up)]
    return np.concatenate(halves, axis=1).reshape(-1, *gate.shape[1:])


def pack_matrix(matrix: np.ndarray, format: WeightFormat, importance: np.ndarray | None = None) -> np.ndarray:
    """`importance` weighs the errors by input, below 8 bits."""
    panels, groups, _ = shape = format.shape(*matrix.shape)
    # [panel][group][input][output]: reductions over a group then run along contiguous outputs.
    blocks = pad(matrix, PANEL, format.group).reshape(panels, PANEL, groups, format.group).transpose(0, 2, 3, 1)
    if not format.quantized:
        return (_to_half(blocks) if format.bits == 16 else blocks).reshape(shape)
    blocks, highest = np.ascontiguousarray(blocks), 2 ** (format.bits - 1) - 1
    if format.bits == 8:
        steps = np.abs(blocks).max(axis=2, keepdims=True) / highest
    else:
        weights = None if importance is None else pad(importance, format.group).reshape(groups, -1, 1)
        steps = _search_steps(blocks, format.bits, weights)
    spacing = 2 ** (format.decoded_bits - format.bits)  # of the decoded integers
    scales = _to_half(steps / spacing)
    integers = _round(blocks, scales.astype(np.float32) * spacing, -highest - (format.bits < 8), highest)
    biased = (integers + (highest + 1)).astype(np.uint8).reshape(panels, groups, -1, 4, PANEL)
    words = _planes(biased, format.bits).astype(np.uint32)
    lanes = words[..., 0, :] | words[..., 1, :] << 8 | words[..., 2, :] << 16 | words[..., 3, :] << 24
    packed = np.empty(shape, np.uint32)
    packed[..., : format.value_words] = lanes.reshape(panels, groups, -1)
    packed[..., format.value_words :] = scales[:, :, 0].view(np.uint32)
    return packed.view(np.int32)


def _planes(words: np.ndarray, bits: int) -> np.ndarray:
    """Squeezes a group's 8 words of one value per byte into `bits` words."""
    if bits == 8:
        return words

    def squeeze(fields: np.ndarray, width: int) -> np.ndarray:
        count = 8 // width
        return np.bitwise_or.reduce([fields[:, :, place::count] << place * width for place in range(count)])

    extra = bits - 4
    planes = [squeeze(words >> extra, 4), *([squeeze(words & (1 << extra) - 1, extra)] if extra else [])]
    return np.concatenate(planes, axis=2)


def _to_half(values: np.ndarray) -> np.ndarray:
    return np.clip(values, -_FLOAT16_MAX, _FLOAT16_MAX).astype(np.float16)


def _round(blocks: np.ndarray, scales: np.ndarray, lowest: int, highest: int) -> np.ndarray:
    usable = np.abs(scales) > 1e-20
    steps = blocks * np.divide(1, scales, out=np.zeros_like(scales), where=usable)
    return np.clip(np.rint(steps, out=steps), lowest, highest, out=steps)


def _search_steps(blocks: np.ndarray, bits: int, weights: np.ndarray | None) -> np.ndarray:
    """Tries a few roundings of each group, fits a step to each by least squares, and keeps the closest."""
    highest, lowest, end = blocks.max(axis=2, keepdims=True), blocks.min(axis=2, keepdims=True), 2 ** (bits - 1)
    extreme = np.where(highest > -lowest, highest, lowest)
    best, explained = np.zeros_like(extreme), np.zeros_like(extreme)
    for overshoot in _OVERSHOOTS if weights is None else _CALIBRATED_OVERSHOOTS:
        integers = _round(blocks, extreme / -(end + overshoot), -end, end - 1)
        weighted = integers if weights is None else integers * weights
        overlap = np.einsum("pgio,pgio->pgo", weighted, blocks)[:, :, None]
        step = overlap / np.maximum(np.einsum("pgio,pgio->pgo", weighted, integers)[:, :, None], 1e-20)
        best = np.where(step * overlap > explained, step, best)
        explained = np.maximum(explained, step * overlap)
    return best
