"""Packs matrices into the layout that the kernels read, with numpy alone."""

import numpy as np

from gorgon.recipes import Recipe
from gorgon.tir_kernels.layout import FORMATS, PANEL, WeightFormat

_FLOAT16_MAX = 65504.0
# What a group's largest value may map to. Past -8 it is clipped, which buys finer steps for the other 31.
_Q4_EXTREMES = (-8.0, -7.0, -7.5, -8.5, -9.0)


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


def pack_matrix(matrix: np.ndarray, format: WeightFormat) -> np.ndarray:
    panels, groups, _ = shape = format.shape(*matrix.shape)
    # [panel][group][input][output]: reductions over a group then run along contiguous outputs.
    blocks = pad(matrix, PANEL, format.group).reshape(panels, PANEL, groups, format.group).transpose(0, 2, 3, 1)
    if not format.quantized:
        return (_to_half(blocks) if format.bits == 16 else blocks).reshape(shape)
    integers, scales = (_round_q8 if format.bits == 8 else _round_q4)(np.ascontiguousarray(blocks))
    words = (integers + 2 ** (format.bits - 1)).astype(np.uint8).reshape(panels, groups, -1, 4, PANEL)
    if format.bits == 4:
        words = words[:, :, 0::2] | words[:, :, 1::2] << 4
    packed = np.empty(shape, np.uint32)
    lanes = words.astype(np.uint32)
    lanes = lanes[..., 0, :] | lanes[..., 1, :] << 8 | lanes[..., 2, :] << 16 | lanes[..., 3, :] << 24
    packed[..., : format.value_words] = lanes.reshape(panels, groups, -1)
    packed[..., format.value_words :] = scales[:, :, 0].view(np.uint32)
    return packed.view(np.int32)


def _to_half(values: np.ndarray) -> np.ndarray:
    return np.clip(values, -_FLOAT16_MAX, _FLOAT16_MAX).astype(np.float16)


def _round(blocks: np.ndarray, scales: np.ndarray, lowest: int, highest: int) -> np.ndarray:
    usable = np.abs(scales) > 1e-20
    steps = blocks * np.divide(1, scales, out=np.zeros_like(scales), where=usable)
    return np.clip(np.rint(steps, out=steps), lowest, highest, out=steps)


def _round_q8(blocks: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    scales = _to_half(np.abs(blocks).max(axis=2, keepdims=True) / 127)
    return _round(blocks, scales.astype(np.float32), -127, 127), scales


def _round_q4(blocks: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Tries a few roundings of each group, fits a scale to each by least squares, and keeps the closest."""
    highest, lowest = blocks.max(axis=2, keepdims=True), blocks.min(axis=2, keepdims=True)
    extreme = np.where(highest > -lowest, highest, lowest)
    best, explained = np.zeros_like(extreme), np.zeros_like(extreme)
    for level in _Q4_EXTREMES:
        steps = _round(blocks, extreme / level, -8, 7)
        overlap = np.einsum("pgio,pgio->pgo", steps, blocks)[:, :, None]
        scale = overlap / np.maximum(np.einsum("pgio,pgio->pgo", steps, steps)[:, :, None], 1)
        best = np.where(scale * overlap > explained, scale, best)
        explained = np.maximum(explained, scale * overlap)
    scales = _to_half(best)
    return _round(blocks, scales.astype(np.float32), -8, 7), scales
